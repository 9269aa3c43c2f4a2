"""The x86-64 instruction sets."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from litejit.codegen.dsl import Function, Ptr, Type, Vec, bf16, concat, f32, i8, i16, i32, i64, u8, u16
from litejit.codegen.isa import portable
from litejit.codegen.isa.base import Isa
from litejit.codegen.isa.dot import Dot
from litejit.codegen.isa.x86_dots import (
    NibbleDot,
    ShortSumDot,
    bits,
    byte_dot,
    vpdpbusd,
    vpmaddubsw_vpaddw,
    vpmaddwd,
)

_BFLOAT = Type("bfloat", "bfloat", 16, floating=True)  # as the instructions that compute on bf16 take it


def _vcvtneps2bf16(x: Vec) -> Vec:
    if len(x) == 32:
        halves = x.part(16, 16), x.part(0, 16)
        return x.k.intrinsic("llvm.x86.avx512bf16.cvtne2ps2bf16.512", _BFLOAT, 32, *halves).view(bf16)
    return x.to(_BFLOAT).view(bf16)


def _vdpbf16ps(accumulator: Vec, x: Vec, w: Vec) -> Vec:
    x, w = x.view(_BFLOAT), w.view(_BFLOAT)
    return x.k.intrinsic(f"llvm.x86.avx512bf16.dpbf16ps.{bits(x)}", f32, len(accumulator), accumulator, x, w)


def _packuswb(a: Vec, b: Vec) -> Vec:
    name = {128: "sse2.packuswb.128", 256: "avx2.packuswb", 512: "avx512.packuswb.512"}[bits(a)]
    return a.k.intrinsic(f"llvm.x86.{name}", u8, bits(a) // 8, a.view(i16), b.view(i16))


def _narrow(vectors: Sequence[Vec]) -> tuple[Vec, list[int]]:
    # The first packs saturate each low half and turn each high half to zero. Packs work within 128-bit blocks.
    a, b, c, d = vectors
    lanes = len(a)
    order = [lanes * vector + block + i for block in range(0, lanes, 4) for vector in range(4) for i in range(4)]
    return _packuswb(_packuswb(a, b), _packuswb(c, d)), order


def _high_multiply(a: Vec, b: Vec) -> Vec:
    if len(a) % 2:
        return portable.high_multiply(a, b)
    # Written so that LLVM picks vpmuldq, once for the even lanes and once for the odd.
    a, b = a.view(i64), b.view(i64)
    even = (((a << 32) >> 32) * ((b << 32) >> 32) + (1 << 30)) << 1
    odd = ((a >> 32) * (b >> 32) + (1 << 30)) << 1
    lanes = 2 * len(a)
    return even.view(i32).shuffle([(lane | 1) + lanes * (lane & 1) for lane in range(lanes)], odd.view(i32))


def _vpshufb_lookup(table: Ptr, indices: Vec, size: int = 256) -> Vec:
    """The low four bits pick from each row of 16 bytes, and the high four pick among the rows."""
    k = indices.k

    def row(number: int, picks: Vec) -> Vec:
        repeated = (table + 16 * number).load(i64, 2).shuffle([0, 1, 0, 1]).view(u8)
        return k.intrinsic("llvm.x86.avx2.pshuf.b", u8, 32, repeated, picks)

    def among(first: int, bit: int) -> Vec:
        if bit < 4:  # vpshufb gives zero where the top bit is set
            return row(first, indices) | row(first + 8, flipped) if 16 * (first + 8) < size else row(first, indices)
        if 16 * first + (1 << bit) >= size:
            return among(first, bit - 1)
        clear, set_ = among(first, bit - 1), among(first + (1 << bit - 4), bit - 1)
        return k.intrinsic("llvm.x86.avx2.pblendvb", u8, 32, clear, set_, raised[bit])

    flipped = indices ^ 0x80
    raised = {bit: (indices.view(u16) << 7 - bit).view(u8) for bit in (4, 5, 6)}
    return among(0, 6)


def _permute_table(table: Ptr, indices: Vec, upper: Vec, size: int) -> Vec:
    """Elements of the lower or upper half of a table that fills four registers."""

    def half(start: int) -> Vec:
        first, second = ((table + start + offset).load(indices.type, len(indices)) for offset in (0, 64))
        name = f"llvm.x86.avx512.vpermi2var.{'qi' if indices.type is u8 else 'hi'}.512"
        return indices.k.intrinsic(name, indices.type, len(indices), first, indices, second)

    return upper.select(half(128), half(0)) if size > 128 else half(0)


def _vpermi2b_lookup(table: Ptr, indices: Vec, size: int = 256) -> Vec:
    return _permute_table(table, indices, indices.view(i8) < 0, size)


def _vpermi2w_lookup(table: Ptr, indices: Vec, size: int = 256) -> Vec:
    """Each index fetches the pair of bytes that holds its own."""
    pairs = indices.view(u16)
    even = _permute_table(table, pairs >> 1, (pairs & 0x80).differs(0), size) >> (pairs << 3 & 8)
    odd = _permute_table(table, pairs >> 9, pairs.view(i16) < 0, size) << (~pairs >> 5 & 8)
    return (even & 0xFF | odd & 0xFF00).view(u8)


def _vpermi2d_lookup(table: Ptr, indices: Vec, size: int) -> Vec:
    if size > 32:
        lower, upper = (_vpermi2d_lookup(table + offset, indices, size // 2) for offset in (0, 2 * size))
        return (indices & size // 2).differs(0).select(upper, lower)
    first, second = table.load(i32, 16), (table + 64).load(i32, 16)
    return indices.k.intrinsic("llvm.x86.avx512.vpermi2var.d.512", i32, 16, first, indices, second)


def _vscalefps_exp2(x: Vec, of_fraction: Callable[[Vec], Vec]) -> Vec:
    k, results = x.k, []
    every_lane, floor, usual_rounding = k.constant(u16, 0xFFFF), k.constant(i32, 9), k.constant(i32, 4)
    for start in range(0, len(x), 16):
        part = x.part(start, 16)
        rest = part, every_lane, usual_rounding
        fraction = k.intrinsic("llvm.x86.avx512.mask.reduce.ps.512", f32, 16, part, floor, *rest)
        results.append(k.intrinsic("llvm.x86.avx512.mask.scalef.ps.512", f32, 16, of_fraction(fraction), part, *rest))
    return concat(results).part(0, len(x))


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


# What `portable` gains on the x86-64 CPUs that lack AVX2, such as Atoms.
PORTABLE_OPTIONS: dict[str, dict[str, Any]] = {
    "sse2": {"pause": _pause, "float_mode": _flush_denormals},
    "sse4.1": {"high_multiply": _high_multiply},
}

# Only AMD's cores have clzero. Four of their vector units add and two multiply; Intel's have three or two in all.
_ZEN = {"clzero": {"spare_adders": True}}
_VNNI: dict[str, Any] = {
    "dot": Dot(u8, i8, i32, 4, vpdpbusd),
    "quick_dot": None,
    "short_dots": (),
    "tunings": _ZEN,
    "nibble_dot": None,
}
_WORD_DOT = Dot(i16, i16, i32, 2, vpmaddwd, cycles=0.67, temporaries=1)
_WIDE_WORD_DOT = replace(_WORD_DOT, cycles=1)
_NIBBLE_DOT = NibbleDot(u8, i8, i32, 4, vpmaddubsw_vpaddw, cycles=0.67, temporaries=1)


def _short_dots(scale: float) -> tuple[Dot, ...]:
    """The cycles are a Zen 5's, where `_WORD_DOT` takes 0.67, and close to a third of the count of instructions."""
    return tuple(ShortSumDot.of(rounds, scale * (0.68 * rounds + 0.75)) for rounds in (2, 3, 4, 6))


