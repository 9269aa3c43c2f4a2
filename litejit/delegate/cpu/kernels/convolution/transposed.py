"""Transposed convolutions, as ordinary ones whose results are woven together.

Along one axis, write an output's position as q * stride + phase - before. Without dilation it takes the taps phase,
phase + stride, ... from the inputs q, q - 1, ..., so each phase is a convolution of stride 1. Neighbouring phases with
equal windows are channels of one convolution. With dilation, a phase takes the taps t for which t * dilation - phase
is a multiple of the stride, and the quotient says how far before q their inputs lie.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise, product

import numpy as np

from litejit import ops
from litejit.delegate.common.context import Context
from litejit.delegate.common.views import Move, View
from litejit.delegate.cpu.kernels.convolution import operators
from litejit.delegate.cpu.kernels.convolution.layer import ConvLayer, single
from litejit.delegate.cpu.kernels.convolution.volumes import VolumeLayer
from litejit.delegate.cpu.kernels.matmul.layer import operands
from litejit.delegate.cpu.kernels.matmul.weights import Weights
from litejit.delegate.cpu.kernels.movement.step import MoveStep
from litejit.delegate.cpu.kernels.rules import lowers
from litejit.delegate.cpu.steps import Step
from litejit.graph import Node, Tensor
from litejit.graph.frozen import frozen
from litejit.graph.limits import MAX_TENSOR_BYTES
from litejit.graph.sizes import ceil_div
from litejit.ops import Window
from litejit.passes.padding import PaddedConv2D

FEW_CHANNELS = 16  # below this, phases share a convolution even if it then computes a border that is dropped
MOST_DILATED_PHASES = 27  # each is a convolution of its own


@frozen
class _Phases:
    """Neighbouring phases, and the values of q that are wanted of them."""

    phases: range
    taps: range  # of the first phase; those of each further one are one greater
    positions: range

    def delays(self, window: Window) -> range:
        """How far before q the input of each tap lies."""
        first = (self.taps.start * window.dilation - self.phases.start) // window.stride
        step = self.taps.step * window.dilation // window.stride
        return range(first, first + len(self.taps) * step, step)


def _runs(window: Window) -> Iterator[_Phases]:
    """Phases with equally many taps, and the same values of q at which they lie inside the output.

    The output may go on past the last input's reach. Those values of q are a run of their own, with no taps.
    """
    size, kernel, stride, dilation, before, inputs = window
    edges = range(stride) if dilation > 1 else {0, kernel % stride, before % stride, (size + before) % stride}
    for start, stop in pairwise([*sorted(edges), stride]):
        period = stride // math.gcd(stride, dilation)
        tap = start if dilation == 1 else next((t for t in range(period) if t * dilation % stride == start), kernel)
        first, end = (ceil_div(position - start, stride) for position in (before, size + before))
        run = _Phases(range(start, stop), range(tap, kernel, period), range(first, end))
        reached = min(max(inputs + run.delays(window)[-1], first), end) if run.taps else first
        if first < reached:
            yield replace(run, positions=range(first, reached))
        if reached < end:
            yield replace(run, taps=run.taps[:0], positions=range(reached, end))


def _shared(window: Window, merges: bool) -> Iterator[tuple[_Phases, list[_Phases]]]:
    """What each convolution computes, and the parts of it that are kept."""
    groups: dict[object, list[_Phases]] = {}
    for run in _runs(window):
        key = len(run.taps), None if merges and window.dilation == 1 else run.phases
        groups.setdefault(key, []).append(run)
    for runs in groups.values():
        # The first window cannot start inside the input.
        first = min([*runs[0].delays(window)[-1:], *(run.positions.start for run in runs)])
        positions = range(first, max(run.positions.stop for run in runs))
        yield _Phases(range(runs[0].phases.start, runs[-1].phases.stop), runs[0].taps, positions), runs


def _weights(node: Node, parts: Sequence[_Phases]) -> Weights:
    """Its rows are [phases..., channels], and its columns [taps in reverse..., depth]."""
    tensor, axis = node.input(1), node.op.channel_axis
    (channels, *_, depth), strides = (
        (sizes[axis], *sizes[:axis], *sizes[axis + 1 :]) for sizes in (tensor.shape, View.of(tensor).strides)
    )
    channel, *tap, element = (stride // tensor.dtype.itemsize for stride in strides)
    row_axes = [*(len(part.phases) for part in parts), channels]
    column_axes = [*(len(part.taps) for part in parts), depth]
    last = sum(part.taps[-1] * stride for part, stride in zip(parts, tap, strict=True))
    backward = [-part.taps.step * stride for part, stride in zip(parts, tap, strict=True)]
    values = tensor.value.reshape(-1)

    def read(rows: np.ndarray, span: slice) -> np.ndarray:
        columns = np.unravel_index(np.arange(span.start, span.stop), column_axes)
        starts = last + np.array([*tap, channel]) @ np.array(np.unravel_index(rows, row_axes))
        return values[starts[:, None] + np.array([*backward, element]) @ np.array(columns)]

    form = axis, *((len(part.phases), part.taps) for part in parts)
    return Weights(tensor, math.prod(row_axes), math.prod(column_axes), read, form)


def _convolution(node: Node, parts: Sequence[_Phases]) -> ConvLayer:
    x, y, weights = node.input(node.op.data_input), node.output, _weights(node, parts)
    windows = []
    for size, part, window in zip(x.shape[1:-1], parts, node.op.windows(node), strict=True):
        delays, positions = part.delays(window), part.positions
        windows.append(Window(size, len(delays), 1, delays.step, delays[-1] - positions.start, len(positions)))
    result = Tensor(y.name, y.dtype, (x.shape[0], *(window.output for window in windows), weights.rows), y.quantization)
    sizes = {"batch": x.shape[0], "depth": x.shape[-1], "channels": weights.rows}
    return (VolumeLayer if len(windows) > 2 else ConvLayer).over(
        *windows, **operands(node, weights) | sizes | {"output": result}
    )


def _untouched(node: Node) -> Tensor:
    """The output of a pixel that no tap reaches."""
    x, weights, bias, y = node.input(node.op.data_input), node.input(1), node.op.bias(node), node.output
    pixel, tap = replace(x, shape=(1, 1, 1, 1)), replace(weights, shape=(y.shape[-1], 1, 1, 1))
    zeros = [np.full(t.shape, t.quant.zero_point if t.dtype.kind != "f" else 0, t.dtype) for t in (pixel, tap)]
    op = PaddedConv2D(given=(single(1), single(1)), fused_activation_function=node.op.fused_activation_function)
    alone = Node(op, (pixel, tap, bias), (Tensor(y.name, y.dtype, (1, 1, 1, y.shape[-1]), y.quantization),))
    return replace(alone.output, data=ops.evaluate(alone, [*zeros, bias and bias.value])[0])


def _pieces(node: Node) -> Iterator[tuple[ConvLayer | None, list[Move]]]:
    """Each convolution, with the moves of its result into the output."""
    y, windows = node.output, node.op.windows(node)
    merges = y.shape[-1] < FEW_CHANNELS or len(windows) > 2  # three axes could make 64 convolutions
    untouched = cache(lambda: View.of(_untouched(node), y.shape[-1:]))
    for sides in product(*(_shared(window, merges) for window in windows)):
        parts, kept = zip(*sides, strict=True)
        layer = _convolution(node, parts) if all(part.taps for part in parts) else None
        moves = []
        for runs in product(*kept):
            source = _result_part(layer.output, parts, runs) if layer else untouched()
            moves.append(Move(source, _output_part(y, windows, runs)))
        yield layer, moves


def _result_part(result: Tensor, computed: Sequence[_Phases], kept: Sequence[_Phases]) -> View:
    """As [batch, positions..., phases..., channels]."""
    counts = [len(part.phases) for part in computed]
    view = View.of(result, (*result.shape[:-1], *counts, result.shape[-1] // math.prod(counts)))
    for axis, (whole, part) in enumerate(zip(computed, kept, strict=True), 1):
        for at, outer, inner in (axis, whole.positions, part.positions), (axis + len(kept), whole.phases, part.phases):
            view = view.along(at, range(inner.start - outer.start, inner.stop - outer.start))
    return view


def _output_part(y: Tensor, windows: Sequence[Window], kept: Sequence[_Phases]) -> View:
    image, *pixel, channel = View.of(y).strides
    axes = list(zip(windows, kept, pixel, strict=True))
    offset = sum((part.positions.start * w.stride + part.phases.start - w.before) * stride for w, part, stride in axes)
    shape = y.shape[0], *(len(part.positions) for part in kept), *(len(part.phases) for part in kept), y.shape[-1]
    return View(y, shape, (image, *(w.stride * stride for w, _, stride in axes), *pixel, channel), offset)


def _refusal(node: Node) -> str | None:
    x, weights = node.input(node.op.data_input), node.input(1)
    if not all(tensor is None or tensor.constant for tensor in (weights, node.op.bias(node))):
        return "its weights or bias are known only at run time"
    if x.dtype.kind == "f" != weights.dtype.kind:
        return "its weights are quantized but its input is not"
    if math.prod(window.stride for window in node.op.windows(node) if window.dilation > 1) > MOST_DILATED_PHASES:
        return "it is dilated, and its strides are long"
    layers = [layer for layer, _ in _pieces(node) if layer]
    if any(layer.output.nbytes > MAX_TENSOR_BYTES for layer in layers):
        return "the result of one of its phases would be too large a tensor"
    return next(filter(None, map(operators.refusal, layers)), None)


@lowers(ops.TransposeConv, ops.Convolution2DTransposeBias, ops.Conv3DTranspose, refusal=_refusal)
def _lower(group: Sequence[Node], context: Context) -> list[Step]:
    pieces = list(_pieces(group[0]))
    steps = [step for layer, _ in pieces if layer for step in operators.lower(layer, (), context)]
    return [*steps, MoveStep(group, [move for _, moves in pieces for move in moves], context)]
