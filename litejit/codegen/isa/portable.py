"""The primitives in plain LLVM vectors, which hold for any CPU and call no library."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from litejit.codegen.dsl import Function, Ptr, Vec, bf16, concat, f16, f32, fma, i16, i32, u8, u16, u32, u64

_REBIAS = (127 - 15) << 23  # between the exponents of float32 and float16


def multiply_add(accumulator: Vec, x: Vec, w: Vec) -> Vec:
    return fma(x, w, accumulator)


def pairwise_dot(accumulator: Vec, x: Vec, w: Vec) -> Vec:
    products = x.to(i32) * w.to(i32)
    return accumulator + (products.shuffle(range(0, len(x), 2)) + products.shuffle(range(1, len(x), 2)))


def narrow(vectors: Sequence[Vec]) -> tuple[Vec, list[int]]:
    def pack(a: Vec, b: Vec) -> Vec:
        return concat([a.view(i16), b.view(i16)]).clamp(0, 255).to(u8)

    # The first packs saturate each low half and turn each high half to zero.
    a, b, c, d = vectors
    return pack(pack(a, b), pack(c, d)), list(range(4 * len(a)))


def straddle(first: Vec, second: Vec, odd: bool) -> Vec:
    return second.apply("fshr", first, 16)


def high_multiply(a: Vec, b: Vec) -> Vec:
    # Baseline x86-64 widens only unsigned products. Read as unsigned, a negative factor adds 2^32 times the other.
    product = a.view(u32).to(u64) * b.view(u32).to(u64)
    return ((product + (1 << 30)) >> 31).to(i32) - ((((a >> 31) & b) + ((b >> 31) & a)) << 1)


def by_fours(multiply: Callable[[Vec, Vec], Vec]) -> Callable[[Vec, Vec], Vec]:
    """A `high_multiply` for any number of lanes, from one for four."""

    def any_lanes(a: Vec, b: Vec) -> Vec:
        if len(a) % 4:
            return high_multiply(a, b)
        return concat([multiply(a.part(at, 4), b.part(at, 4)) for at in range(0, len(a), 4)])

    return any_lanes


def lookup(table: Ptr, indices: Vec, size: int = 256) -> Vec:
    k = indices.k
    spare = k.stack(len(indices))
    spare.store(indices)
    with k.loop(len(indices), step=4) as start:
        for byte in (spare + start + offset for offset in range(4)):
            byte.store((table + byte.load(u8)).load(u8))
    return spare.load(u8, len(indices))


def from_half(x: Vec) -> Vec:
    bits = x.view(u16).to(i32)
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + _REBIAS
    normal = (magnitude >= 0x7C00).select(normal + _REBIAS, normal)
    denormal = (magnitude.to(f32) * 2.0**-24).view(i32)
    return ((magnitude < 0x400).select(denormal, normal) | (bits ^ magnitude) << 16).view(f32)


def to_half(x: Vec) -> Vec:
    bits = x.view(i32)
    magnitude = bits & 0x7FFFFFFF
    normal = (magnitude - _REBIAS + 0xFFF + (magnitude >> 13 & 1)) >> 13  # ties go to even
    denormal = (magnitude.view(f32) + 0.5).view(i32) & 0x7FF  # floats from 0.5 on are as far apart as these
    finite = (magnitude < _REBIAS + (1 << 23)).select(denormal, normal)
    beyond = (magnitude > 0x7F800000).select(bits.like(0x7E00), 0x7C00)
    return ((magnitude < 0x47800000).select(finite, beyond) | (bits >> 16 & 0x8000)).to(u16).view(f16)


def to_bfloat(x: Vec) -> Vec:
    bits = x.view(u32)
    return x.equals(x).select((bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0).to(bf16)  # ties go to even


def pause(k: Function) -> None:
    """A spinning thread simply looks again."""


@contextmanager
def float_mode(k: Function) -> Iterator[None]:
    yield