AVX2 = Isa(
    "avx2",
    "x86_64",
    needs=frozenset({"avx2", "fma", "f16c"}),
    tunings={"clzero": {"spare_adders": True, "quick_dot": byte_dot(1.22)}},  # it waits for the multipliers
    vector_size=32,
    fma=True,
    converts_halves=True,
    dot=_WORD_DOT,
    quick_dot=byte_dot(1),
    short_dots=_short_dots(1),
    nibble_dot=_NIBBLE_DOT,
    int16_dot=_WORD_DOT,
    narrow=_narrow,
    pair_dot=vpmaddwd,
    high_multiply=_high_multiply,
    lookup=_vpshufb_lookup,
    lookup_step=32,
    pause=_pause,
    float_mode=_flush_denormals,
)
# With VNNI, LLVM makes `_WORD_DOT` one vpdpwssd.
AVX_VNNI = replace(
    AVX2, name="avx-vnni", needs=AVX2.needs | {"avxvnni"}, int16_dot=replace(_WORD_DOT, cycles=0.6), **_VNNI
)
AVX512 = replace(
    AVX2,
    name="avx512",
    needs=AVX2.needs | {"avx512f", "avx512bw", "avx512dq", "avx512vl"},
    options={"avx512vbmi": {"lookup": _vpermi2b_lookup}},
    vector_size=64,
    registers=32,
    tunings=_ZEN,
    masks=True,
    dot=_WIDE_WORD_DOT,
    quick_dot=byte_dot(1.5),
    short_dots=_short_dots(1.5),
    nibble_dot=replace(_NIBBLE_DOT, cycles=1),
    int16_dot=_WIDE_WORD_DOT,
    lookup=_vpermi2w_lookup,
    lookup_step=128,
    exp2=_vscalefps_exp2,
    lookup_words=_vpermi2d_lookup,
)
AVX512_VNNI = replace(
    AVX512,
    name="avx512-vnni",
    needs=AVX512.needs | {"avx512vnni"},
    options={
        **AVX512.options,
        "avx512vbmi2": {},
        "avx512bf16": {"half_dot": Dot(bf16, bf16, f32, 2, _vdpbf16ps), "to_bfloat": _vcvtneps2bf16},
    },
    int16_dot=replace(_WORD_DOT, cycles=0.5),
    **_VNNI,
)

ISAS = (AVX2, AVX_VNNI, AVX512, AVX512_VNNI)
