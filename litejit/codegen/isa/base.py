"""What kernels may ask of an instruction set. The defaults make `portable`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import field, replace
from functools import cache
from typing import Any

from litejit.codegen import dsl
from litejit.codegen.dsl import Function, Ptr, Type, Vec, bf16, f16, f32, i8, i16, i32, u8
from litejit.codegen.dsl.machine import Machine, host_triple
from litejit.codegen.dsl.values import select_extreme
from litejit.codegen.isa import portable
from litejit.codegen.isa.caches import DEFAULT_CACHES, Caches
from litejit.codegen.isa.dot import Dot
from litejit.graph.frozen import frozen

FLOAT_DOT = Dot(f32, f32, f32, 1, portable.multiply_add)
_PAIRWISE_DOT = Dot(i16, i16, i32, 2, portable.pairwise_dot, cycles=0.7, temporaries=1)


@frozen(eq=False)
class Isa:
    name: str
    architecture: str = ""  # as in LLVM's triples; empty for any
    needs: frozenset[str] = frozenset()  # LLVM's names of the CPU features
    # Further features that it uses where the CPU has them, each with the fields that it changes.
    options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    # The same for features that only tell the kind of core. The code does not need them.
    tunings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    caches: Caches = DEFAULT_CACHES
    vector_size: int = 16  # bytes
    registers: int = 16
    masks: bool = False  # loads and stores can be masked by the byte
    loads_early: bool = False  # LLVM orders code for in-order cores, so a step's inputs all take registers at once
    # Arithmetic takes no operand from memory, and an address is a register and a small constant. So it pays to hold
    # constants in registers, and to move pointers rather than index them.
    load_store: bool = False
    fma: bool = False  # `whole_fma` rounds once
    converts_halves: bool = False  # there are instructions between float16 and float32
    spare_adders: bool = False  # twice as many of its vector units add as multiply
    downloaded: bool = False  # users wait for the weights, so no method may multiply their size
    dot: Dot = _PAIRWISE_DOT  # on 8-bit values, exact for all of them
    quick_dot: Dot | None = None  # a faster one for constant weights, which may have a `limit` or several `pixels`
    short_dots: tuple[Dot, ...] = ()  # deeper ones for matrix products, each faster and more limited than the last
    nibble_dot: Dot | None = None  # a faster one still for weights from -8 to 7, which may have `most_steps`
    int16_dot: Dot = _PAIRWISE_DOT  # for matrix products whose operands need all of 16 bits; its sums wrap
    float_dot: Dot = FLOAT_DOT
    half_dot: Dot | None = None  # on 16-bit floats, where the CPU has that arithmetic

    # x * slope + addend on a vector of f32, for a whole addend. The result counts only as rounded to a whole number.
    whole_fma: Callable[[Vec, Vec | float, Vec | float], Vec] = dsl.fma
    # Four i32 vectors to one of u8, with saturation. Each value is the low half of its lane, as an i16, and the high
    # half is zero or negative. Also gives, for each byte, which of the lanes, counted through all four, it came from.
    narrow: Callable[[Sequence[Vec]], tuple[Vec, list[int]]] = portable.narrow
    # The same to u8 or i8, for vectors that are neighbouring pixels. It favours the order in which so many of them
    # alternate. None where `narrow` and a shuffle are as good.
    narrow_to: Callable[[Sequence[Vec], Type, int], tuple[Vec, list[int]]] | None = None
    # The accumulator, of i32, plus the sum of each two adjacent products of i16 lanes.
    pair_dot: Callable[[Vec, Vec, Vec], Vec] = portable.pairwise_dot
    # The high half of each u32 lane of one vector, followed by the low half of the next's. Along a row of vectors the
    # third argument alternates, so that neighbouring calls can share work.
    straddle: Callable[[Vec, Vec, bool], Vec] = portable.straddle
    # (a * b + 2^30) >> 31 on i32 lanes, which are never both -2^31.
    high_multiply: Callable[[Vec, Vec], Vec] = portable.high_multiply
    # table[index] for a whole vector of u8 indices into 256 bytes. A third argument promises that the indices are less.
    lookup: Callable[..., Vec] = portable.lookup
    lookup_step: int = 256  # each time that the promise is lower by this much, it is quicker
    # The same for i32 indices into so many words, a power of two from 32. None where a load for each is as quick.
    # It ignores the indices' higher bits.
    lookup_words: Callable[[Ptr, Vec, int], Vec] | None = None
    # The larger or the smaller of two floats, and the first where either is NaN.
    extreme: Callable[[Vec, Vec, bool], Vec] = select_extreme
    # A quicker one for a second float that is not NaN. Of two zeros, it may give either.
    bound: Callable[[Vec, Vec, bool], Vec] | None = None
    # `Vec.select` on vectors of floats, where LLVM's own is wrong.
    blend: Callable[[Vec, Vec, Vec], Vec] | None = None
    # f32 to the nearest bf16.
    to_bfloat: Callable[[Vec], Vec] = portable.to_bfloat
    # 2^x for any f32, from a function that gives it between 0 and 1, where instructions take the rest.
    exp2: Callable[[Vec, Callable[[Vec], Vec]], Vec] | None = None
    # One step of a spin-wait.
    pause: Callable[[Function], None] = portable.pause
    # Inside it, floats round to nearest and denormals cost no time.
    float_mode: Callable[[Function], AbstractContextManager[None]] = portable.float_mode

    @property
    def lanes(self) -> int:
        """32-bit lanes in a vector."""
        return self.vector_size // 4

    @property
    def byte(self) -> Type:
        """The type in which 8-bit tensors lie between kernels, which is the one that `dot` takes as it is."""
        return i8 if self.dot.inputs is i8 else u8

    def hold(self, constants: Ptr) -> Ptr:
        """The same constants, loaded here where that is better than loading them for each use."""
        return constants.held() if self.load_store else constants

    def from_half(self, x: Vec) -> Vec:
        """f16 to f32. Without an instruction for it, `x.to(f32)` would call the C library."""
        return x.to(f32) if self.converts_halves else portable.from_half(x)

    def to_half(self, x: Vec) -> Vec:
        """f32 to the nearest f16."""
        return x.to(f16) if self.converts_halves else portable.to_half(x)

    def convert(self, x: Vec, type: Type) -> Vec:
        """`x.to(type)`, where either side may be f16 or bf16 if the other is f32."""
        if x.type is type:
            return x
        if type is bf16:
            return self.to_bfloat(x)
        if x.type is bf16:
            return (x.to(i32) << 16).view(f32)
        return self.from_half(x) if x.type is f16 else self.to_half(x) if type is f16 else x.to(type)

    @cache  # noqa: B019 - compiled kernels are kept by the ISA's identity, so each variant must exist once
    def using(self, features: frozenset[str], caches: Caches = DEFAULT_CACHES) -> Isa:
        """This ISA with those of its options and tunings that are among the features, on a core with these caches."""
        chosen = [feature for feature in self.options if feature in features]
        changes = {name: value for feature in chosen for name, value in self.options[feature].items()}
        changes |= {
            name: value for mark in self.tunings.keys() & features for name, value in self.tunings[mark].items()
        }
        same = not chosen and not changes and caches == self.caches
        return self if same else replace(self, needs=self.needs.union(chosen), caches=caches, **changes)

    def function(self, name: str, parameters: int = 1) -> Function:
        k = Function(name, parameters, self.masks)
        k.extreme, k.bound, k.blend = self.extreme, self.bound or self.extreme, self.blend
        return k

    def machine(self, triple: str | None = None) -> Machine:
        return Machine(triple or host_triple(self.architecture), self.needs)

    def __repr__(self) -> str:
        return self.name
