"""The x86-64 instruction sets."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from litejit.delegate.dsl import Function, Ptr, Vec, i8, i16, i32, i64, u8
from litejit.delegate.isa.base import Dot, Isa


def _vpdpbusd(accumulator: Vec, x: Vec, w: Vec) -> Vec:
    return x.k.intrinsic(f"llvm.x86.avx512.vpdpbusd.{8 * len(x)}", i32, len(accumulator), accumulator, x, w)


def _packuswb(a: Vec, b: Vec) -> Vec:
    size = len(a) * a.type.size
    name = {32: "llvm.x86.avx2.packuswb", 64: "llvm.x86.avx512.packuswb.512"}[size]
    return a.k.intrinsic(name, u8, size, a.view(i16), b.view(i16))


def _narrow(vectors: Sequence[Vec]) -> tuple[Vec, list[int]]:
    # The first packs saturate each low half and turn each high half to zero. Packs work within 128-bit blocks.
    a, b, c, d = vectors
    lanes = len(a)
    order = [lanes * vector + block + i for block in range(0, lanes, 4) for vector in range(4) for i in range(4)]
    return _packuswb(_packuswb(a, b), _packuswb(c, d)), order


def _high_multiply(a: Vec, b: Vec) -> Vec:
    # Written so that LLVM picks vpmuldq, once for the even lanes and once for the odd.
    a, b = a.view(i64), b.view(i64)
    even = (((a << 32) >> 32) * ((b << 32) >> 32) + (1 << 30)) << 1
    odd = ((a >> 32) * (b >> 32) + (1 << 30)) << 1
    lanes = 2 * len(a)
    return even.view(i32).shuffle([(lane | 1) + lanes * (lane & 1) for lane in range(lanes)], odd.view(i32))


def _vpermi2b_lookup(table: Ptr, indices: Vec) -> Vec:
    def half(start: int) -> Vec:
        first, second = ((table + start + offset).load(u8, 64) for offset in (0, 64))
        return indices.k.intrinsic("llvm.x86.avx512.vpermi2var.qi.512", u8, 64, first, indices, second)

    return (indices.view(i8) < 0).select(half(128), half(0))


def _pause(k: Function) -> None:
    k.procedure("llvm.x86.sse2.pause")


@contextmanager
def _flush_denormals(k: Function) -> Iterator[None]:
    saved, wanted = k.stack(4), k.stack(4)
    k.procedure("llvm.x86.sse.stmxcsr", saved)
    wanted.store(k.constant(i32, 0x9FC0))  # round to nearest, no traps, denormal inputs and results are zero
    k.procedure("llvm.x86.sse.ldmxcsr", wanted)
    yield
    k.procedure("llvm.x86.sse.ldmxcsr", saved)


AVX512_VNNI = Isa(
    "avx512-vnni",
    needs=frozenset({"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni", "avx512vbmi", "avx512vbmi2"}),
    vector_size=64,
    registers=32,
    masks=True,
    fma=True,
    dot=Dot(u8, i8, i32, 4, _vpdpbusd),
    narrow=_narrow,
    high_multiply=_high_multiply,
    lookup=_vpermi2b_lookup,
    pause=_pause,
    float_mode=_flush_denormals,
)

ISAS = (AVX512_VNNI,)
