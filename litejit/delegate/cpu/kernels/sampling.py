"""The random operators that have a seed. Each lane runs the generator on a block of its own."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Function, Ptr, Type, Var, Vec, concat, f32, f64, i32, i64, maximum, u32, u64
from litejit.codegen.isa import Isa
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.loops import vectors
from litejit.delegate.cpu.kernels.rules import lowers
from litejit.delegate.cpu.kernels.searching import count_reached
from litejit.delegate.cpu.steps import Kernel, OneCall, Step, constant
from litejit.delegate.formulas import maths
from litejit.graph import Node, Tensor
from litejit.graph.frozen import frozen
from litejit.graph.sizes import ceil_div, round_up
from litejit.ops.dtypes import FLOAT64, INTEGERS, UINT32
from litejit.ops.random_bits import PHILOX_KEY_STEP, PHILOX_MULTIPLIERS, PHILOX_ROUNDS, threefry_words
from litejit.ops.sampling import BLOCK, LEAST_UNIFORM, Sampling
from litejit.ops.stablehlo.random import Algorithm, RngBitGenerator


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


def _blocks(key: Ptr, first: Vec, stream: Ptr, lanes: int) -> list[Vec]:
    """Philox's four words for consecutive counters, whose upper half is `stream`."""
    numbers = (first.k.vector(i64, range(lanes)) + first).to(u64)
    return _philox([*_halves(numbers), *_halves(stream.load(u64).splat(lanes))], _halves(key.load(u64)))


