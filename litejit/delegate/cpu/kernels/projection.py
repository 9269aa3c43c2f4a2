"""LSH_PROJECTION: each lane hashes a feature with a seed of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Function, Ptr, Var, Vec, f32, f64, i32, i64, u32, u64
from litejit.codegen.isa import Isa
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.movement.copy import UNITS, Change, Run
from litejit.delegate.cpu.kernels.rules import lowers
from litejit.delegate.cpu.steps import Kernel, OneCall, Step, constant
from litejit.delegate.formulas.storage import shift
from litejit.graph import Node, Tensor, is_8_bit
from litejit.graph.frozen import frozen
from litejit.graph.sizes import round_up
from litejit.ops.dtypes import FIXED_SIZE, FLOAT64, UINT8
from litejit.ops.fingerprint import BLOCK, State, fingerprint

_SEED = 4  # bytes, which come before the feature's in what is hashed


@frozen
class Project(Kernel):
    size: int  # of a feature, in bytes
    lanes: int
    run: Run
    change: Change
    weighted: bool

    def emit(self, k: Function, isa: Isa) -> None:
        seeds, features, weights, target, key, scores = (k.pointer() for _ in range(6))
        count, numbers, bits, step, lanes = k.integer(), k.integer(), k.integer(), k.integer(), self.lanes
        copy = self.run.prepare(k, lambda value: self.change.apply(isa, value))
        key.store(k.constant(u32, 0))
        with k.loop(numbers * bits, step=lanes) as first:
            (scores + 8 * first).store(k.constant(f64, 0, lanes))
        with k.loop(count) as feature:
            copy(features + feature * self.size, key + _SEED)
            with k.loop(numbers * bits, step=lanes) as first:
                term = self._hash(key, (seeds + 4 * first).load(u32, lanes).to(u64)).view(i64).to(f64)
                term = term * (weights + 4 * feature).load(f32).to(f64) if self.weighted else term
                (scores + 8 * first).store((scores + 8 * first).load(f64, lanes) + term)
        with k.loop(numbers) as row:
            number = Var(row * step)
            with k.loop(bits) as bit:
                number.value = number.value * 2 + ((scores + 8 * (row * bits + bit)).load(f64) > 0).to(i64)
            (target + 4 * row).store(number.value.to(i32))

    def _hash(self, key: Ptr, seeds: Vec) -> Vec:
        """`key` has zeros in the place of the seed."""

        def read(start: int | Vec, offset: int, size: int) -> Vec:
            word = (key + start + offset).load(UNITS[size]).to(u64).splat(self.lanes)
            if isinstance(start, Vec):
                return word if offset else word | start.equals(0).select(seeds, 0)
            return word | seeds >> 8 * (start + offset) if start + offset < _SEED else word

        def repeat(take: Callable[[State, Vec], State], stop: int, first: State) -> State:
            state = list(map(Var, first))
            with key.k.loop(stop, step=BLOCK) as start:
                for word, value in zip(state, take(tuple(word.value for word in state), start), strict=True):
                    word.value = value
            return tuple(word.value for word in state)

        return fingerprint(read, _SEED + self.size, repeat)


@lowers(
    ops.LshProjection,
    refusal=lambda node: None if node.input().constant else "its seeds are known only at run time",
    dtypes=FIXED_SIZE,
)
def _lower(nodes: Sequence[Node[ops.LshProjection]], context: Context) -> list[Step]:
    (node,) = nodes
    seeds, features, weights, y = node.input(0), node.input(1), node.optional(2), node.output
    count, lanes = features.shape[0], context.isa.vector_size // 8
    size, padded = features.nbytes // count, round_up(seeds.size, lanes)
    change = Change.FLIP if is_8_bit(features) and shift(features, context.stored(features)) else Change.NONE
    kernel = Project(size, lanes, Run.of(size, context.isa), change, weights is not None)
    scratch = Tensor("key", UINT8, (_SEED + size,)), Tensor("scores", FLOAT64, (padded,))
    places = constant(np.resize(seeds.value, padded)), features, weights or features, y, *scratch
    sizes = count, y.size, seeds.size // y.size, int(node.op.type == ops.ProjectionType.SPARSE), size
    return [OneCall(node, "projection", kernel, (*places, *sizes), padded / lanes * count * (40 + size), scratch)]
