"""NVIDIA GPUs: what the shared formulas ask of an ISA, the byte instructions, and the tensor cores."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import cast

from litejit.codegen.dsl import Ptr, Type, Var, Vec, concat, f16, f32, i16, i32, i64, u8, u32
from litejit.codegen.dsl.gpu import Thread, instruction, lanes_of, vector_of
from litejit.codegen.isa.base import Isa
from litejit.codegen.isa.dot import Dot
from litejit.graph.frozen import frozen


def multiply_wide(a: Vec, b: Vec) -> Vec:
    """From i32 lanes to i64. LLVM finds this instruction only where neither factor serves another block as well."""
    pairs = zip(lanes_of(a), lanes_of(b), strict=True)
    return vector_of([instruction("mul.wide.s32", i64, *pair) for pair in pairs])


def _high_multiply(a: Vec, b: Vec) -> Vec:
    return ((multiply_wide(a, b) + (1 << 30)) >> 31).to(i32)


def _narrow(vectors: Sequence[Vec]) -> tuple[Vec, list[int]]:
    return saturate(concat(vectors) << 16 >> 16, u8), list(range(4))


def _lookup(table: Ptr, indices: Vec, size: int = 256) -> Vec:
    return table.gather(u8, indices)


PTX = Isa(  # a vector is one register
    "sm_80",
    "nvptx64",
    vector_size=4,
    fma=True,
    converts_halves=True,
    int16_dot=Dot(i16, i16, i32, 1, lambda total, x, w: total + x.to(i32) * w.to(i32)),
    narrow=_narrow,
    high_multiply=_high_multiply,
    lookup=_lookup,
)


def _letter(type: Type) -> str:
    return "s" if type.signed else "u"


def dot4(total: Vec, x: Vec, x_type: Type, w: Vec, w_type: Type) -> Vec:
    """An i32 plus the four products of the bytes of two words."""
    return total.k.intrinsic(f"llvm.nvvm.idp4a.{_letter(x_type)}.{_letter(w_type)}", i32, None, x, w, total)


def transpose_bytes(words: Sequence[Vec]) -> list[Vec]:
    """Byte j of word i becomes byte i of word j, for four words."""

    def permute(a: Vec, b: Vec, picks: int) -> Vec:
        """Each hexadecimal digit of `picks`, from the lowest, names one of the eight bytes."""
        return a.k.intrinsic("llvm.nvvm.prmt", u32, None, a, b, a.like(picks))

    a, b, c, d = words
    pairs = [(permute(a, b, picks), permute(c, d, picks)) for picks in (0x5140, 0x7362)]
    return [permute(*pair, picks) for pair in pairs for picks in (0x5410, 0x7632)]


def saturate(values: Vec, type: Type) -> Vec:
    """i32 lanes as the nearest u8 or i8."""
    if len(values) % 4:
        return values.clamp(*type.limits).to(type)
    name, lanes = f"cvt.pack.sat.{_letter(type)}8.s32.b32", lanes_of(values)
    words = []
    for a, b, c, d in zip(*[iter(lanes)] * 4, strict=True):
        # It shifts its third operand up by two bytes, and puts its second operand lowest.
        words.append(instruction(name, u32, b, a, instruction(name, u32, d, c, a.like(0))))
    return vector_of(words).view(type)


@frozen
class MatrixUnit:
    """A warp's product of 16 rows of weights by 8 columns of inputs, which are 8 words deep.

    Lane 4 * g + t holds these, whatever the types:

        weights   word t of row g, word t of row g + 8, word t + 4 of row g, word t + 4 of row g + 8
        inputs    words t and t + 4 of column g
        sums      columns 2 * t and 2 * t + 1 of row g, and the same of row g + 8
    """

    inputs: Type
    weights: Type

    @property
    def sums(self) -> Type:
        return f32 if self.inputs.floating else i32

    @property
    def passes(self) -> int:
        return 3 if self.inputs is f32 else 1

    def operand(self, word: Vec) -> Sequence[Vec]:
        """What each pass takes for a word of the weights. For the inputs, it is the same in reverse.

        The unit keeps 11 bits of a float32. So x = high + low, and x * w = high * low + high * high + low * high to 20
        bits. An infinity or a NaN takes part in the middle product alone.
        """
        if self.inputs is not f32:
            return [word.splat(1).view(f16) if self.inputs is f16 else word]
        x, kept = word.view(f32), 0xFFFFE000
        finite = abs(x) < math.inf
        high = finite.select(word & kept, 0)
        low = finite.select((x - high.view(f32)).view(u32) & kept, 0)
        return [high, finite.select(high, (x + x).view(u32)), low]

    def accumulate(
        self, tile: Sequence[Var], weights: Sequence[Sequence[Vec]], inputs: Sequence[Sequence[Vec]]
    ) -> None:
        """All lanes of the warp must call it. The words have been through `operand`."""
        sums = [total.value for total in tile]
        if self.inputs.floating:
            name = "m16n8k8.row.col.tf32" if self.inputs is f32 else "m16n8k16.row.col.f32.f32"
        else:
            name = "m16n8k32.row.col." + ".".join(dict.fromkeys(f"{_letter(x)}8" for x in (self.weights, self.inputs)))
        for turn in range(self.passes):
            operands = *(word[turn] for word in weights), *(word[-1 - turn] for word in inputs)
            sums = cast(Thread, sums[0].k).several(f"llvm.nvvm.mma.{name}", self.sums, 4, *operands, *sums)
        for total, value in zip(tile, sums, strict=True):
            total.value = value
