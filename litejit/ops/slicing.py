"""Operators that take regular parts of a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from litejit.graph import STRING, Node, Shape
from litejit.graph.frozen import frozen
from litejit.graph.sizes import ceil_div, with_size
from litejit.ops.base import ABOVE_RANK_4, Arrays, AxisMap, OnePass, Runner, axes_besides, operator
from litejit.ops.checks import axis_of, check_same_type, integers, positive_axis, require
from litejit.ops.dtypes import BOOL, INT8, INT16, INT32, QUANTIZED, UINT8, VALUES
from litejit.ops.fitting import Fit, Masking
from litejit.ops.reshaping import Movement


@frozen
class Slicing(Movement):
    """Takes evenly spaced indices from each axis."""

    types = VALUES
    only_copies = True

    def ranges(self, node: Node) -> list[range]:
        """The indices taken, for each axis of the input."""
        raise NotImplementedError

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        index = [slice(r.start, r.stop if r.stop >= 0 else None, r.step) if r else slice(0) for r in self.ranges(node)]
        return arrays[0][(*index, ...)].reshape(node.output.shape)

    def axis_map(self, node: Node) -> AxisMap:
        """Axes of size 1 may come and go, but the longer ones keep their order."""
        long = [(axis, taken) for axis, taken in enumerate(self.ranges(node)) if len(taken) != 1]
        places = [axis for axis, size in enumerate(node.output.shape) if size != 1]
        pairs = zip(long, places, strict=True)
        return {(0, axis): place for (axis, taken), place in pairs if taken == range(node.input().shape[axis])}

    def fit(self, node: Node, bucket: Node) -> Fit | None:
        masks = {}
        for axis, (ours, theirs) in enumerate(zip(self.ranges(node), self.ranges(bucket), strict=True)):
            if ours.step != theirs.step:
                return None
            if shift := theirs.start - ours.start:
                masks[0, axis] = Masking(reach=bucket.input().shape[axis], shift=shift)
        return Fit(self.output_shape(node), masks)


@operator("SLICE")
class Slice(Slicing):
    """Takes the input, the first index on each axis, and the sizes, where -1 means all the rest."""

    arity = (3, 3)
    parameters = (1, 2)
    versions = {INT8: 2, STRING: 3, INT16: 4, ABOVE_RANK_4: 5}
    quantizes_to = QUANTIZED
    shares_scale = True
    shape_inputs = (2,)

    def ranges(self, node: Node) -> list[range]:
        shape, ranges = node.input().shape, []
        starts, counts = integers(node.input(1), len(shape)), integers(node.input(2), len(shape))
        for size, start, count in zip(shape, starts, counts, strict=True):
            stop = size if count == -1 else start + count
            require(0 <= start <= stop <= size, f"the slice {start}:{stop} is out of range for an axis of size {size}")
            ranges.append(range(start, stop))
        return ranges

    def output_shape(self, node: Node) -> Shape:
        return tuple(map(len, self.ranges(node)))


@operator("STRIDED_SLICE")
class StridedSlice(Slicing):
    """Python's indexing: takes the input, begins, ends and strides. Bit i of each mask applies to entry i of those."""

    arity = (4, 4)
    parameters = (1, 2, 3)
    versions = {INT8: 2, BOOL: 3, STRING: 5, "ellipsis_mask": 6, "new_axis_mask": 6, "offset": 8, ABOVE_RANK_4: 4}
    quantizes_to = QUANTIZED
    shares_scale = True
    begin_mask: int = 0
    end_mask: int = 0
    ellipsis_mask: int = 0
    new_axis_mask: int = 0
    shrink_axis_mask: int = 0
    offset: bool = False  # each end is a distance from where its axis starts, after any mask and wrapping

    def ranges(self, node: Node) -> list[range]:
        return self._resolve(node)[0]

    def output_shape(self, node: Node) -> Shape:
        return self._resolve(node)[1]

    def _resolve(self, node: Node) -> tuple[list[range], Shape]:
        x, count = node.input(), node.input(1).size
        require(count < 32, f"it has {count} indices")
        entries = zip(*(integers(node.input(position), count) for position in (1, 2, 3)), strict=True)
        used = (1 << count) - 1
        require((self.ellipsis_mask & used).bit_count() <= 1, "it has more than one ellipsis")
        spare = len(x.shape) - (used & ~self.ellipsis_mask & ~self.new_axis_mask).bit_count()
        require(spare >= 0, f"it has too many indices for {x!r}")

        ranges: list[range] = []
        shape: list[int] = []
        for entry, (begin, end, stride) in enumerate(entries):
            bit, rest = 1 << entry, x.shape[len(ranges) :]
            if self.ellipsis_mask & bit:
                ranges += map(range, rest[:spare])
                shape += rest[:spare]
            elif self.new_axis_mask & bit:
                shape.append(1)
            elif self.shrink_axis_mask & bit:
                begin = 0 if self.begin_mask & bit else begin
                require(-rest[0] <= begin < rest[0], f"index {begin} is out of range for an axis of size {rest[0]}")
                ranges.append(range(begin % rest[0], begin % rest[0] + 1))
            else:
                require(stride, "it has a stride of 0")
                taken = range(rest[0])[None if self.begin_mask & bit else begin :: stride]
                if not self.end_mask & bit:
                    stop = taken.start + end if self.offset else end + rest[0] * (end < 0)
                    taken = taken[: max(ceil_div(stop - taken.start, stride), 0)]
                ranges.append(taken)
                shape.append(len(ranges[-1]))
        rest = x.shape[len(ranges) :]
        return [*ranges, *map(range, rest)], (*shape, *rest)


