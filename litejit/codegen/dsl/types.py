"""Element types. Unlike LLVM's, they know their signedness."""

from __future__ import annotations

import struct
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike


@dataclass(frozen=True)
class Type:
    name: str
    llvm: str
    bits: int
    floating: bool = False
    signed: bool = True

    @property
    def size(self) -> int:
        return self.bits // 8

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(f"{'f' if self.floating else 'i' if self.signed else 'u'}{self.size}")

    @property
    def limits(self) -> tuple[float, float]:
        """The least and the greatest value, which for floats are the infinities."""
        return (-np.inf, np.inf) if self.floating else (np.iinfo(self.dtype).min, np.iinfo(self.dtype).max)

    def spell(self, lanes: int | None) -> str:
        return self.llvm if lanes is None else f"<{lanes} x {self.llvm}>"

    def mangle(self, lanes: int | None) -> str:
        """The suffix by which an overloaded intrinsic names this type."""
        element = self.name if self.floating else self.llvm
        return element if lanes is None else f"v{lanes}{element}"

    def literal(self, number: float) -> str:
        if not self.floating:
            return str(int(number) & ((1 << self.bits) - 1))
        with np.errstate(over="ignore"):
            return "0x" + struct.pack(">d", float(self.dtype.type(number))).hex()

    def __repr__(self) -> str:
        return self.name


boolean = Type("boolean", "i1", 1, signed=False)
i8, i16, i32, i64 = (Type(f"i{bits}", f"i{bits}", bits) for bits in (8, 16, 32, 64))
u8, u16, u32, u64 = (Type(f"u{bits}", f"i{bits}", bits, signed=False) for bits in (8, 16, 32, 64))
f16 = Type("f16", "half", 16, floating=True)
bf16 = Type("bf16", "i16", 16, signed=False)  # the bits of a bfloat16, which kernels only move
f32 = Type("f32", "float", 32, floating=True)
f64 = Type("f64", "double", 64, floating=True)

_BY_DTYPE = {np.dtype(bool): u8} | {t.dtype: t for t in (i8, i16, i32, i64, u8, u16, u32, u64, f16, f32, f64)}


def type_of(dtype: DTypeLike) -> Type:
    """The type in which a tensor's elements lie in memory; booleans are bytes."""
    dtype = np.dtype(dtype)
    return bf16 if dtype.kind == "V" and dtype.name == "bfloat16" else _BY_DTYPE[dtype]
