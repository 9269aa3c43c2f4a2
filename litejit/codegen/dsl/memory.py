"""Pointers. Offsets are in bytes, nothing need be aligned, and a partial access touches no byte past its count."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from litejit.codegen.dsl.symbolic import Symbolic
from litejit.codegen.dsl.types import Type, boolean, i32, i64, u8
from litejit.codegen.dsl.values import Vec, concat, minimum

if TYPE_CHECKING:
    from litejit.codegen.dsl.function import Function


def _pieces(count: int) -> list[tuple[int, int]]:
    """`count` elements as (start, length) pieces whose lengths are powers of two."""
    lengths = [1 << bit for bit in reversed(range(count.bit_length())) if count >> bit & 1]
    return [(sum(lengths[:index]), length) for index, length in enumerate(lengths)]


class Ptr:
    __slots__ = ("base", "k", "offset")

    def __init__(self, k: Function, base: str, offset: int = 0) -> None:
        self.k, self.base, self.offset = k, base, offset

    def __add__(self, offset: int | Vec) -> Ptr:
        if isinstance(offset, Symbolic):
            return self + self.k.index(offset - offset.constant) + offset.constant
        if isinstance(offset, Vec):
            return Ptr(self.k, self.k.assign(f"getelementptr i8, ptr {self.base}, {offset.to(i64)}"), self.offset)
        return Ptr(self.k, self.base, self.offset + int(offset))

    def __str__(self) -> str:
        if not self.offset:
            return f"ptr {self.base}"
        return f"ptr {self.k.assign(f'getelementptr i8, ptr {self.base}, i64 {self.offset}')}"

    @classmethod
    def at(cls, address: Vec) -> Ptr:
        return cls(address.k, address.k.assign(f"inttoptr {address} to ptr"))

    @property
    def address(self) -> Vec:
        return self.k.value(i64, None, f"ptrtoint {self} to i64")

    def pointer(self) -> Ptr:
        """The pointer that is stored here."""
        return Ptr(self.k, self.k.assign(f"load ptr, {self}"))

    def opaque(self) -> Ptr:
        """The same address, in a register that LLVM does not work out again from the parts of its sum."""
        return Ptr(self.k, self.k.assign(f'call ptr asm "", "=r,0"({self})'))

    def reached(self) -> Ptr:
        """`opaque`, for a pointer that is read onward from here. A loop's cursor moves, rather than being copied."""
        return self.opaque()

    def held(self) -> Ptr:
        """For memory that does not change: what is loaded at a constant offset from the result is loaded here, once."""
        return _Held(self, self.k.bookmark(), {})

    def broadcast(self, type: Type, lanes: int) -> Vec:
        """The scalar that is stored here, in every lane."""
        return self.load(type).splat(lanes)

    def load(self, type: Type, lanes: int | None = None, count: int | Vec | None = None) -> Vec:
        """A scalar or a vector. With `count`, only that many lanes are read and the rest are zero."""
        k = self.k
        if lanes is None or count is None or (isinstance(count, int) and count >= lanes):
            return k.value(type, lanes, f"load {type.spell(lanes)}, {self}, align {k.alignment(type, lanes)}")
        if isinstance(count, int) and not (k.masks and count & (count - 1)):
            parts = [(self + start * type.size).load(type, length) for start, length in _pieces(count)]
            return concat([*parts, k.constant(type, 0, lanes - count)])
        zeros = k.constant(type, 0, lanes)
        if k.masks:
            name = f"llvm.masked.load.{type.mangle(lanes)}.p0"
            return k.intrinsic(name, type, lanes, self, self._mask(lanes, count), zeros)
        spare = k.stack(lanes * type.size)
        spare.store(zeros)
        self._copy(spare, type, lanes, count)
        return spare.load(type, lanes)

    def store(self, value: Vec, count: int | Vec | None = None) -> None:
        """Write a scalar or a vector; with `count`, only that many of its first lanes."""
        k, type, lanes = self.k, value.type, len(value)
        if count is None or (isinstance(count, int) and count >= lanes):
            k.emit(f"store {value}, {self}, align {k.alignment(type, lanes)}")
        elif isinstance(count, int) and not (k.masks and count & (count - 1)):
            for start, length in _pieces(count):
                (self + start * type.size).store(value.part(start, length))
        elif k.masks:
            k.procedure(f"llvm.masked.store.{type.mangle(lanes)}.p0", value, self, self._mask(lanes, count))
        else:
            spare = k.stack(lanes * type.size)
            spare.store(value)
            spare._copy(self, type, lanes, count)

    def gather(self, type: Type, indices: Vec) -> Vec:
        """The elements at these indices, by one load each: on many CPUs the gather instructions are no faster."""
        k, lanes = self.k, len(indices)
        result = Vec(k, type, lanes, "poison")
        for lane in range(lanes):
            element = (self + indices.lane(lane).to(i64) * type.size).load(type)
            result = k.value(type, lanes, f"insertelement {result}, {element}, i32 {lane}")
        return result

    def _mask(self, lanes: int, count: int | Vec) -> Vec:
        if isinstance(count, int):
            return self.k.vector(boolean, [lane < count for lane in range(lanes)])
        type = u8 if lanes < 256 else i32
        return self.k.vector(type, range(lanes)) < self.k.index(count).clamp(0, lanes).to(type)

    def _copy(self, target: Ptr, type: Type, lanes: int, count: int | Vec) -> None:
        with self.k.loop(minimum(self.k.index(count), lanes) * type.size, step=type.size) as offset:
            (target + offset).store((self + offset).load(type))

    def prefetch(self, level: int = 2) -> None:
        """Ask for this line in the given level of cache. It is a hint, which no address can make fault."""
        self.k.procedure("llvm.prefetch.p0", self, *(self.k.constant(i32, n) for n in (0, 4 - level, 1)))

    # Atomic operations act on an aligned i64. Those that write also order all memory accesses around them.

    def acquire(self) -> Vec:
        return self.k.value(i64, None, f"load atomic i64, {self} acquire, align 8")

    def release(self, value: int | Vec) -> None:
        self.k.emit(f"store atomic {self.k.index(value)}, {self} release, align 8")

    def fetch_add(self, value: int | Vec) -> Vec:
        return self.k.value(i64, None, f"atomicrmw add {self}, {self.k.index(value)} acq_rel")

    def exchange_if(self, expected: int | Vec, value: int | Vec) -> Vec:
        """Compare and swap; true if it swapped."""
        k = self.k
        pair = k.assign(f"cmpxchg {self}, {k.index(expected)}, {k.index(value)} acq_rel acquire")
        return k.value(boolean, None, f"extractvalue {{i64, i1}} {pair}, 1")


