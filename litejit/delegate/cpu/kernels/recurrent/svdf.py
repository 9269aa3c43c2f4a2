"""SVDF, with a row for each sequence of the batch."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Function, Ptr, Type, Var, Vec, f32, i8, i16, i32
from litejit.codegen.isa import Isa
from litejit.delegate.aligned import LINE
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.loops import vectors
from litejit.delegate.cpu.kernels.matmul.dots import pair_dot
from litejit.delegate.cpu.kernels.recurrent.cells import activate, quantize_row, scaled
from litejit.delegate.cpu.kernels.recurrent.products import Gemv, matrix, refusal, transfer
from litejit.delegate.cpu.kernels.rules import lowers
from litejit.delegate.cpu.steps import Call, Kernel, Locator, NodeStep, Step, constant
from litejit.delegate.formulas.storage import restore, zero_point
from litejit.graph import Node, Tensor
from litejit.graph.frozen import frozen
from litejit.graph.sizes import ceil_div, round_up
from litejit.ops.dtypes import FLOAT32, UINT8
from litejit.ops.recurrent.base import real_weights

STREAMS = 4  # vectors of filters whose sums are formed side by side, to cover the latency


@frozen
class Svdf(Kernel):
    """The integer form's parameters are the multipliers to the state and to the output, and the output's zero point."""

    depth: int
    units: int
    rank: int
    memory: int
    source: Type
    target: Type
    hybrid: bool
    asymmetric: bool
    activation: ops.Activation

    @property
    def filters(self) -> int:
        return self.units * self.rank

    @property
    def state(self) -> Type:
        """That of the time weights too."""
        return f32 if self.source.floating else i16

    @property
    def wide(self) -> Type:
        return f32 if self.source.floating else i32

    def product(self, isa: Isa) -> Gemv:
        """Its matrices are the feature weights, dealt out a vector of filters at a time."""
        dot = pair_dot(isa) if self.hybrid else isa.float_dot if self.source.floating else isa.dot
        return Gemv(dot, isa.lanes, min(STREAMS, ceil_div(self.filters, isa.lanes)), self.depth, self.hybrid)

    def scratch(self, isa: Isa) -> tuple[int, int, int]:
        """Where the staged input, the newest features and the sums start. The sums are no longer than the features."""
        newest = 2 * LINE + round_up(4 * self.depth, LINE)
        return LINE, newest, newest + round_up(4 * self.filters, STREAMS * isa.vector_size)

    def emit(self, k: Function, isa: Isa) -> None:
        x, y, state, scratch, packed, time, bias, parameters = (k.pointer() for _ in range(8))
        staged, newest, sums = (scratch + at for at in self.scratch(isa))
        with k.loop(k.integer()) as row:
            self._features(isa, x + row * (self.depth * self.source.size), staged, packed, parameters, newest)
            with k.loop(self.units) as unit:
                total = Var(k.constant(self.wide, 0, isa.lanes))
                with k.loop(self.rank) as offset:
                    index, size = unit * self.rank + offset, self.memory * self.state.size
                    history = state + (row * self.filters + index) * size
                    self._advance(isa, history, time + index * size, (newest + index * 4).load(self.wide), total)
                (sums + unit * 4).store(total.value.reduce(operator.add) + (bias + unit * 4).load(self.wide))
            for start, count in vectors(k, self.units, isa.lanes):
                result = self._finish(isa, parameters, (sums + start * 4).load(self.wide, isa.lanes))
                (y + (row * self.units + start) * self.target.size).store(result, count)

    def _features(self, isa: Isa, x: Ptr, staged: Ptr, packed: Ptr, parameters: Ptr, newest: Ptr) -> None:
        product = self.product(isa)
        if self.hybrid:
            quantize_row(isa, x, self.source, staged, self.depth, self.asymmetric)
        else:
            transfer(isa, x, self.source, staged, product.dot.inputs, self.depth)
        with x.k.loop(ceil_div(self.filters, product.count * isa.lanes)) as block:
            for at, sums in enumerate(product.sums(x.k, packed, block, staged)):
                features = sums if self.source.floating else scaled(isa, sums, parameters).clamp(-32768, 32767)
                (newest + (block * product.count + at) * isa.vector_size).store(features)

    def _advance(self, isa: Isa, history: Ptr, weights: Ptr, newest: Vec, total: Var) -> None:
        """Move one filter's features on by one, and add their products with its time weights to the total."""
        k, size, lanes = history.k, self.state.size, isa.lanes
        last = (self.memory - 1) % lanes + 1  # the features of the last vector, of which the newest is the last

        def take(start: int | Vec, features: Vec, count: int | None) -> None:
            (history + start * size).store(features, count)
            total.value += features.to(self.wide) * (weights + start * size).load(self.state, lanes, count).to(
                self.wide
            )

        with k.loop(self.memory - last, step=lanes) as start:
            take(start, (history + size + start * size).load(self.state, lanes), None)
        older = (history + (self.memory - last) * size).load(self.state, lanes, last)
        picks = [*range(1, last), lanes, *range(last, lanes)]
        take(self.memory - last, older.shuffle(picks, newest.to(self.state).splat(lanes)), last)

    def _finish(self, isa: Isa, parameters: Ptr, sums: Vec) -> Vec:
        if self.source.floating:
            return isa.convert(activate(sums, self.activation), self.target)
        return restore(
            (scaled(isa, sums, parameters + 8) + (parameters + 16).load(i32)).clamp(-128, 127).to(i8), self.target
        )