@frozen
class Splitting(OnePass):
    """Cuts a tensor along one axis into consecutive parts, one for each output."""

    types = VALUES
    only_copies = True

    def cut(self, node: Node) -> tuple[int, list[int]]:
        """The axis, and the size of each part along it."""
        raise NotImplementedError

    def shapes(self, node: Node) -> list[Shape]:
        x, (axis, sizes) = node.input(self.data_input), self.cut(node)
        check_same_type(x, *node.outputs)
        require(sum(sizes) == x.shape[axis], f"axis {axis} of {x!r} does not split into {len(sizes)} such parts")
        return [with_size(x.shape, axis, size) for size in sizes]

    def run(self, node: Node, arrays: Arrays, runner: Runner | None) -> Sequence[np.ndarray]:
        axis, sizes = self.cut(node)
        parts = np.split(arrays[self.data_input], list(accumulate(sizes[:-1])), axis)
        return [part.reshape(tensor.shape) for part, tensor in zip(parts, node.outputs, strict=True)]

    def axis_map(self, node: Node) -> AxisMap:
        return axes_besides(node, [self.cut(node)[0]], self.data_input)


@operator("SPLIT")
class Split(Splitting):
    """Takes the axis and the input, and cuts equal parts."""

    arity = (2, 2)
    data_input = 1
    parameters = (0,)
    versions = {INT8: 2, INT32: 3, INT16: 4}
    quantizes_to = QUANTIZED
    shares_scale = True
    num_splits: int = 1

    def cut(self, node: Node) -> tuple[int, list[int]]:
        shape = node.input(1).shape
        axis = axis_of(node.input(0), len(shape))
        require(self.num_splits == len(node.outputs), f"it has {len(node.outputs)} outputs, not {self.num_splits}")
        return axis, [shape[axis] // self.num_splits] * self.num_splits


@operator("SPLIT_V")
class SplitV(Splitting):
    """Takes the input, the sizes, of which one may be -1, and the axis."""

    arity = (3, 3)
    parameters = (1, 2)
    versions = {INT8: 2, INT16: 3}
    quantizes_to = QUANTIZED
    shares_scale = True
    num_splits: int = 1

    def cut(self, node: Node) -> tuple[int, list[int]]:
        require(self.num_splits == len(node.outputs), f"it has {len(node.outputs)} outputs, not {self.num_splits}")
        shape, sizes = node.input().shape, integers(node.input(1), self.num_splits)
        axis = axis_of(node.input(2), len(shape))
        if -1 in sizes:
            sizes[sizes.index(-1)] = shape[axis] - sum(sizes) - 1
        return axis, sizes


@operator("UNPACK")
class Unpack(Splitting):
    """One output for each index of the axis, without that axis."""

    versions = {INT8: 2, UINT8: 2, BOOL: 3, INT16: 4}
    quantizes_to = QUANTIZED
    shares_scale = True
    num: int = 1
    axis: int = 0

    def cut(self, node: Node) -> tuple[int, list[int]]:
        return positive_axis(self.axis, len(node.input().shape)), [1] * len(node.outputs)

    def shapes(self, node: Node) -> list[Shape]:
        axis, _ = self.cut(node)
        return [shape[:axis] + shape[axis + 1 :] for shape in super().shapes(node)]
