"""Loops whose counts and strides are arguments, so that one kernel serves many shapes.

`vectors` ends a run on a partial vector. The others need no mask: the last vector or tile of an axis steps back to
overlap the one before it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from litejit.codegen.dsl import Function, Ptr, Symbolic, Vec, minimum
from litejit.delegate.common.views import Axis

ONCE = Axis(1, 0, 0)


def flatten(axes: Iterable[Axis]) -> list[int]:
    """The arguments that a `Nest` takes."""
    return [number for axis in axes for number in axis]


def vectors(k: Function, length: int | Vec, lanes: int) -> Iterator[tuple[int | Vec, int | Vec | None]]:
    """The start of each vector of a run, with the count of a last, partial one. The body is written for each kind."""
    length = k.index(length) if isinstance(length, Symbolic) else length
    whole = length & -lanes
    if isinstance(whole, Vec) or whole:
        with k.loop(whole, step=lanes) as start:
            yield start, None
    if isinstance(length, Vec):
        with k.when(k.index(whole) < length):
            yield whole, length - whole
    elif length % lanes:
        yield whole, length % lanes


def cover(count: int, width: int) -> list[int]:
    """Where pieces of `width` start so that they cover `count` items, which are no fewer."""
    return [min(start, count - width) for start in range(0, count, width)]


@contextmanager
def tiles(k: Function, count: int | Vec, width: int) -> Iterator[Vec]:
    """`cover` as a loop."""
    with k.loop(count, step=width) as start:
        whole = width == 1 or (isinstance(count, int) and count % width == 0)
        yield start if whole else minimum(start, k.index(count - width))


class Nest:
    """Takes one `Axis` from the kernel's arguments for each of `widths`, the items that the body handles at once."""

    def __init__(self, k: Function, widths: Sequence[int]) -> None:
        self._k, self._widths = k, widths
        self._axes = [(k.integer(), k.integer(), k.integer()) for _ in widths]

    @contextmanager
    def walk(self, source: Ptr, target: Ptr) -> Iterator[tuple[Ptr, Ptr]]:
        with ExitStack() as loops:
            for (count, source_stride, target_stride), width in zip(self._axes, self._widths, strict=True):
                index = loops.enter_context(tiles(self._k, count, width))
                source, target = source + index * source_stride, target + index * target_stride
            yield source, target
