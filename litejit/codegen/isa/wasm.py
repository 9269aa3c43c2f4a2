"""WebAssembly with SIMD.

Relaxed SIMD leaves it to the engine what its dot product does with a byte outside 7 bits, and whether its multiply-add
rounds once. An engine keeps to one behaviour, which is that of its CPU's instruction. So each behaviour is an ISA, and
`probe` tells whether an engine has it. All the dots take the same bytes in the same order, so that they share weights.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from operator import or_

import numpy as np

from litejit.codegen.dsl import (
    Function,
    Ptr,
    Type,
    Var,
    Vec,
    boolean,
    concat,
    f32,
    f64,
    i8,
    i16,
    i32,
    i64,
    type_of,
    u8,
    u16,
)
from litejit.codegen.dsl.values import select_extreme
from litejit.codegen.isa import portable, x86_dots
from litejit.codegen.isa.base import Isa
from litejit.codegen.isa.dot import Dot

_KEPT = 1  # of x86-64's 16 registers, by the engine for itself
_WHOLE = 1.5 * 2**52  # adding this to a float64 rounds it to a whole number


def _wasm(name: str, type: Type, *operands: Vec) -> Vec:
    return operands[0].k.intrinsic(f"llvm.wasm.{name}", type, 16 // type.size, *operands)


def _pair_dot(accumulator: Vec, x: Vec, w: Vec) -> Vec:
    return accumulator + _wasm("dot", i32, x, w)


def _split_dot(accumulator: Vec, x: Vec, w: Vec) -> Vec:
    """The even bytes and then the odd ones, each widened where it lies."""
    x, w = x.view(u16), w.view(i16)
    return _pair_dot(_pair_dot(accumulator, x & 0xFF, w << 8 >> 8), x >> 8, w >> 8)


class _SplitDot(Dot):
    """The sums of a tile share the halves of each operand."""

    def registers(self, pixels: int, vectors: int, steps: int) -> int:
        return pixels * vectors + 2 * vectors + 2 + self.temporaries

    def step_cycles(self, pixels: int, vectors: int) -> float:
        return (4 * pixels * vectors + 2 * pixels + 3 * vectors) / 4 * self.cycles


def _relaxed_dot(accumulator: Vec, x: Vec, w: Vec) -> Vec:
    return _wasm("relaxed.dot.i8x16.i7x16.add.signed", i32, w, x, accumulator)


def _relaxed_pairs(accumulator: Vec, x: Vec, w: Vec) -> Vec:
    """What `_relaxed_dot` becomes without VNNI, but with the ones kept in a register."""
    pairs = _wasm("relaxed.dot.i8x16.i7x16.signed", i16, w, x)
    return _pair_dot(accumulator, pairs, pairs.like(1))


def _relaxed_madd(x: Vec, slope: Vec | float, addend: Vec | float) -> Vec:
    return _wasm("relaxed.madd.v4f32", f32, x, x.like(slope), x.like(addend))


def _fma_in_doubles(x: Vec, slope: Vec | float, addend: Vec | float) -> Vec:
    """The product is exact, and so is the addend plus `_WHOLE`, which leaves one rounding."""
    a, b, c = (x.like(value).to(f64) for value in (x, slope, addend))
    whole = a * b + (c + _WHOLE) - _WHOLE
    # LLVM narrows float64 as a vector only to two lanes followed by zeros, so the shuffle is one that it cannot merge.
    halves = (concat([whole.part(at, 2).to(f32), x.k.constant(f32, 0, 2)]).view(u8) for at in (0, 2))
    return _wasm("shuffle", u8, *halves, *(x.k.constant(i32, at) for at in (*range(8), *range(16, 24)))).view(f32)


def _by_registers(name: str, *operands: Vec) -> Vec:
    """An instruction on vectors of one type and any length."""
    type, length = operands[0].type, len(operands[0])
    name, lanes = f"{name}.{type.mangle(16 // type.size)}", 16 // type.size
    parts = [_wasm(name, type, *(x.part(at, lanes) for x in operands)) for at in range(0, length, lanes)]
    return concat(parts).part(0, length)


def _blend(condition: Vec, yes: Vec, no: Vec) -> Vec:
    """With relaxed SIMD, LLVM turns a comparison and a choice of its operands into an instruction that may lose NaN."""
    bits = type_of(f"i{yes.type.size}")
    return _by_registers("bitselect", yes.view(bits), no.view(bits), -condition.to(bits)).view(yes.type)


def _extreme(a: Vec, b: Vec, larger: bool) -> Vec:
    return _by_registers("pmax" if larger else "pmin", a, b) if a.lanes else select_extreme(a, b, larger)


def _narrow(vectors: Sequence[Vec]) -> tuple[Vec, list[int]]:
    def pack(a: Vec, b: Vec) -> Vec:
        return _wasm("narrow.unsigned.v16i8.v8i16", u8, a.view(i16), b.view(i16))

    a, b, c, d = vectors
    return pack(pack(a, b), pack(c, d)), list(range(16))


@portable.by_fours
def _high_multiply(a: Vec, b: Vec) -> Vec:
    low, high = ((a.part(at, 2).to(i64) * b.part(at, 2).to(i64) + (1 << 30)) << 1 for at in (0, 2))
    return low.view(i32).shuffle([1, 3, 5, 7], high.view(i32))


def _lookup(table: Ptr, indices: Vec, size: int = 256) -> Vec:
    """An exact swizzle covers only 16 bytes and checks its indices, so a load for each lane is quicker."""
    return table.gather(u8, indices)


def _swizzled_lookup(table: Ptr, indices: Vec, size: int = 256) -> Vec:
    """The low four bits pick from each row of 16 bytes, and the high four among the rows. All engines agree on both."""
    low = indices & 15
    masks = {bit: -((indices.view(u16) << 7 - bit).view(i8) < 0).to(u8) for bit in range(4, 8)}

    def among(first: int, bit: int) -> Vec:
        if bit < 4:
            return _wasm("relaxed.swizzle", u8, (table + first).load(u8, 16), low)
        clear, second = among(first, bit - 1), first + (1 << bit)
        if second >= size:
            return clear
        return _wasm("relaxed.laneselect.v16i8", u8, among(second, bit - 1), clear, masks[bit])

    return among(0, 7)


_WORD_DOT = Dot(i16, i16, i32, 2, _pair_dot, cycles=0.67, temporaries=_KEPT + 1)

SIMD = Isa(
    "wasm-simd",
    "wasm32",
    needs=frozenset({"simd128"}),
    fma=True,
    downloaded=True,
    dot=_SplitDot(u8, i8, i32, 4, _split_dot, cycles=1.33, temporaries=_KEPT + 1),
    int16_dot=_WORD_DOT,
    float_dot=Dot(f32, f32, f32, 1, portable.multiply_add, cycles=0.67, temporaries=_KEPT + 1),
    whole_fma=_fma_in_doubles,
    narrow=_narrow,
    pair_dot=_pair_dot,
    high_multiply=_high_multiply,
    lookup=_lookup,
)
_RELAXED = replace(
    SIMD,
    needs=SIMD.needs | {"relaxed-simd"},
    float_dot=Dot(f32, f32, f32, 1, portable.multiply_add, temporaries=_KEPT),
    whole_fma=_relaxed_madd,
    extreme=_extreme,
    blend=_blend,
    lookup=_swizzled_lookup,
)
AVX2 = replace(
    _RELAXED,
    name="wasm-avx2",
    quick_dot=Dot(u8, i8, i32, 4, _relaxed_pairs, cycles=1, temporaries=_KEPT + 2, limit=x86_dots.unsaturating),
)
SDOT = replace(_RELAXED, name="wasm-sdot", dot=Dot(i8, i8, i32, 4, _relaxed_dot, temporaries=_KEPT))
VNNI = replace(_RELAXED, name="wasm-vnni", dot=Dot(u8, i8, i32, 4, _relaxed_dot, temporaries=_KEPT))

ISAS = (SIMD, AVX2, SDOT, VNNI)


def probe(isa: Isa, name: str) -> Function:
    """`name(0)` returns 1 if the engine computes as `isa` expects. The argument keeps it from folding constants.

    The first dot has the extremes. Others follow, since V8 11's baseline compiler gets one right and a chain wrong.
    """
    k, lanes, generator = Function(name), isa.lanes, np.random.default_rng(0)
    zero, good = k.parameters[0].address.to(i32), Var(k.constant(boolean, True))

    def hidden(type: Type, values: np.ndarray) -> Vec:
        return (k.vector(type, values.ravel()).view(i32) ^ zero).view(type)

    def expect(actual: Vec, values: np.ndarray) -> None:
        good.value &= (actual ^ k.vector(i32, values)).reduce(or_).equals(0)

    for dot in filter(None, (isa.dot, isa.quick_dot)):
        x, w = (generator.uniform(*t.limits, (4, lanes, dot.depth)).astype(int) for t in (dot.inputs, dot.weights))
        x[0], w[0] = np.array(list(product(dot.inputs.limits, dot.weights.limits))).T[..., None]
        sums, w = zero.splat(lanes), dot.fit(w)
        for inputs, weights in zip(x, w, strict=True):
            sums = dot.accumulate(sums, hidden(dot.inputs, inputs), hidden(dot.weights, weights))
        expect(sums, (x * w).sum((0, 2)))
    # 4097 * 4097 is odd, and above 2^24.
    factor, addend = (hidden(f32, np.full(lanes, value)) for value in (4097, -4096 * 4098))
    expect(isa.whole_fma(factor, factor, addend).view(i32), np.ones(lanes, np.float32).view(np.int32))
    k.leave(good.value)
    return k
