"""4-bit weights stay packed, since G w Gᵀ would take 16 times their memory. A step makes it anew on each call."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from operator import add

import numpy as np

from litejit.codegen.dsl import Function, Vec, i8, i32
from litejit.codegen.isa import Dot, Isa
from litejit.delegate.cpu.kernels.convolution.winograd.transforms import TAPS, Transform
from litejit.delegate.cpu.kernels.matmul.epilogue_plan import EpiloguePlan
from litejit.delegate.cpu.kernels.matmul.inner_product import InnerProductDot
from litejit.delegate.cpu.kernels.matmul.layer import Layer
from litejit.delegate.cpu.kernels.matmul.layouts import Plain
from litejit.delegate.cpu.kernels.matmul.packed import Block, PackedWeights, TableFormat
from litejit.delegate.cpu.kernels.matmul.packing import Frame, Packing, Parameters, fold
from litejit.delegate.cpu.kernels.matmul.rows import ConvertRows
from litejit.delegate.cpu.steps import Call, Kernel, Locator, Step, constant
from litejit.graph import Tensor
from litejit.graph.frozen import frozen

BYTE_CYCLES = 0.05  # for each byte of G w Gᵀ; measured on a Zen 5


@frozen
class TransformWeights(Kernel):
    """From one block of the layer's own weights, which are by tap and then by part, to that block of every group."""

    transform: Transform
    dot: Dot  # that of the products, with 4-bit weights
    vectors: int
    steps: int  # of a part
    parts: int
    group_size: int  # bytes from a group's block to the next group's
    table: TableFormat

    def emit(self, k: Function, isa: Isa) -> None:
        block, first = Block(k.pointer(), k.index(0), self.table, isa), k.pointer()
        dot, count, lanes = self.dot, self.steps * self.vectors, isa.lanes

        def along_axis(taps: Sequence[Vec]) -> list[Vec]:
            rows = self.transform.factors.tolist()
            return [reduce(add, (tap * n for tap, n in zip(taps, row, strict=True) if n)) for row in rows]

        with k.loop(self.parts) as part, k.loop(count) as vector:
            source = block.weights + (part * count + vector) * dot.step_size(lanes)
            target = first + part * self.group_size + vector * dot.widened.step_size(lanes)
            taps = [dot.load_weights(source, tap * self.parts * count, lanes) for tap in range(TAPS**2)]
            columns = [along_axis(taps[column::TAPS]) for column in range(TAPS)]
            for place, value in enumerate(value for row in zip(*columns, strict=True) for value in along_axis(row)):
                (target + place * self.parts * self.group_size).store(value)

        with k.loop(self.transform.places * self.parts) as group:
            steps, starts = first + group * self.group_size, [k.constant(i32, 0, lanes)] * self.vectors
            if isinstance(wide := dot.widened, InnerProductDot):
                starts = [-surplus for surplus in wide.surplus_at(steps, self.steps, self.vectors, lanes)]
            for number, start in enumerate(starts):
                (steps + (number - self.vectors) * isa.vector_size).store(start)


class _WeightsStep(Step):
    """Its rows are the blocks of the layer's channels."""

    label = "Winograd, transform the weights"

    def __init__(self, layer: Layer, kernel: TransformWeights, own: PackedWeights, frame: Frame) -> None:
        self._kernel, self._own, self._frame, self._table = kernel, own, frame, constant(frame.table)
        self.nodes, self.inputs = (layer.node,), ()
        self.outputs = (Tensor("packed", np.dtype(np.uint8), (frame.size,)),)
        self.rows, self.cycles = own.blocks, BYTE_CYCLES * frame.size

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        packed = at(self.outputs[0])
        if not rows.start:
            yield Call(ConvertRows(i32, Plain(i32, 1, 1)), (self._table, packed, self._frame.table_size // 4))
        for block in rows:
            yield Call(self._kernel, (self._own.entry(0, block, at), packed + int(self._frame.starts[block])))


def pack(layer: Layer, transform: Transform, epilogue: EpiloguePlan, packing: Packing) -> PackedWeights:
    """The products' weights, as a tensor, with the step that fills it from those of `layer`."""
    channels, inputs, outputs = packing.blocks()
    frame = Frame(packing, inputs, outputs, epilogue.parameters(channels), np.zeros_like(inputs))
    parts, dot = packing.groups // transform.places, replace(packing.dot, weights=i8, nibbles=1)
    walk = (TAPS**2 * parts, 0), packing.walk[-1]
    narrow = Packing(dot, walk, packing.lanes, packing.vectors, Plain(i32, layer.channels, 1))

    def fold_own() -> PackedWeights:
        rows = narrow.blocks()[0]
        nothing = np.zeros(len(rows), np.int64)
        return fold(narrow, layer.weights, Parameters(nothing, nothing, np.zeros((0, *rows.shape), np.int32)), rows)

    own = layer.weights.remember(narrow, fold_own)
    group_size = int(frame.starts[own.blocks] - frame.starts[0])
    kernel = TransformWeights(transform, dot, packing.vectors, packing.run_steps, parts, group_size, own.table)
    step = _WeightsStep(layer, kernel, own, frame)
    return PackedWeights(step.outputs[0], frame.format, frame.modes, len(channels), frame.size, steps=(step,))
