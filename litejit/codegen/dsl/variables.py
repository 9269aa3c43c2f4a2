"""Values that change across branches and loops."""

from __future__ import annotations

from litejit.codegen.dsl.values import Gap, Vec


class Var:
    """A value that changes across branches and loops. It ends up in a register.

    Most of a tile's code would be loads and stores of its sums, which LLVM only parses to remove. So the last value is
    remembered until paths join, and a store is written only once a load may follow it.
    """

    def __init__(self, initial: Vec) -> None:
        self._first, self.lanes = initial, len(initial)
        self._slot, self._known, self._joins = "", initial, initial.k.joins
        self._loops = tuple(initial.k.loops)  # in each iteration of these it starts afresh
        self._stores: dict[int, tuple[Gap, Vec]] = {}  # not yet written: the last of each block
        self.value = initial

    @property
    def value(self) -> Vec:
        first, k = self._first, self._first.k
        if self._joins != k.joins:
            self.write_stores()
            for loop in k.loops:
                if loop not in self._loops:
                    loop.carried.append(self)
            self._known, self._joins = k.value(first.type, first.lanes, f"load {first.spelling}, {self._slot}"), k.joins
        return self._known

    @value.setter
    def value(self, value: Vec | float) -> None:
        k = self._first.k
        self._known, self._joins = self._first.like(value), k.joins
        self._stores[k.blocks] = k.gap(), self._known

    def write_stores(self) -> None:
        self._slot = self._slot or f"ptr {self._first.k.allocate(self._first.spelling)}"
        for (lines, place), value in self._stores.values():
            lines[place] = f"store {value}, {self._slot}"
        self._stores.clear()


class Loop:
    """One whose body is being written."""

    def __init__(self) -> None:
        self.carried: list[Var] = []  # those that an iteration loads, and so may take from the one before
