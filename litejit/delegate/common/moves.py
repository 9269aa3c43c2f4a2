"""The operators that move values in a regular pattern, each written as moves between views."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, product
from typing import NamedTuple

import numpy as np

from litejit import ops
from litejit.delegate.common.views import Move, View
from litejit.graph import Node, Operation, Tensor
from litejit.graph.sizes import ceil_div, round_up
from litejit.ops.padding import Borders, MirrorMode
from litejit.ops.stablehlo import padding as spreading
from litejit.passes.nodes import Refusal

Describe = Callable[[Node], Iterable[Move]]

MOST_TILED_AXES = 9  # each is two loops, and a call has room for the arguments of 20
MOST_MIRRORED_AXES = 4  # each triples the number of moves


class Mover(NamedTuple):
    describe: Describe
    refusal: Refusal


MOVERS: dict[type[Operation], Mover] = {}


def _moves(*operators: type[ops.Operator], refusal: Refusal = lambda node: None) -> Callable[[Describe], Describe]:
    """The decorated function gives the moves of a node of these operators."""

    def register(describe: Describe) -> Describe:
        MOVERS.update(dict.fromkeys(operators, Mover(describe, refusal)))
        return describe

    return register


def filler_of(value: float | np.number, like: Tensor) -> View:
    return View.of(Tensor.of(np.array(value, like.dtype), "fill"))


@_moves(ops.Reshape, ops.Squeeze, ops.ExpandDims, ops.Densify, ops.ReadVariable)
def _copy(node: Node) -> Iterator[Move]:
    for output in node.outputs:
        yield Move(View.of(node.input(), output.shape), View.of(output))


@_moves(ops.Bitcast, refusal=lambda node: "its bytes must become 0 or 1" if node.output.dtype == bool else None)
def _bitcast(node: Node) -> Iterator[Move]:
    yield Move(replace(View.of(node.output), tensor=node.input()), View.of(node.output))


@_moves(ops.Real, ops.Imag)
def _part(node: Node) -> Iterator[Move]:
    offset = node.output.dtype.itemsize * isinstance(node.op, ops.Imag)
    yield Move(replace(View.of(node.input()), offset=offset), View.of(node.output))


@_moves(ops.MatrixDiag, ops.MatrixSetDiag)
def _diagonal(node: Node) -> Iterator[Move]:
    whole, diagonals = View.of(node.output), View.of(node.input(len(node.inputs) - 1))
    yield Move(filler_of(0, node.output) if isinstance(node.op, ops.MatrixDiag) else View.of(node.input()), whole)
    yield Move(diagonals, View(node.output, diagonals.shape, (*whole.strides[:-2], sum(whole.strides[-2:]))))


@_moves(spreading.Pad, spreading.Dilate)
def _spread(node: Node[spreading.Spreading]) -> Iterator[Move]:
    x, y = View.of(node.input()), View.of(node.output)
    pairs = [axis.slices(count) for axis, count in zip(node.op.axes(node), x.shape, strict=True)]
    kept, places = (
        [range(view.shape[at])[pair[side]] for at, pair in enumerate(pairs)] for side, view in enumerate((x, y))
    )
    yield Move(View.of(node.input(len(node.inputs) - 1), ()), y)
    yield Move(x.take(kept), y.take(places))


@_moves(ops.AssignVariable)
def _assign(node: Node) -> Iterator[Move]:
    yield Move(View.of(node.input(1)), View.of(node.input(0)))


@_moves(ops.Transpose, ops.SpaceToDepth, ops.DepthToSpace)
def _permute(node: Node) -> Iterator[Move]:
    shape, order = node.op.view(node)
    source = View.of(node.input(), shape).transpose(order)
    yield Move(source, View.of(node.output, source.shape))


@_moves(ops.Slice, ops.StridedSlice)
def _slice(node: Node) -> Iterator[Move]:
    source = View.of(node.input()).take(node.op.ranges(node))
    yield Move(source, View.of(node.output, source.shape))


@_moves(ops.ReverseV2)
def _reverse(node: Node[ops.ReverseV2]) -> Iterator[Move]:
    axes = node.op.axes(node)
    ranges = [range(size)[:: -1 if axis in axes else 1] for axis, size in enumerate(node.output.shape)]
    yield Move(View.of(node.input()).take(ranges), View.of(node.output))


@_moves(ops.BroadcastTo)
def _broadcast(node: Node) -> Iterator[Move]:
    yield Move(View.of(node.input()), View.of(node.output))


@_moves(ops.Fill)
def _fill(node: Node) -> Iterator[Move]:
    yield Move(View.of(node.input(1), ()), View.of(node.output))


def _too_many_tiled(node: Node) -> str | None:
    tiled = sum(a != b for a, b in zip(node.input().shape, node.output.shape, strict=True))
    return f"it tiles more than {MOST_TILED_AXES} axes" if tiled > MOST_TILED_AXES else None


@_moves(ops.Tile, refusal=_too_many_tiled)
def _tile(node: Node) -> Iterator[Move]:
    pairs = list(zip(node.input().shape, node.output.shape, strict=True))
    source = View.of(node.input(), tuple(count for size, _ in pairs for count in (1, size)))
    yield Move(source, View.of(node.output, tuple(count for size, whole in pairs for count in (whole // size, size))))


def _consecutive(whole: View, axis: int, sizes: Sequence[int]) -> Iterator[View]:
    for size, stop in zip(sizes, accumulate(sizes), strict=True):
        yield whole.along(axis, range(stop - size, stop))


@_moves(ops.Split, ops.SplitV, ops.Unpack)
def _split(node: Node) -> Iterator[Move]:
    parts = _consecutive(View.of(node.input(node.op.data_input)), *node.op.cut(node))
    for source, output in zip(parts, node.outputs, strict=True):
        yield Move(source, View.of(output, source.shape))


@_moves(ops.Concatenation, ops.Pack)
def _join(node: Node) -> Iterator[Move]:
    op, output, parts = node.op, node.output, node.op.parts(node)
    axis = op.axis % len(output.shape)
    sizes = [part.size * output.shape[axis] // output.size for part in parts]
    for part, target in zip(parts, _consecutive(View.of(output), axis, sizes), strict=True):
        rescales = isinstance(op, ops.Concatenation) and op.rescales(node, part)
        table = op.requantize(node, part, np.arange(256, dtype=np.uint8)).tobytes() if rescales else None
        yield Move(View.of(part, target.shape), target, table)


@_moves(ops.Pad, ops.PadV2)
def _pad(node: Node[ops.Pad]) -> Iterator[Move]:
    given, inside = node.optional(2), View.of(node.output)
    filler = filler_of(node.op.fill(node), node.output) if given is None else View.of(given, ())
    for axis, (before, after) in enumerate(node.op.paddings(node)):
        first, inside, last = _consecutive(inside, axis, [before, node.input().shape[axis], after])
        yield from (Move(filler, first), Move(filler, last))
    yield Move(View.of(node.input()), inside)


def _too_many_mirrored(node: Node[ops.MirrorPad]) -> str | None:
    mirrored = sum(map(any, node.op.paddings(node)))
    return f"it mirrors more than {MOST_MIRRORED_AXES} axes" if mirrored > MOST_MIRRORED_AXES else None


@_moves(ops.MirrorPad, refusal=_too_many_mirrored)
def _mirror(node: Node[ops.MirrorPad]) -> Iterator[Move]:
    skipped = int(node.op.mode == MirrorMode.REFLECT)

    def segments(size: int, border: tuple[int, int]) -> list[tuple[range, range]]:
        (before, after), inside = border, range(size)
        sources = inside[skipped:][:before][::-1], inside, inside[::-1][skipped:][:after]
        return [(s, range(at, at + len(s))) for s, at in zip(sources, (0, before, before + size), strict=True) if s]

    for choice in product(*map(segments, node.input().shape, node.op.paddings(node))):
        yield Move(
            View.of(node.input()).take([s for s, _ in choice]), View.of(node.output).take([t for _, t in choice])
        )


def _blocks(space: Tensor, batch: Tensor, blocks: Sequence[int], borders: Borders) -> Iterator[tuple[View, View]]:
    """Matching views of a tensor and of its form with the blocks in the batch, which leave out the borders."""
    spatial = range(len(blocks))
    order = [len(blocks), *(axis for a in spatial for axis in (len(blocks) + 1 + a, a)), 2 * len(blocks) + 1]
    blocked = View.of(batch, (*blocks, space.shape[0], *batch.shape[1:])).transpose(order)
    for choice in product(*(_block_runs(borders[a + 1][0], space.shape[a + 1], blocks[a]) for a in spatial)):
        plain = View.of(space)
        for a, (start, rows, places) in reversed(list(enumerate(choice))):
            plain = plain.along(a + 1, range(start, start + len(rows) * len(places)))
            plain = plain.unfold(a + 1, len(rows), len(places))
        yield plain, blocked.take([range(space.shape[0]), *(indices for _, *both in choice for indices in both)])


def _block_runs(before: int, size: int, block: int) -> Iterator[tuple[int, range, range]]:
    """An axis as a part of a block, whole blocks and another part: the first index, the blocks, the places in each."""
    end = before + size
    first = min(round_up(before, block), end)
    last = max(end // block * block, first)
    for start, stop in (before, first), (first, last), (last, end):
        if start < stop:
            places = range(start % block, (stop - 1) % block + 1)
            yield start - before, range(start // block, ceil_div(stop, block)), places


@_moves(ops.SpaceToBatchNd)
def _space_to_batch(node: Node[ops.SpaceToBatchNd]) -> Iterator[Move]:
    if node.output.size > node.input().size:
        yield Move(filler_of(node.op.fill(node), node.output), View.of(node.output))
    for plain, blocked in _blocks(node.input(), node.output, node.op.blocks(node), node.op.borders(node)):
        yield Move(plain, blocked)


@_moves(ops.BatchToSpaceNd)
def _batch_to_space(node: Node[ops.BatchToSpaceNd]) -> Iterator[Move]:
    for plain, blocked in _blocks(node.output, node.input(), node.op.blocks(node), node.op.borders(node)):
        yield Move(blocked, plain)
