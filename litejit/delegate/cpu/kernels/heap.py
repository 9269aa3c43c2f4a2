"""A binary heap of i64 keys in generated code, with the least at its root."""

from __future__ import annotations

from litejit.codegen.dsl import Ptr, Var, Vec, i64, minimum
from litejit.graph.frozen import frozen

LOWEST, HIGHEST = -(2**63), 2**63 - 1


@frozen
class Heap:
    """Entries count from 1, and the one after the last holds `HIGHEST`, so that no child is missing."""

    memory: Ptr  # with room for `size` + 2 keys
    size: Vec

    def entry(self, number: int | Vec) -> Ptr:
        return self.memory + number * 8

    @property
    def root(self) -> Vec:
        return self.entry(1).load(i64)

    def arrange(self) -> None:
        """Make a heap of entries that are in any order."""
        self.entry(self.size + 1).store(self.size.like(HIGHEST))
        parents = self.size >> 1
        with self.size.k.loop(parents) as done:
            self.replace(self.entry(parents - done).load(i64), parents - done)

    def replace(self, key: int | Vec, entry: int | Vec = 1) -> None:
        """Put a key in the place of an entry, and let it sink."""
        k = self.size.k
        key, parent = k.index(key), Var(k.index(entry))
        with k.forever() as leave_if:
            child = parent.value * 2
            leave_if(child > self.size)
            left, right = self.entry(child).load(i64), self.entry(child + 1).load(i64)
            leave_if(key <= minimum(left, right))
            self.entry(parent.value).store(minimum(left, right))
            parent.value = child + (right < left).to(i64)
        self.entry(parent.value).store(key)