class SvdfStep(NodeStep):
    def __init__(self, node: Node[ops.Svdf], context: Context) -> None:
        super().__init__(node)
        op, isa, x, features, time = node.op, context.isa, node.input(0), node.input(1), node.input(2)
        (self.rows, units), floating = node.output.shape, x.dtype == FLOAT32
        types = context.stored(x), context.stored(node.output)
        hybrid, options = op.hybrid(node), (op.asymmetric_quantize_inputs, op.fused_activation_function)
        self._kernel = kernel = Svdf(x.shape[1], units, op.rank, time.shape[1], *types, hybrid, *options)
        _, newest, sums = kernel.scratch(isa)
        self.scratch = (Tensor("vectors", UINT8, (2 * sums - newest,)),)
        self.outputs = node.output, node.input(4)

        product, bias = kernel.product(isa), node.optional(3)
        weights, offsets, scale = matrix(features, None, 0 if floating else zero_point(x, isa.byte))
        parameters = [0] if floating else [*np.ravel(op.multipliers(node)), node.output.quant.zero_point]
        arrays = (
            product.pack(_dealt(weights, product), _dealt(offsets, product), [scale] * product.count),
            real_weights(time, time.value).astype(kernel.state.dtype),
            bias.value if bias else np.zeros(units, kernel.wide.dtype),
            np.array(parameters, np.int32),
        )
        self._constants = [constant(array) for array in arrays]
        self.weight_size = sum(array.nbytes for array in arrays)
        self.macs = self.rows * (features.size + time.size)
        self.cycles = self.macs / isa.lanes + 10 * self.rows * kernel.filters
        self.label = f"svdf x{isa.lanes}"

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        starts = self.starts((self.node.input(), *self.outputs), rows, at)
        yield Call(self._kernel, (*starts, at(self.scratch[0]), *self._constants, len(rows)))


def _dealt(rows: np.ndarray, product: Gemv) -> list[np.ndarray]:
    """An array's rows, padded with zeros and dealt to the product's matrices a vector at a time."""
    padding = [(0, -len(rows) % (product.count * product.lanes))] + [(0, 0)] * (rows.ndim - 1)
    blocks = np.pad(rows, padding).reshape(-1, product.count, product.lanes, *rows.shape[1:])
    return [blocks[:, at].reshape(-1, *rows.shape[1:]) for at in range(product.count)]


def _refusal(node: Node[ops.Svdf]) -> str | None:
    if node.op.fused_activation_function == ops.Activation.SIGN_BIT:
        return "SIGN_BIT has no kernel"
    return refusal([tensor for tensor in node.inputs[1:4] if tensor], [node.input(1)])


@lowers(ops.Svdf, refusal=_refusal)
def _lower(nodes: Sequence[Node], context: Context) -> list[Step]:
    return [SvdfStep(nodes[0], context)]
