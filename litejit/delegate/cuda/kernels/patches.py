"""An image as the matrix whose rows are the patches under its windows, which is never made."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from litejit.codegen.dsl import Ptr, Type, Vec, concat
from litejit.codegen.dsl.gpu import Thread
from litejit.delegate.cuda.kernels.indexing import all_of, unravel, vector_lanes
from litejit.delegate.cuda.kernels.product import Product
from litejit.ops import Window

_POINT = Window(1, 1, 1, 1, 0, 1)


def is_pointwise(windows: Sequence[Window]) -> bool:
    return all(w.kernel == w.stride == 1 and w.before == 0 and w.output == w.size for w in windows)


class Corner(NamedTuple):
    """Where a patch starts. A position in the padding before the image has wrapped around, and so is past its end."""

    offset: Vec  # in elements, as is `x`
    y: Vec
    x: Vec


@dataclass(frozen=True)
class Patches:
    type: Type
    channels: int  # of a pixel
    tap_depth: int  # those of them that one group of the layer reads
    rows: Window = _POINT
    columns: Window = _POINT

    @classmethod
    def of(cls, type: Type, channels: int, tap_depth: int, windows: Sequence[Window]) -> Patches:
        return cls(type, channels, tap_depth, *(() if is_pointwise(windows) else windows))

    @property
    def depth(self) -> int:
        return self.rows.kernel * self.columns.kernel * self.tap_depth

    @property
    def _run(self) -> int:
        """How many neighbours in a patch are neighbours in the image."""
        whole_rows = self.columns.dilation == 1 and self.tap_depth == self.channels
        return self.columns.kernel * self.channels if whole_rows else self.tap_depth

    def lanes(self, product: Product) -> int:
        """Of one load, which is aligned, and lies either in the image or in the padding."""
        window = self.columns
        moves = (count * self.channels for count in (window.stride, window.before, window.size))
        return vector_lanes(self.type, product.lane_depth, self._run, *moves)

    def corner(self, patch: Vec) -> Corner:
        rows, columns = self.rows, self.columns
        image, row, column = unravel(patch, rows.output, columns.output)
        y, x = row * rows.stride - rows.before, (column * columns.stride - columns.before) * self.channels
        return Corner((image * rows.size + y) * (columns.size * self.channels) + x, y, x)

    def places(
        self, k: Thread, product: Product, image: Ptr, padding: Ptr, corners: Sequence[Corner], step: int | Vec
    ) -> list[list[Ptr]]:
        """For each patch, the addresses of this lane's loads at one step."""
        last = step + 1 if isinstance(step, int) else product.steps
        ragged = last * 4 * product.lane_depth > self.depth
        result: list[list[Ptr]] = [[] for _ in corners]
        for start in range(0, product.lane_depth, self.lanes(product)):
            at = (k.lane % 4 + step * 4) * product.lane_depth + start
            for places, (offset, conditions) in zip(result, self._elements(corners, at), strict=True):
                inside = all_of([at < self.depth if ragged else None, *conditions])
                place = image + offset * self.type.size
                places.append(place if inside is None else k.either(inside, place, padding))
        return result

    def _elements(self, corners: Sequence[Corner], at: Vec) -> Iterator[tuple[Vec, list[Vec | None]]]:
        """For each patch, where its element `at` lies, and what must hold for that to be in the image."""
        rows, columns, line = self.rows, self.columns, self.columns.size * self.channels
        dy, dx = unravel(at, self.depth // rows.kernel) if rows.kernel > 1 else (at.like(0), at)
        if self._run < self.depth // rows.kernel:
            dx = dx // self._run * (columns.dilation * self.channels) + dx % self._run
        dy *= rows.dilation
        for corner in corners:
            down = corner.y + dy < rows.size if rows.padded else None
            yield corner.offset + (dy * line + dx), [down, corner.x + dx < line if columns.padded else None]

    def load(self, product: Product, places: Sequence[Sequence[Ptr]]) -> list[Vec]:
        return [concat([place.load(self.type, self.lanes(product)) for place in patch]) for patch in places]


@dataclass(frozen=True)
class TransposedPatches(Patches):
    """Its windows are the forward convolution's. A tap that falls between two pixels reads the padding."""

    def lanes(self, product: Product) -> int:
        return vector_lanes(self.type, product.lane_depth, self.channels)

    def corner(self, patch: Vec) -> Corner:
        """The image's first row, and the positions of the first tap, counted in pixels of the output."""
        image, row, column = unravel(patch, self.rows.size, self.columns.size)
        return Corner(image * self.rows.output, row + self.rows.before, column + self.columns.before)

    def _elements(self, corners: Sequence[Corner], at: Vec) -> Iterator[tuple[Vec, list[Vec | None]]]:
        rows, columns = self.rows, self.columns
        i, j, channel = unravel(at, columns.kernel, self.channels)
        for corner in corners:
            (y, below), (x, beside) = unravel(corner.y - i, rows.stride), unravel(corner.x - j, columns.stride)
            inside = (corner.y >= i) & (corner.x >= j) & (y < rows.output) & (x < columns.output)
            offset = ((corner.offset + y) * columns.output + x) * self.channels + channel
            yield offset, [inside, (below | beside).equals(0)]
