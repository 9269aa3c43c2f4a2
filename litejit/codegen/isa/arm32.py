"""32-bit Arm with NEON.

Its vectors flush denormals to zero, as x86 is told to. LLVM does what they lack, such as division, square roots and
doubles, lane by lane in the scalar unit, and leaves 64-bit division and conversion to the C compiler's helpers.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from operator import add

from litejit.codegen.dsl import Function, Ptr, Type, Vec, concat, f32, i8, i16, i32, u8
from litejit.codegen.isa import arm, portable
from litejit.codegen.isa.base import Isa
from litejit.codegen.isa.dot import Dot, LaneDot


def _neon(name: str, type: Type, lanes: int, *operands: Vec) -> Vec:
    return operands[0].k.intrinsic(f"llvm.arm.neon.{name}", type, lanes, *operands)


def _products(x: Vec, w: Vec) -> list[Vec]:
    return [_neon("vmulls.v8i16", i16, 8, x.part(start, 8), w.part(start, 8)) for start in range(0, len(x), 8)]


def _widening_dot(accumulator: Vec, x: Vec, w: Vec) -> Vec:
    """vpadd takes the two halves of one register, and gives half a register."""
    pairs = (_neon("vpaddls.v4i32.v8i16", i32, 4, part) for part in _products(x, w))
    return accumulator + concat([_neon("vpadd.v2i32", i32, 2, part.part(0, 2), part.part(2, 2)) for part in pairs])


def _vmull_vmlal_vpadal(accumulator: Vec, x: Vec, w: Vec) -> Vec:
    return _neon("vpadals.v4i32.v8i16", i32, 4, accumulator, reduce(add, _products(x, w)))


class _HalvesDot(arm.HalvesDot):
    """Here each half is a register of its own."""

    def broadcast(self, source: Ptr, lanes: int) -> Vec:
        k = source.k
        return concat(k.intrinsics("llvm.arm.neon.vld2dup.v4i16.p0", 2, i16, 4, source, k.constant(i32, 1))).view(i8)

    def registers(self, pixels: int, vectors: int, steps: int) -> int:
        return pixels * vectors + vectors + 2 + self.temporaries


def _vfma(x: Vec, slope: Vec | float, addend: Vec | float) -> Vec:
    """LLVM never fuses a vector's multiplication and addition here by itself."""
    return x.apply("fma", slope, addend)


def _vfma_dot(accumulator: Vec, x: Vec, w: Vec) -> Vec:
    return _vfma(x, w, accumulator)


def _vmlal(accumulator: Vec, x: Vec, w: Vec) -> Vec:
    return accumulator + _neon("vmulls.v4i32", i32, 4, x, w)


@portable.by_fours
def _high_multiply(a: Vec, b: Vec) -> Vec:
    return _neon("vqrdmulh.v4i32", i32, 4, a, b)


def _lookup(table: Ptr, indices: Vec, size: int = 256) -> Vec:
    """Each instruction takes 8 indices and 32 bytes of the table, and keeps the lanes whose index lies outside them."""
    halves = [indices.part(0, 8), indices.part(8, 8)]
    for start in range(0, size, 32):
        rows, moved = [(table + start + offset).load(u8, 8) for offset in range(0, 32, 8)], indices ^ start
        halves = [_neon("vtbx4", u8, 8, half, *rows, moved.part(8 * n, 8)) for n, half in enumerate(halves)]
    return concat(halves)


def _yield(k: Function) -> None:
    k.procedure("llvm.arm.hint", k.constant(i32, 1))


@contextmanager
def _default_float_mode(k: Function) -> Iterator[None]:
    saved = k.intrinsic("llvm.arm.get.fpscr", i32, None)
    k.procedure("llvm.arm.set.fpscr", k.constant(i32, 0))  # the scalar unit rounds to nearest, with no traps
    yield
    k.procedure("llvm.arm.set.fpscr", saved)


NEON32 = Isa(
    "neon32",
    "arm",
    needs=frozenset({"neon"}),
    load_store=True,
    dot=Dot(i8, i8, i32, 4, _widening_dot, cycles=7, temporaries=4),
    quick_dot=_HalvesDot(
        i8, i8, i32, 4, _vmull_vmlal_vpadal, cycles=3, temporaries=1, span=2, limit=arm.not_both_halves_least
    ),
    int16_dot=LaneDot(i16, i16, i32, 1, _vmlal, cycles=1, span=4),
    float_dot=Dot(f32, f32, f32, 1, portable.multiply_add, cycles=2, temporaries=1),
    narrow=arm.NEON.narrow,
    narrow_to=arm.NEON.narrow_to,
    straddle=arm.NEON.straddle,
    high_multiply=_high_multiply,
    lookup=_lookup,
    pause=_yield,
    float_mode=_default_float_mode,
)
NEON32_VFP4 = replace(
    NEON32,
    name="neon32-vfp4",
    needs=NEON32.needs | {"vfp4"},
    fma=True,
    float_dot=Dot(f32, f32, f32, 1, _vfma_dot, cycles=1),
    whole_fma=_vfma,
)

ISAS = (NEON32, NEON32_VFP4)