def _in_order(words: Sequence[Vec]) -> Vec:
    """The words of one lane, then those of the next."""
    width, lanes = len(words), len(words[0])
    return concat(words).shuffle(at % width * lanes + at // width for at in range(width * lanes))


def _box_muller(first: Vec, second: Vec) -> list[Vec]:
    radius = (maths.log(maximum(first, LEAST_UNIFORM)) * -2).apply("sqrt")
    return [maths.sine(second * math.tau, phase) * radius for phase in (0, 0.25)]


@frozen
class Draw(Kernel):
    normal: bool

    def emit(self, k: Function, isa: Isa) -> None:
        counter, seeds, target, size, blocks = k.pointer(), k.pointer(), k.pointer(), k.integer(), k.integer()
        used, lanes = counter.load(i64), isa.lanes
        for start, count in vectors(k, size, BLOCK * lanes):
            words = _blocks(seeds, used + (k.index(start) >> 2), seeds + 8, lanes)
            values = [(word & 2**23 - 1).to(i32).to(f32) * 2**-23 for word in words]
            if self.normal:
                values = _box_muller(*values[:2]) + _box_muller(*values[2:])
            (target + 4 * start).store(_in_order(values), count)
        counter.store(used + blocks)


def _refusal(node: Node[Sampling]) -> str | None:
    return None if node.op.seeded and node.op.counter(node) else "it draws a new seed for each call"


@lowers(ops.RandomUniform, ops.RandomStandardNormal, refusal=_refusal)
def _lower(nodes: Sequence[Node[ops.RandomUniform]], context: Context) -> list[Step]:
    (node,) = nodes
    kernel, counter, y = Draw(isinstance(node.op, ops.RandomStandardNormal)), node.input(1), node.output
    arguments = counter, constant(node.op.seeds), y, y.size, node.op.blocks(node)
    return [OneCall(node, "random", kernel, arguments, 4 * y.size)]


@frozen
class DrawClasses(Kernel):
    """For each row: the running sums of the classes' weights, and then a bisection of those for each draw."""

    index: Type

    def emit(self, k: Function, isa: Isa) -> None:
        counter, seeds, logits, target, words, totals = (k.pointer() for _ in range(6))
        rows, classes, draws, blocks, lanes = k.integer(), k.integer(), k.integer(), k.integer(), isa.lanes
        used = counter.load(i64)
        with k.loop(2 * rows * draws, step=BLOCK * lanes) as start:
            (words + 4 * start).store(_in_order(_blocks(seeds, used + (start >> 2), seeds + 8, lanes)))
        counter.store(used + blocks)
        with k.loop(rows) as row:
            total = self._accumulate(logits + row * classes * 4, totals, classes, lanes)
            with k.loop((row + 1) * draws, row * draws) as draw:
                high, low = ((words + 8 * draw + offset).load(u32).to(i64) for offset in (0, 4))
                share = ((high & 2**20 - 1) << 32 | low).to(f64) * 2.0**-52
                chosen = count_reached(totals, f64, classes, share * total)
                (target + draw * self.index.size).store(chosen.to(self.index))

    @staticmethod
    def _accumulate(logits: Ptr, totals: Ptr, classes: Vec, lanes: int) -> Vec:
        k = classes.k

        def finite(start: int | Vec, count: int | Vec | None) -> Vec:
            x = (logits + 4 * start).load(f32, lanes, count)
            x = x if count is None else (k.vector(i32, range(lanes)) < k.index(count).to(i32)).select(x, math.nan)
            return (abs(x) < math.inf).select(x, -math.inf)

        tops, total = Var(k.constant(f32, float(np.finfo(np.float32).min), lanes)), Var(k.constant(f64, 0))
        for start, count in vectors(k, classes, lanes):
            tops.value = maximum(tops.value, finite(start, count))
        top = tops.value.reduce(maximum).to(f64)
        for start, count in vectors(k, classes, lanes):
            (totals + 8 * start).store(maths.double_exp_negative(finite(start, count).to(f64) - top))
        with k.loop(classes) as at:
            total.value += (totals + 8 * at).load(f64)
            (totals + 8 * at).store(total.value)
        return total.value


@lowers(ops.Multinomial, refusal=_refusal)
def _lower_classes(nodes: Sequence[Node[ops.Multinomial]], context: Context) -> list[Step]:
    (node,) = nodes
    x, counter, y, lanes = node.input(0), node.input(2), node.output, context.isa.lanes
    (rows, classes), words = x.shape, Tensor("words", UINT32, (round_up(2 * y.size, BLOCK * lanes),))
    scratch = words, Tensor("totals", FLOAT64, (round_up(classes, lanes),))
    arguments = counter, constant(node.op.seeds), x, y, *scratch, rows, classes, y.shape[1], node.op.blocks(node)
    kernel = DrawClasses(context.stored(y))
    return [OneCall(node, "random classes", kernel, arguments, 6 * x.size + 60 * y.size, scratch)]


@frozen
class DrawBits(Kernel):
    """The state is a key, a counter, and for Philox perhaps the counter's upper half."""

    by_threefry: bool
    state: int  # its length

    def emit(self, k: Function, isa: Isa) -> None:
        state, following, target, size, blocks = k.pointer(), k.pointer(), k.pointer(), k.integer(), k.integer()
        used, lanes, width = (state + 8).load(i64), isa.lanes, 2 if self.by_threefry else BLOCK
        for start, count in vectors(k, size, width * lanes):
            first = used + k.index(start) // width
            if self.by_threefry:
                numbers = _halves((k.vector(i64, range(lanes)) + first).to(u64))
                words = threefry_words(*numbers, *_halves(state.load(u64)))
            else:
                words = _blocks(state, first, state + 8 * (2 % self.state), lanes)
            (target + 4 * start).store(_in_order(words), count)
        for at in range(self.state):
            (following + 8 * at).store(used + blocks if at == 1 else (state + 8 * at).load(i64))


@lowers(RngBitGenerator, dtypes=INTEGERS)
def _lower_bits(nodes: Sequence[Node[RngBitGenerator]], context: Context) -> list[Step]:
    (node,) = nodes
    kernel, size = DrawBits(node.op.algorithm == Algorithm.THREEFRY, node.input().size), node.outputs[1].nbytes // 4
    blocks = ceil_div(size, 2 if kernel.by_threefry else BLOCK)
    return [OneCall(node, "random bits", kernel, (node.input(), *node.outputs, size, blocks), 4 * size)]
