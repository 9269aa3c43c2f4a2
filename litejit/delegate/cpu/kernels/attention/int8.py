"""Attention on int8, with every rounding of the nodes that it stands for.

The dots multiply stored values. With z_x and z_w for the zero points of their inputs x and their weights w,

    sum of (x - z_x) * (w - z_w)  =  sum of x * w  -  z_x * (sum of w)  -  z_w * (sum of (x - z_x)),

in which the second term belongs to a key or a channel and the third to a row. Inputs are padded with z_x.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Ptr, Type, Var, Vec, f32, i8, i32, u8
from litejit.codegen.isa import Dot, Isa, Sums
from litejit.delegate.cpu.kernels.attention.kernel import KEYS, QUERIES, VALUES, Frame, Sizes
from litejit.delegate.cpu.kernels.attention.packed import KEY_VECTORS, PackedAttend
from litejit.delegate.cpu.kernels.loops import vectors
from litejit.delegate.cpu.kernels.reduction.byte_softmax import RowSoftmax
from litejit.delegate.formulas import requantize_fma
from litejit.delegate.formulas.requantize_fma import MOST_FMAS, RESULT_BITS
from litejit.delegate.formulas.rescale import rescale
from litejit.delegate.formulas.storage import restore, zero_point
from litejit.graph import Node
from litejit.graph.frozen import frozen
from litejit.graph.memo import remember
from litejit.ops.fixed_point import Multiplier

# The words of each product's parameters. The slopes and addends of its FMAs come last, the last FMA first.
Word = IntEnum("Word", "INPUT_ZERO WEIGHT_ZERO OUTPUT_ZERO MANTISSA EXPONENT START COUNT FMAS", start=0)
_PRODUCT = 64  # bytes of them; those of the scores and of the results come first, and then the softmax's
MOST_MASS = 520  # of a row of probabilities, in steps: they add up to 256, and rounding at most doubles each


def byte_for(dot: Dot) -> Type:
    """The type in which its inputs are held, before any widening."""
    return u8 if dot.inputs is u8 else i8


def weighing_dot(softmax: Node[ops.Softmax], isa: Isa) -> Dot:
    """The dot that saturates on unsigned pairs is exact if no two probabilities add up to more than 256 steps.

    Before rounding they pass 256 by under 2^-10, so only two that are both that near to a tie can.
    """
    if isa.quick_dot is None or isa.quick_dot.inputs is not u8:
        return isa.dot
    powers = softmax.op.exponentials(softmax)
    shares = 256 * powers / (powers + powers[0])
    return isa.quick_dot if (np.abs(shares % 1 - 0.5) > 2**-10).all() else isa.dot


def product_parameters(node: Node[ops.BatchMatmul], weights: int, dot: Dot, isa: Isa, mass: int) -> np.ndarray:
    """`weights` says which input that is, and `mass` bounds a row's sum of |x - z_x|."""
    x, w, y = node.input(1 - weights), node.input(weights), node.output
    zeros = zero_point(x, byte_for(dot)), zero_point(w, i8), zero_point(y, u8)
    multiplier = Multiplier(*(int(np.ravel(part)[0]) for part in node.op.multipliers(node)))

    def make() -> np.ndarray:
        words, most = np.zeros(_PRODUCT // 4, np.int32), np.array([mass * (128 + abs(zeros[1]))])
        words[: Word.START] = *zeros, *multiplier
        if isa.fma and (chain := requantize_fma.prove(multiplier, -most, most, zeros[2], 0, 255)).count[0]:
            proof = [chain.start[0], chain.count[0], *chain.fmas.view(np.int32).ravel()]
            words[Word.START : Word.START + len(proof)] = proof
        return words.view(np.uint8)

    return remember(y.quant, (zeros, multiplier, mass, isa.fma), make)


def _word(product: Ptr, word: int, type: Type = i32) -> Vec:
    return (product + 4 * word).load(type)


def _row_terms(f: Frame, dot: Dot, product: Ptr, rows: Ptr, stride: int | Vec, count: int | Vec) -> None:
    lanes = f.isa.lanes * dot.depth
    padded = (count + lanes - 1) & -lanes

    def partial(row: Vec) -> Vec:
        total = Var(f.k.constant(i32, 0, f.isa.lanes))
        with f.k.loop(padded, step=lanes) as start:
            inputs = (rows + row * stride + start * dot.inputs.size).load(dot.inputs, lanes)
            total.value = dot.accumulate(total.value, inputs, f.k.constant(dot.weights, 1, lanes))
        return total.value

    for first, totals in f.reduce(f.count, partial, Vec.__add__):
        centred = totals - _word(product, Word.INPUT_ZERO) * f.k.index(padded).to(i32)
        (f.row_terms + first * 4).store(-centred * _word(product, Word.WEIGHT_ZERO))


def _column_terms(f: Frame, dot: Dot, product: Ptr, weights: Ptr, steps: int | Vec, across: int, terms: Ptr) -> None:
    """For one block of weights. They include the start of the FMAs."""
    lanes = f.isa.lanes
    totals = [Var(f.k.constant(i32, 0, lanes)) for _ in range(across)]
    with f.k.loop(steps) as step:
        for vector, total in enumerate(totals):
            loaded = dot.load_weights(weights + step * (across * f.isa.vector_size), vector, lanes)
            total.value = dot.accumulate(total.value, f.k.constant(dot.inputs, 1, len(loaded)), loaded)
    for vector, total in enumerate(totals):
        term = total.value * -_word(product, Word.INPUT_ZERO) + _word(product, Word.START)
        (terms + vector * f.isa.vector_size).store(term)


def _requantize(f: Frame, product: Ptr, sums: Sequence[Var]) -> list[Vec]:
    """Unsigned bytes, in order, with a vector for each four of the sums."""
    k, isa, count = f.k, f.isa, _word(product, Word.COUNT)
    with k.when(count.equals(0)):
        spare, zero = k.stack(len(sums) * isa.vector_size), _word(product, Word.OUTPUT_ZERO)
        for number, sum_ in enumerate(sums):
            (spare + number * isa.vector_size).store(sum_.value)
        with k.loop(len(sums) * isa.vector_size, step=isa.vector_size) as offset:
            multiplier = _word(product, Word.MANTISSA), _word(product, Word.EXPONENT)
            scaled = rescale(isa, (spare + offset).load(i32, isa.lanes), *multiplier)
            (spare + offset).store(scaled.clamp(-zero, 255 - zero) + (zero + RESULT_BITS))
        for number, sum_ in enumerate(sums):
            sum_.value = (spare + number * isa.vector_size).load(i32, isa.lanes)
    for number in range(MOST_FMAS if isa.fma else 0, 0, -1):
        with k.when(count >= number):
            slope, addend = (_word(product, Word.FMAS + 2 * number - part, f32) for part in (2, 1))
            for sum_ in sums:
                sum_.value = isa.whole_fma(sum_.value.view(f32), slope, addend).view(i32)
    values = [sum_.value for sum_ in sums] + [sums[-1].value] * (-len(sums) % 4)
    narrowed = (isa.narrow(values[start : start + 4]) for start in range(0, len(values), 4))
    return [result.shuffle(np.argsort(order).tolist()) for result, order in narrowed]


@frozen
class Int8Attend(PackedAttend):
    method: RowSoftmax
    chunk = 512

    def score_type(self) -> Type:
        return u8

    def probabilities(self, f: Frame) -> Ptr:
        return f.probabilities

    def sizes(self, isa: Isa, keys: int) -> Sizes:
        sizes = super().sizes(isa, keys)
        return sizes._replace(probabilities=sizes.scores)

    def stage(self, f: Frame, operand: int, index: Vec, target: Ptr) -> None:
        if operand != QUERIES:
            f.copy(operand, index, target, (self.scoring if operand == KEYS else self.weighing).weights)
            return
        dot = self.scoring
        f.copy(operand, index, target, dot.inputs, _word(f.parameters, Word.INPUT_ZERO).to(byte_for(dot)))

    def stage_queries(self, f: Frame) -> None:
        super().stage_queries(f)
        _row_terms(f, self.scoring, f.parameters, f.queries, self.row_size(f.isa), self.operands[QUERIES].depth)

    def pack(self, f: Frame) -> None:
        super().pack(f)
        with f.k.loop(f.live, step=KEY_VECTORS * f.isa.lanes) as key:
            keys = f.keys + key * self.key_size(f.isa)
            _column_terms(f, self.scoring, f.parameters, keys, self.key_steps, KEY_VECTORS, f.key_terms + key * 4)
        across = self.result_tile(f.isa)[1]
        with f.k.loop(self.value_blocks(f.isa)) as block:
            values, terms = f.values + block * f.value_stride, f.value_terms + block * (across * f.isa.vector_size)
            _column_terms(f, self.weighing, f.parameters + _PRODUCT, values, self.value_steps(f), across, terms)

    def first_scores(self, f: Frame, row: Vec, key: Vec) -> Vec:
        return (f.key_terms + key * 4).load(i32, f.isa.lanes) + (f.row_terms + row * 4).load(i32)

    def store_scores(self, f: Frame, sums: Sums, row: Vec, key: Vec) -> None:
        width, rows_in_vector = KEY_VECTORS * f.isa.lanes, 4 // KEY_VECTORS
        scores = _requantize(f, f.parameters, [sum_ for tile_row in sums for sum_ in tile_row])
        for i in range(len(sums)):
            vector, part = divmod(i, rows_in_vector)
            (f.scores + (row + i) * f.score_stride + key).store(scores[vector].part(part * width, width))

    def softmax(self, f: Frame) -> None:
        dot, product = self.weighing, f.parameters + _PRODUCT
        ends = (f.scores, f.score_stride, u8), (f.probabilities, f.score_stride, dot.inputs)
        self.method.emit(f.isa, product + _PRODUCT, *ends, f.count, f.live)
        zeros = _word(product, Word.INPUT_ZERO).to(dot.inputs).splat(f.isa.lanes * dot.depth)
        with f.k.loop(f.count) as row:
            (f.probabilities + row * f.score_stride + f.live * dot.inputs.size).store(zeros)
        _row_terms(f, dot, product, f.probabilities, f.score_stride, f.live)

    def finish(self, f: Frame, row: Vec, target: Ptr) -> None:
        size, lanes, term = f.isa.vector_size, f.isa.lanes, (f.row_terms + row * 4).load(i32)
        for start, count in vectors(f.k, self.operands[VALUES].depth, size):
            places = f.results + row * self.row_size(f.isa) + start * 4, f.value_terms + start * 4
            sums = [
                Var(sum(((at + part * size).load(i32, lanes) for at in places), term.splat(lanes))) for part in range(4)
            ]
            (target + start).store(restore(_requantize(f, f.parameters + _PRODUCT, sums)[0], self.target), count)
