"""Transposed convolutions, as ordinary ones whose results are woven together.

Along one axis, output position q * stride + phase - before takes the taps phase, phase + stride, ... from the inputs
q, q - 1, ..., so each phase is a convolution of stride 1. Neighbouring phases with equal windows are channels of one.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, product

import numpy as np

from litejit import ops
from litejit.delegate.cpu.context import Context
from litejit.delegate.cpu.kernels.convolution.layer import single
from litejit.delegate.cpu.kernels.convolution.methods import choice
from litejit.delegate.cpu.kernels.movement.step import MoveStep
from litejit.delegate.cpu.kernels.movement.views import Move, View
from litejit.delegate.cpu.kernels.rules import lowers
from litejit.delegate.cpu.steps import Step
from litejit.graph import Node, Quantization, Tensor
from litejit.graph.limits import MAX_TENSOR_BYTES
from litejit.graph.memo import remember
from litejit.graph.sizes import ceil_div
from litejit.ops import Window
from litejit.passes.padded import PaddedConv2D

FEW_CHANNELS = 16  # below this, phases share a convolution even if it then computes a border that is dropped


@dataclass(frozen=True)
class _Phases:
    """Neighbouring phases with the same number of taps, and the values of q at which each lies inside the output."""

    phases: range
    taps: int
    steps: range


def _runs(window: Window) -> Iterator[_Phases]:
    size, kernel, stride, _, before, _ = window
    for start, stop in pairwise(sorted({0, kernel % stride, before % stride, (size + before) % stride, stride})):
        taps, first, end = (ceil_div(position - start, stride) for position in (kernel, before, size + before))
        if first < end:
            yield _Phases(range(start, stop), taps, range(first, end))


def _shared(window: Window, merges: bool) -> Iterator[tuple[_Phases, list[_Phases]]]:
    """What each convolution computes, and the parts of it that are kept."""
    groups: dict[object, list[_Phases]] = {}
    for run in _runs(window):
        groups.setdefault(run.taps if merges else run, []).append(run)
    for runs in groups.values():
        first = min(max(runs[0].taps - 1, 0), *(run.steps.start for run in runs))  # a window cannot start inside
        steps = range(first, max(run.steps.stop for run in runs))
        yield _Phases(range(runs[0].phases.start, runs[-1].phases.stop), runs[0].taps, steps), runs


def _operands(node: Node, rows: _Phases, columns: _Phases) -> tuple[Tensor, Tensor | None]:
    """The weights and the bias of the convolution whose channels are these phases."""
    weights, bias = node.input(1), node.op.bias(node)
    copies, quant = len(rows.phases) * len(columns.phases), weights.quantization
    down, across = (
        np.add.outer(part.phases, np.arange(part.taps)[::-1] * stride)
        for part, stride in ((rows, node.op.stride_h), (columns, node.op.stride_w))
    )
    values = weights.value[:, down[:, None, :, None], across[None, :, None, :]]
    values = np.moveaxis(values, 0, 2).reshape(-1, rows.taps, columns.taps, weights.shape[3])
    if quant and quant.per_channel:
        quant = Quantization.of(np.tile(quant.scales, copies))
    if bias:
        bias = Tensor(bias.name, bias.dtype, (copies * bias.size,), data=np.tile(bias.value.ravel(), copies))
    return Tensor(weights.name, weights.dtype, values.shape, quant, values), bias


def _convolution(node: Node, x: Tensor, operands: tuple[Tensor, Tensor | None], windows: tuple[Window, ...]) -> Node:
    op = PaddedConv2D(given=windows, fused_activation_function=node.op.fused_activation_function)
    y, shape = node.output, (x.shape[0], *(window.output for window in windows), operands[0].shape[0])
    return Node(op, (x, *operands), (Tensor(y.name, y.dtype, shape, y.quantization),), node.index)


def _untouched(node: Node) -> Tensor:
    """The output of a pixel that no tap reaches."""
    x, weights, bias = node.input(node.op.data_input), node.input(1), node.op.bias(node)
    pixel, tap = replace(x, shape=(1, 1, 1, 1)), replace(weights, shape=(weights.shape[0], 1, 1, 1))
    zeros = [np.full(t.shape, t.quant.zero_point if t.dtype.kind != "f" else 0, t.dtype) for t in (pixel, tap)]
    alone = _convolution(node, pixel, (tap, bias), (single(1), single(1)))
    return replace(alone.output, data=ops.evaluate(alone, [*zeros, bias and bias.value])[0])


def _pieces(node: Node) -> Iterator[tuple[Node | None, list[Move]]]:
    """Each convolution, with the moves of its result into the output."""
    x, y, windows = node.input(node.op.data_input), node.output, node.op.windows(node)
    sides = [_shared(window, y.shape[3] < FEW_CHANNELS) for window in windows]
    made = remember(node.input(1), ("phases", node.op.bias(node), node.op), dict)
    for (rows, kept_rows), (columns, kept_columns) in product(*sides):
        kept = list(product(kept_rows, kept_columns))
        if not (rows.taps and columns.taps):
            yield None, [Move(View.of(_untouched(node), y.shape[3:]), _target(y, windows, runs)) for runs in kept]
            continue
        if (key := (rows.phases, columns.phases)) not in made:
            made[key] = _operands(node, rows, columns)
        given = tuple(
            Window(size, part.taps, 1, 1, part.taps - 1 - part.steps.start, len(part.steps))
            for size, part in zip(x.shape[1:3], (rows, columns), strict=True)
        )
        piece = _convolution(node, x, made[key], given)
        yield piece, [Move(_source(piece.output, (rows, columns), runs), _target(y, windows, runs)) for runs in kept]


def _source(result: Tensor, computed: Sequence[_Phases], kept: Sequence[_Phases]) -> View:
    """As [batch, rows, columns, phases of rows, phases of columns, channels]."""
    counts = [len(part.phases) for part in computed]
    view = View.of(result, (*result.shape[:3], *counts, result.shape[3] // counts[0] // counts[1]))
    for axis, (whole, part) in enumerate(zip(computed, kept, strict=True), 1):
        for at, outer, inner in (axis, whole.steps, part.steps), (axis + 2, whole.phases, part.phases):
            view = view.along(at, range(inner.start - outer.start, inner.stop - outer.start))
    return view


def _target(y: Tensor, windows: Sequence[Window], kept: Sequence[_Phases]) -> View:
    image, *pixel, channel = View.of(y).strides
    axes = list(zip(windows, kept, pixel, strict=True))
    offset = sum((part.steps.start * w.stride + part.phases.start - w.before) * stride for w, part, stride in axes)
    shape = y.shape[0], *(len(part.steps) for part in kept), *(len(part.phases) for part in kept), y.shape[3]
    return View(y, shape, (image, *(w.stride * stride for w, _, stride in axes), *pixel, channel), offset)


def _refusal(node: Node) -> str | None:
    if not all(tensor is None or tensor.constant for tensor in (node.input(1), node.op.bias(node))):
        return "its weights or bias are known only at run time"
    if node.op.hybrid(node):
        return "its weights are quantized but its input is not"
    pieces = [piece for piece, _ in _pieces(node) if piece]
    if any(piece.output.nbytes > MAX_TENSOR_BYTES for piece in pieces):
        return "it is too large for the kernels' offsets"
    return next(filter(None, map(choice.refusal, pieces)), None)


@lowers(ops.TransposeConv, ops.Convolution2DTransposeBias, refusal=_refusal)
def _lower(group: Sequence[Node], context: Context) -> list[Step]:
    pieces = list(_pieces(group[0]))
    steps = [step for piece, _ in pieces if piece for step in choice.lower([piece], context)]
    for step in steps:
        step.nodes = tuple(group)
    return [*steps, MoveStep(group, [move for _, moves in pieces for move in moves], context)]
