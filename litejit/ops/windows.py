"""Where the sliding windows of convolutions and pools fall."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from enum import IntEnum
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from litejit.graph import Node
from litejit.graph.sizes import ceil_div
from litejit.ops.checks import require
from litejit.ops.fitting import Masking, open_axes

MAX_SPAN = 2**24  # keeps every position, padding included, far inside 32 bits


class Padding(IntEnum):
    SAME = 0
    VALID = 1


class Window(NamedTuple):
    """One axis: tap j of output i reads input i * stride + j * dilation - before, if that is in [0, size)."""

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    output: int

    @classmethod
    def of(
        cls, size: int, kernel: int, stride: int, dilation: int, padding: Padding, may_be_empty: bool = False
    ) -> Window:
        """If it `may_be_empty`, an input that is too short for any window gives no output, and is no error."""
        require(size > 0 or may_be_empty, f"its input size is {size}, but must be positive")
        for name, value in ("window size", kernel), ("stride", stride), ("dilation", dilation):
            if value <= 0:
                raise ValueError(f"its {name} is {value}, but must be positive")
        span = (kernel - 1) * dilation + 1
        if max(span, stride, dilation) > MAX_SPAN:
            raise ValueError(f"its window, stride or dilation passes the limit of {MAX_SPAN:,}")
        output = ceil_div(size, stride) if Padding(padding) == Padding.SAME else max((size - span) // stride + 1, 0)
        require(output or may_be_empty, f"its window of {span} does not fit in an unpadded input of size {size}")
        return cls(size, kernel, stride, dilation, max(0, (output - 1) * stride + span - size) // 2, output)

    def runs(self, outputs: range) -> list[tuple[range, range]]:
        """These outputs in runs, each with the taps that lie inside the input for all of it and no others."""

        def inside(output: int) -> range:
            first = output * self.stride - self.before
            taps = range(max(-(first // self.dilation), 0), min(-((first - self.size) // self.dilation), self.kernel))
            return taps or range(0)

        # The outputs at which a tap enters the input or leaves it.
        edges = (edge + self.before - tap * self.dilation for tap in range(self.kernel) for edge in (0, self.size))
        changes = {output for edge in edges if (output := ceil_div(edge, self.stride)) in outputs}
        starts = [next(run) for _, run in groupby(sorted(changes.union(outputs[:1])), inside)]
        return [(range(start, stop), inside(start)) for start, stop in pairwise([*starts, outputs.stop])]

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def extent(self) -> int:
        """How many positions, padding included, the windows pass over."""
        return (self.output - 1) * self.stride + self.span

    @property
    def after(self) -> int:
        """The padding that the last window needs past the input."""
        return max(0, self.extent - self.size - self.before)

    @property
    def padded(self) -> bool:
        return bool(self.before or self.after)

    @property
    def useful_taps(self) -> range:
        """The taps outside these only ever meet padding."""
        first = max(0, self.before - (self.output - 1) * self.stride) // self.dilation
        return range(first, min(self.kernel, (self.before + self.size - 1) // self.dilation + 1))

    def band(self, start: int, stop: int) -> Window:
        """The window of outputs `start` to `stop` alone."""
        return self._replace(before=self.before - start * self.stride, output=stop - start)

    def counts(self) -> np.ndarray:
        """For each output, how many positions of its span are inside the input."""
        starts = np.arange(self.output, dtype=np.int64) * self.stride - self.before
        return np.minimum(starts + self.span, self.size) - np.maximum(starts, 0)

    def taps(self) -> Iterator[tuple[int, slice, slice]]:
        """Each tap that touches the input, with the outputs for which it does and the inputs that they read."""
        for tap in self.useful_taps:
            offset = tap * self.dilation - self.before
            start = max(0, ceil_div(-offset, self.stride))
            stop = min(self.output, (self.size - 1 - offset) // self.stride + 1)
            if start < stop:
                last = (stop - 1) * self.stride + offset
                yield tap, slice(start, stop), slice(start * self.stride + offset, last + 1, self.stride)


def window_masks(
    node: Node, bucket: Node, windows: Sequence[Window], padding: Padding, fill: float
) -> dict[tuple[int, int], Masking]:
    """The masks with which a bucket's windows, along axes 1 and on, see what the node's own do.

    The padding before an input depends on its size modulo the stride, and is least at a multiple of the stride.
    """
    masks = {}
    for axis in open_axes(node.input()):
        if 0 < axis <= len(windows):
            ours = windows[axis - 1]
            if padding == Padding.SAME:
                shift = ours.before - max(0, ours.span - ours.stride) // 2
                masks[0, axis] = Masking(fill, ours.stride // 2, bucket.output.shape[axis] * ours.stride, shift)
            else:
                masks[0, axis] = Masking(fill)
    return masks


def reads_past_end(windows: Sequence[Window], padding: Padding) -> bool:
    """Whether a window may, at some size, pass the end of the input."""
    return padding == Padding.SAME and any(window.span > 1 for window in windows)