class Cursor(Ptr):
    """A loop's pointer, whose register moves as the body goes. The body must not move it inside a branch."""

    __slots__ = ("_register",)

    def __init__(self, k: Function, base: str, offset: int = 0, register: list[Ptr] | None = None) -> None:
        super().__init__(k, base, offset)
        self._register = register or [Ptr(k, base)]  # holds `base`, as an offset from where the register is now

    def __add__(self, offset: int | Vec) -> Ptr:
        if isinstance(offset, Vec | Symbolic):
            return self._register[0] + self.offset + offset
        return Cursor(self.k, self.base, self.offset + int(offset), self._register)

    def __str__(self) -> str:
        return str(self._register[0] + self.offset)

    def reached(self) -> Ptr:
        if self._register[0].offset + self.offset:
            self._register[0] = self.opaque() + -self.offset
        return self


class _Held(Ptr):
    __slots__ = ("_known", "_plain", "_there")

    def __init__(self, plain: Ptr, there: Callable[[], AbstractContextManager[None]], known: dict[tuple, Vec]) -> None:
        super().__init__(plain.k, plain.base, plain.offset)
        self._plain, self._there, self._known = plain, there, known

    def __add__(self, offset: int | Vec) -> Ptr:
        moved = self._plain + offset
        return moved if isinstance(offset, Vec | Symbolic) else _Held(moved, self._there, self._known)

    def broadcast(self, type: Type, lanes: int) -> Vec:
        return self._once(Ptr.broadcast, type, lanes)

    def load(self, type: Type, lanes: int | None = None, count: int | Vec | None = None) -> Vec:
        return self._once(Ptr.load, type, lanes) if count is None else self._plain.load(type, lanes, count)

    def _once(self, read: Callable[..., Vec], *arguments: Any) -> Vec:
        if (key := (self.offset, read, *arguments)) not in self._known:
            with self._there():
                self._known[key] = read(self._plain, *arguments)
        return self._known[key]
