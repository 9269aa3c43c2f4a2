"""SOFTMAX on floats and on bytes. A team passes over a row three times, of which the last two find it in the cache."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Type, Var, Vec, f32, i32, i64, maximum, minimum, type_of, u32
from litejit.codegen.dsl.gpu import Thread
from litejit.codegen.isa.ptx import PTX
from litejit.delegate.common.buffers import constant
from litejit.delegate.cuda.kernels.epilogue import Epilogue, Sink, absorbs
from litejit.delegate.cuda.kernels.indexing import vector_lanes
from litejit.delegate.cuda.kernels.teams import Teams
from litejit.delegate.cuda.program import Grid
from litejit.delegate.cuda.steps import Call, Context, Kernel, Step, lowers
from litejit.delegate.formulas import maths
from litejit.delegate.formulas.rescale import ON_I64, rounding_shift
from litejit.graph import Node
from litejit.ops.dtypes import BYTES, FLOAT32
from litejit.ops.transcendental import reciprocal


@dataclass(frozen=True)
class Softmax(Kernel):
    """Its constants are beta, or for bytes the power at each distance below the maximum."""

    type: Type
    result: Type
    count: int  # of distributions in a row
    length: int
    epilogue: Epilogue

    @property
    def _lanes(self) -> int:
        return vector_lanes(self.type, self.length, most=4)

    @property
    def _teams(self) -> Teams:
        return Teams.of(self.count, self.length // self._lanes, adjacent=True)

    @property
    def threads(self) -> int:
        return self._teams.threads

    @property
    def grid(self) -> Grid:
        return Grid(self.count, self._teams.per_block)

    def emit(self, k: Thread) -> None:
        source, constants, sink, target = k.pointer(), k.pointer(), Sink(k, self.epilogue), k.pointer(written=True)
        teams, lanes, floats = self._teams, self._lanes, self.type is f32
        team, member = teams.position(k)
        start = minimum(team, k.rows * self.count - 1) * self.length
        span = self.length, member * lanes, teams.size * lanes

        def load(at: Vec) -> Vec:
            return (source + (start + at) * self.type.size).load(self.type, lanes).to(f32 if floats else i32)

        def over_row(term: Callable[[Vec], Vec], first: Vec, combine: Callable[[Vec, Vec], Vec]) -> Vec:
            total = Var(first)
            with k.loop(*span) as at:
                total.value = combine(total.value, term(at).reduce(combine).to(first.type))
            return teams.combine(k, total.value, combine)

        largest = over_row(load, k.constant(f32 if floats else i32, self.type.limits[0]), maximum).splat(lanes)

        def powers(at: Vec) -> Vec:
            if floats:
                return maths.exp((load(at) - largest) * constants.load(f32))
            return constants.gather(i32, (largest - load(at)).to(u32))

        if floats:
            total = over_row(powers, k.constant(f32, 0), operator.add)
            finish = self._share_of_floats(total)
        else:
            total = over_row(lambda at: rounding_shift(powers(at), 12), k.constant(i64, 0), operator.add)
            finish = self._share_of_bytes(total)
        with k.when(team < k.rows * self.count), k.loop(*span) as at:
            sink.store(target, start + at, finish(powers(at)))

    def _share_of_floats(self, total: Vec) -> Callable[[Vec], Vec]:
        inverse = 1 / total
        return lambda powers: powers * inverse

    def _share_of_bytes(self, total: Vec) -> Callable[[Vec], Vec]:
        inverse, length = reciprocal(total, ON_I64)
        shift, (low, high) = (length + (11 - self.result.bits)).to(u32), self.result.limits

        def share(powers: Vec) -> Vec:
            # Nothing is negative, so to round is to halve what one bit less of a shift leaves, upwards.
            product = PTX.high_multiply(powers, inverse.to(i32).splat(len(powers))).to(u32)
            return minimum((((product >> minimum(shift - 1, 31)) + 1) >> 1).to(i32) + low, high).to(self.result)

        return share


def _refusal(node: Node) -> str | None:
    return None if node.input().dtype in (FLOAT32, *BYTES) else f"it works on {node.input().type_name}"


@lowers(ops.Softmax, refusal=_refusal, absorbs=absorbs)
def _lower(nodes: Sequence[Node], context: Context) -> Step:
    node, x = nodes[0], nodes[0].input()
    result = f32 if x.dtype == FLOAT32 else type_of(node.output.dtype)
    words = np.array([node.op.beta], np.float32) if result is f32 else node.op.exponentials(node).astype(np.int32)
    epilogue, arguments = Epilogue.after(nodes, context, result)
    kernel = Softmax(type_of(x.dtype), result, x.size // x.shape[-1], x.shape[-1], epilogue)
    return Step.of(nodes, "softmax", Call(kernel, [x, constant(words), *arguments, nodes[-1].output]))
