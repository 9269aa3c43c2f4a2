"""RANDOM_UNIFORM and RANDOM_STANDARD_NORMAL with a seed: each lane runs Philox on a block of its own."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from litejit import ops
from litejit.codegen.dsl import Function, Var, Vec, concat, f32, i32, i64, maximum, u32, u64
from litejit.codegen.isa import Isa
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.loops import vectors
from litejit.delegate.cpu.kernels.rules import lowers
from litejit.delegate.cpu.steps import Call, Kernel, Locator, NodeStep, Step, constant
from litejit.delegate.formulas import maths
from litejit.graph import Node
from litejit.graph.frozen import frozen
from litejit.ops.random_bits import PHILOX_KEY_STEP, PHILOX_MULTIPLIERS, PHILOX_ROUNDS
from litejit.ops.sampling import BLOCK, LEAST_UNIFORM


def _halves(wide: Vec) -> list[Vec]:
    return [wide.to(u32), (wide >> 32).to(u32)]


def _philox(counter: Sequence[Vec], key: Sequence[Vec]) -> list[Vec]:
    words, k = list(map(Var, counter)), key[0].k
    with k.loop(PHILOX_ROUNDS) as turn:
        old, keys = [word.value for word in words], zip(key, PHILOX_KEY_STEP.tolist(), strict=True)
        for side, (first, step) in enumerate(keys):
            low, high = _halves(old[2 - 2 * side].to(u64) * int(PHILOX_MULTIPLIERS[1 - side]))
            words[2 * side].value = high ^ old[2 * side + 1] ^ (first + turn.to(u32) * step)
            words[2 * side + 1].value = low
    return [word.value for word in words]


def _box_muller(first: Vec, second: Vec) -> list[Vec]:
    radius = (maths.log(maximum(first, LEAST_UNIFORM)) * -2).apply("sqrt")
    return [maths.sine(second * math.tau, phase) * radius for phase in (0, 0.25)]


@frozen
class Draw(Kernel):
    normal: bool

    def emit(self, k: Function, isa: Isa) -> None:
        counter, seeds, target, size, blocks = k.pointer(), k.pointer(), k.pointer(), k.integer(), k.integer()
        used, lanes = counter.load(i64), isa.lanes
        key, stream = _halves(seeds.load(u64)), _halves((seeds + 8).load(u64).splat(lanes))
        for start, count in vectors(k, size, BLOCK * lanes):
            numbers = k.vector(i64, range(lanes)) + (used + (k.index(start) >> 2))
            words = _philox([*_halves(numbers.to(u64)), *stream], key)
            values = [(word & 2**23 - 1).to(i32).to(f32) * 2**-23 for word in words]
            if self.normal:
                values = _box_muller(*values[:2]) + _box_muller(*values[2:])
            in_order = concat(values).shuffle(at % BLOCK * lanes + at // BLOCK for at in range(BLOCK * lanes))
            (target + 4 * start).store(in_order, count)
        counter.store(used + blocks)


class DrawStep(NodeStep):
    label = "random"

    def __init__(self, node: Node[ops.RandomUniform]) -> None:
        super().__init__(node)
        self.outputs = node.output, node.input(1)
        self._kernel, self._seeds = Draw(isinstance(node.op, ops.RandomStandardNormal)), constant(node.op.seeds)
        self._sizes, self.cycles = (node.output.size, node.op.blocks(node)), 4 * node.output.size

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        yield Call(self._kernel, (at(self.node.input(1)), self._seeds, at(self.node.output), *self._sizes))


def _refusal(node: Node[ops.RandomUniform]) -> str | None:
    return None if node.op.seeded and node.op.counter(node) else "it draws a new seed for each call"


@lowers(ops.RandomUniform, ops.RandomStandardNormal, refusal=_refusal)
def _lower(nodes: Sequence[Node], context: Context) -> list[Step]:
    return [DrawStep(nodes[0])]
