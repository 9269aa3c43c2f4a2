"""Scalars and vectors, and the arithmetic on them. Integers wrap; mixing types raises while the kernel is built."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

from litejit.codegen.dsl.types import Type, boolean, i32

if TYPE_CHECKING:
    from litejit.codegen.dsl.function import Function

Gap = tuple[list[str], int]  # some of a function's lines, and the place of an empty one


def _binary(signed: str, unsigned: str, floating: str = "", swap: bool = False) -> Callable[[Vec, Vec | float], Vec]:
    def method(self: Vec, other: Vec | float) -> Vec:
        a, b = (self.like(other), self) if swap else (self, self.like(other))
        return self.k.value(self.type, self.lanes, f"{self.pick(signed, unsigned, floating)} {a}, {b.name}")

    return method


def _comparison(signed: str, unsigned: str, floating: str) -> Callable[[Vec, Vec | float], Vec]:
    def method(self: Vec, other: Vec | float) -> Vec:
        test = self.pick(f"icmp {signed}", f"icmp {unsigned}", f"fcmp {floating}")
        return self.k.value(boolean, self.lanes, f"{test} {self}, {self.like(other).name}")

    return method


@lru_cache(maxsize=1024)
def _spell_picks(picks: tuple[int | None, ...]) -> str:
    if set(picks) == {0}:
        return f"<{len(picks)} x i32> zeroinitializer"
    return f"<{len(picks)} x i32> <{', '.join('i32 poison' if pick is None else f'i32 {pick}' for pick in picks)}>"


class Vec:
    """A value in the generated code: `lanes` elements of one type, or a scalar where `lanes` is None."""

    __slots__ = ("k", "lanes", "name", "spelling", "type")

    def __init__(self, k: Function, type: Type, lanes: int | None, name: str) -> None:
        self.k, self.type, self.lanes, self.name = k, type, lanes, name
        self.spelling = type.spell(lanes)

    def __str__(self) -> str:
        return f"{self.spelling} {self.name}"

    def __len__(self) -> int:
        return self.lanes or 1

    def __bool__(self) -> bool:
        raise TypeError("a Vec has no value while the kernel is built; use `k.when` or `select`")

    def like(self, other: Vec | float) -> Vec:
        """`other` with this value's type and lanes: numbers and scalars are repeated."""
        if not isinstance(other, Vec):
            return self.k.constant(self.type, other, self.lanes)
        if other.lanes is None and self.lanes is not None:
            other = other.splat(self.lanes)
        if other.type is not self.type or other.lanes != self.lanes:
            raise TypeError(f"{self.type} x {self.lanes} mixed with {other.type} x {other.lanes}")
        return other

    def pick(self, signed: str, unsigned: str, floating: str) -> str:
        name = floating if self.type.floating else signed if self.type.signed else unsigned
        if not name:
            raise TypeError(f"not defined for {self.type}")
        return name

    __add__ = __radd__ = _binary("add", "add", "fadd")
    __sub__ = _binary("sub", "sub", "fsub")
    __rsub__ = _binary("sub", "sub", "fsub", swap=True)
    __mul__ = __rmul__ = _binary("mul", "mul", "fmul")
    __truediv__ = _binary("", "", "fdiv")
    __rtruediv__ = _binary("", "", "fdiv", swap=True)
    __floordiv__ = _binary("sdiv", "udiv")  # toward zero, as the machine divides
    __mod__ = _binary("srem", "urem")
    __and__ = _binary("and", "and")
    __or__ = _binary("or", "or")
    __xor__ = _binary("xor", "xor")
    __lshift__ = _binary("shl", "shl")
    __rshift__ = _binary("ashr", "lshr")
    __lt__ = _comparison("slt", "ult", "olt")
    __le__ = _comparison("sle", "ule", "ole")
    __gt__ = _comparison("sgt", "ugt", "ogt")
    __ge__ = _comparison("sge", "uge", "oge")
    equals = _comparison("eq", "eq", "oeq")
    differs = _comparison("ne", "ne", "une")

    def __neg__(self) -> Vec:
        return self.k.value(self.type, self.lanes, f"fneg {self}") if self.type.floating else 0 - self

    def __invert__(self) -> Vec:
        return self ^ -1

    def __abs__(self) -> Vec:
        return self.apply("fabs") if self.type.floating else maximum(self, -self)

    def apply(self, intrinsic: str, *others: Vec | float) -> Vec:
        """One of LLVM's lane-wise intrinsics, such as "sqrt", "fshr" or "sadd.sat"."""
        name = f"llvm.{intrinsic}.{self.type.mangle(self.lanes)}"
        return self.k.intrinsic(name, self.type, self.lanes, self, *map(self.like, others))

    def clamp(self, low: Vec | float, high: Vec | float) -> Vec:
        """NaN stays NaN."""
        return minimum(maximum(self, low), high)

    def select(self, yes: Vec, no: Vec | float) -> Vec:
        """`yes` where this boolean holds, else `no`."""
        if self.k.blend and self.lanes and yes.type.floating:
            return self.k.blend(self, yes, yes.like(no))
        return self.k.value(yes.type, yes.lanes, f"select {self}, {yes}, {yes.like(no)}")

    def any(self) -> Vec:
        """Whether this boolean holds in some lane."""
        name = f"llvm.vector.reduce.or.{self.type.mangle(self.lanes)}"
        return self if self.lanes is None else self.k.intrinsic(name, boolean, None, self)

    def to(self, type: Type) -> Vec:
        """The same number in another type. Integers wrap, and floats, which must fit, lose their fraction."""
        source = self.type
        if source.llvm == type.llvm:
            return Vec(self.k, type, self.lanes, self.name)
        if source.floating and type.floating:
            conversion = "fpext" if type.bits > source.bits else "fptrunc"
        elif source.floating:
            conversion = "fptosi" if type.signed else "fptoui"
        elif type.floating:
            conversion = self.pick("sitofp", "uitofp", "")
        else:
            conversion = self.pick("sext", "zext", "") if type.bits > source.bits else "trunc"
        return self.k.value(type, self.lanes, f"{conversion} {self} to {type.spell(self.lanes)}")

    def view(self, type: Type) -> Vec:
        """The same bits as elements of another type."""
        if type.llvm == self.type.llvm:
            return self.to(type)
        count = len(self) * self.type.bits // type.bits
        lanes = None if self.lanes is None and count == 1 else count
        return _View(self, type, lanes)

    def splat(self, lanes: int) -> Vec:
        """This scalar in every lane."""
        single = self.k.value(self.type, 1, f"insertelement {self.type.spell(1)} poison, {self}, i32 0")
        return single.shuffle([0] * lanes)

    def shuffle(self, indices: Iterable[int | None], other: Vec | None = None) -> Vec:
        """Lanes picked from this vector followed by `other`; None picks whatever is cheapest."""
        picks = tuple(indices)
        if picks == tuple(range(len(self))):
            return self
        second = f"{self.spelling} poison" if other is None else self.like(other)
        return self.k.value(self.type, len(picks), f"shufflevector {self}, {second}, {_spell_picks(picks)}")

    def part(self, start: int, lanes: int) -> Vec:
        """`lanes` lanes from `start` on; those past the end hold anything."""
        inside = range(start, min(start + lanes, len(self)))
        return self.shuffle([*inside, *[None] * (lanes - len(inside))])

    def lane(self, index: int | Vec) -> Vec:
        position = index if isinstance(index, Vec) else self.k.constant(i32, index)
        return self.k.value(self.type, None, f"extractelement {self}, {position}")

    def reduce(self, combine: Callable[[Vec, Vec], Vec]) -> Vec:
        """All lanes, a power of two of them, combined by halves into a scalar."""
        value = self
        while (half := len(value) // 2) > 0:
            value = combine(value.part(0, half), value.part(half, half))
        return value.lane(0)


class _View(Vec):
    """Its cast is written only if it is used, as many views are only viewed again."""

    __slots__ = ("_gap", "_name", "_source")

    def __init__(self, source: Vec, type: Type, lanes: int | None) -> None:
        self.k, self.type, self.lanes, self.spelling = source.k, type, lanes, type.spell(lanes)
        self._source, self._name, self._gap = source, source.k.fresh(), source.k.gap()

    @property
    def name(self) -> str:  # type: ignore[override]
        lines, place = self._gap
        lines[place] = lines[place] or f"{self._name} = bitcast {self._source} to {self.spelling}"
        return self._name

    def view(self, type: Type) -> Vec:
        seen = self._source.view(type)
        return seen if (seen.lanes is None) == (self.lanes is None) else super().view(type)


def select_extreme(a: Vec, b: Vec, larger: bool) -> Vec:
    """The larger or the smaller float, and `a` where either is NaN."""
    return (b > a if larger else b < a).select(b, a)


def _extreme(a: Vec, b: Vec | float, larger: bool) -> Vec:
    plain = not isinstance(b, Vec) and abs(b) > 0  # neither NaN nor zero
    return (a.k.bound if plain else a.k.extreme)(a, a.like(b), larger)


def maximum(a: Vec, b: Vec | float) -> Vec:
    """For floats, `a` where either is NaN."""
    if a.type.floating:
        return _extreme(a, b, True)
    return a.apply(a.pick("smax", "umax", ""), b)


def minimum(a: Vec, b: Vec | float) -> Vec:
    """For floats, `a` where either is NaN."""
    if a.type.floating:
        return _extreme(a, b, False)
    return a.apply(a.pick("smin", "umin", ""), b)


def fma(a: Vec, b: Vec | float, c: Vec | float) -> Vec:
    """a * b + c: rounded once where the ISA has `fma`, and twice elsewhere."""
    return a.apply("fmuladd", b, c)


def concat(parts: Sequence[Vec]) -> Vec:
    """The lanes of all parts, in order."""
    if len(parts) == 1:
        return parts[0]
    a, b = concat(parts[: len(parts) // 2]), concat(parts[len(parts) // 2 :])
    width = max(len(a), len(b))
    return a.part(0, width).shuffle([*range(len(a)), *range(width, width + len(b))], b.part(0, width))
