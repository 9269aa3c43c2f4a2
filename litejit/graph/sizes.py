"""Arithmetic on sizes, shapes and ranges."""

from __future__ import annotations

import math
from collections.abc import Sequence

from litejit.graph.graph import Graph
from litejit.graph.tensor import Shape


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def power_below(number: int) -> int:
    """The greatest power of two that is no greater than a positive number."""
    return 1 << (number.bit_length() - 1)


def power_above(number: int) -> int:
    """The least power of two that is no less than a positive number."""
    return 1 << (number - 1).bit_length()


def share(whole: range, part: int, parts: int, unit: int = 1) -> range:
    """One of `parts` pieces of nearly equal length, which are cut at multiples of `unit`."""
    units = ceil_div(len(whole), unit)
    return whole[units * part // parts * unit : units * (part + 1) // parts * unit]


def fits(shape: Shape, signature: Shape) -> bool:
    """Whether they differ only in the signature's open dimensions."""
    return len(shape) == len(signature) and all(old in (-1, new) for old, new in zip(signature, shape, strict=True))


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def first_long_axis(shape: Shape) -> int:
    """The first axis whose size is not 1, or 0 if there is none."""
    return next((axis for axis, size in enumerate(shape) if size != 1), 0)


def rows_of(graph: Graph, shapes: Sequence[Shape]) -> int:
    """The batch size, if every input was exported for one row and is given the same number. Otherwise 1."""
    alike = all(x.shape[:1] == (1,) and len(x.shape) == len(new) for x, new in zip(graph.inputs, shapes, strict=True))
    return shapes[0][0] if alike and len({shape[0] for shape in shapes}) == 1 else 1


def batched(shape: Shape, rows: int) -> Shape:
    """The shape of that many tensors, one after the other."""
    return shape if rows == 1 else (rows * math.prod(shape[:1]), *shape[1:])
