"""The 64-bit Arm instruction sets."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from litejit.codegen.dsl import Function, Ptr, Type, Vec, concat, f16, f32, i8, i16, i32, i64, u8
from litejit.codegen.isa import portable
from litejit.codegen.isa.base import Isa
from litejit.codegen.isa.dot import Dot, LaneDot, MatrixDot

_INTERLEAVED = 14  # registers for products: LLVM starts those of a whole step before it adds any up


def _neon(name: str, type: Type, *operands: Vec) -> Vec:
    """An instruction whose result fills a register."""
    return operands[0].k.intrinsic(f"llvm.aarch64.neon.{name}", type, 16 // type.size, *operands)


def _products(x: Vec, w: Vec) -> list[Vec]:
    return [_neon("smull.v8i16", i16, x.part(start, 8), w.part(start, 8)) for start in (0, 8)]


def _widened_pairs(x: Vec) -> Vec:
    return _neon("saddlp.v4i32.v8i16", i32, x)


def _widening_dot(accumulator: Vec, x: Vec, w: Vec) -> Vec:
    return accumulator + _neon("addp.v4i32", i32, *map(_widened_pairs, _products(x, w)))


def _pairing_dot(accumulator: Vec, x: Vec, w: Vec) -> Vec:
    return accumulator + _widened_pairs(_neon("addp.v8i16", i16, *_products(x, w)))


def _not_both_least(weights: np.ndarray) -> np.ndarray:
    """Two products fit in 16 bits unless all four factors are -128."""
    result = weights.copy()
    result[..., 1::2] += (weights[..., ::2] == -128) & (weights[..., 1::2] == -128)
    return result


def _smlal(accumulator: Vec, x: Vec, w: Vec) -> Vec:
    return accumulator + _neon("smull.v4i32", i32, x, w)


def _smmla(accumulator: Vec, x: Vec, w: Vec) -> Vec:
    return _neon("smmla.v4i32.v16i8", i32, accumulator, x, w)


def _paired_fmla(accumulator: Vec, x: Vec, w: Vec) -> Vec:
    """Each lane of the accumulator is two float16 sums, which the epilogue adds."""
    return portable.multiply_add(accumulator.view(f16), x, w).view(f32)


def _sdot(accumulator: Vec, x: Vec, w: Vec) -> Vec:
    return _neon("sdot.v4i32.v16i8", i32, accumulator, x, w)


def _narrow(vectors: Sequence[Vec]) -> tuple[Vec, list[int]]:
    a, b, c, d = (vector.view(i16) for vector in vectors)
    low_halves = range(0, len(a) * 2, 2)
    result = concat([a.shuffle(low_halves, b), c.shuffle(low_halves, d)]).clamp(0, 255).to(u8)
    return result, list(range(len(result)))


def _high_multiply(a: Vec, b: Vec) -> Vec:
    if len(a) % 4:
        return portable.high_multiply(a, b)
    return concat([_neon("sqrdmulh.v4i32", i32, a.part(at, 4), b.part(at, 4)) for at in range(0, len(a), 4)])


def _lookup(table: Ptr, indices: Vec, size: int = 256) -> Vec:
    """Each instruction covers 64 bytes of the table, and tbx keeps the lanes whose index lies outside them."""

    def quarter(start: int) -> list[Vec]:
        return [(table + start + offset).load(u8, 16) for offset in range(0, 64, 16)]

    result = _neon("tbl4.v16i8", u8, *quarter(0), indices)
    for start in range(64, size, 64):
        result = _neon("tbx4.v16i8", u8, result, *quarter(start), indices ^ start)
    return result


def _pause(k: Function) -> None:
    # `yield` takes no time on most cores, whereas this drains the pipeline, much as x86's `pause` does.
    k.procedure("llvm.aarch64.isb", k.constant(i32, 15))


@contextmanager
def _default_float_mode(k: Function) -> Iterator[None]:
    saved = k.intrinsic("llvm.aarch64.get.fpcr", i64, None)
    k.procedure("llvm.aarch64.set.fpcr", k.index(0))  # round to nearest, no traps; denormals are not slow here
    yield
    k.procedure("llvm.aarch64.set.fpcr", saved)


NEON = Isa(
    "neon",
    "aarch64",
    needs=frozenset({"neon"}),
    registers=32,
    loads_early=True,
    fma=True,
    converts_halves=True,
    dot=Dot(i8, i8, i32, 4, _widening_dot, cycles=3, temporaries=_INTERLEAVED),
    quick_dot=Dot(i8, i8, i32, 4, _pairing_dot, cycles=2, temporaries=_INTERLEAVED, limit=_not_both_least),
    int16_dot=LaneDot(i16, i16, i32, 1, _smlal, cycles=1, span=4),
    float_dot=LaneDot(f32, f32, f32, 1, portable.multiply_add, span=4),
    narrow=_narrow,
    high_multiply=_high_multiply,
    lookup=_lookup,
    pause=_pause,
    float_mode=_default_float_mode,
)
NEON_DOTPROD = replace(
    NEON,
    name="neon-dotprod",
    needs=NEON.needs | {"dotprod"},
    options={"fullfp16": {"half_dot": LaneDot(f16, f16, f32, 2, _paired_fmla, span=4)}},
    dot=LaneDot(i8, i8, i32, 4, _sdot, span=4),
    quick_dot=None,
)
NEON_I8MM = replace(
    NEON_DOTPROD,
    name="neon-i8mm",
    needs=NEON_DOTPROD.needs | {"i8mm"},
    quick_dot=MatrixDot(i8, i8, i32, 8, _smmla, span=2),
)

ISAS = (NEON, NEON_DOTPROD, NEON_I8MM)
