"""The least and the greatest of some floats, with zero among them, as quantizing needs them.

The greatest bits of the floats are their greatest if they are read as signed, and their least if unsigned. Infinities
and NaNs lie beyond all others.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce

from litejit.codegen.dsl import Function, Ptr, Var, Vec, concat, i32, i64, maximum, u32
from litejit.codegen.isa import Isa
from litejit.delegate.cpu.steps import Call, Kernel, Locator, Step
from litejit.graph.frozen import frozen

TYPES = u32, i32  # in which the least and the greatest are found


class Extremes:
    """By lane."""

    def __init__(self, k: Function, lanes: int) -> None:
        self._bits = Var(k.constant(u32, 2**31, lanes)), Var(k.constant(i32, 0, lanes))

    @property
    def bits(self) -> list[Vec]:
        return [extreme.value for extreme in self._bits]

    def add(self, vectors: Sequence[Vec]) -> None:
        for extreme, type in zip(self._bits, TYPES, strict=True):
            extreme.value = maximum(extreme.value, reduce(maximum, (vector.view(type) for vector in vectors)))

    def merge_into(self, pair: Ptr) -> None:
        """Widen two floats that all threads share. Few calls have to, so the others only read them."""
        k, bits = pair.k, self.bits
        low, high = (own > (pair + 4 * n).load(own.type) for n, own in enumerate(bits))
        with k.when((low | high).any()):
            found = [own.reduce(maximum) for own in bits]
            with k.forever() as leave_if:
                old = pair.acquire()
                halves = [maximum(own, old.view(own.type).lane(n)).to(u32).splat(1) for n, own in enumerate(found)]
                leave_if(pair.exchange_if(old, concat(halves).view(i64).lane(0)))


@frozen
class ClearPairs(Kernel):
    def emit(self, k: Function, isa: Isa) -> None:
        pairs, count = k.pointer(), k.integer()
        with k.loop(count) as number:
            (pairs + 8 * number).store(k.constant(i64, 0))


class ClearStep(Step):
    """Comes before steps that merge into `extremes`."""

    label = "clear the extremes"

    def __init__(self, steps: Sequence[Step]) -> None:
        self.nodes, self.inputs, self.cycles = steps[0].nodes, (), 10 * len(steps)
        self.outputs = tuple(step.extremes for step in steps if step.extremes)

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        return (Call(ClearPairs(), (at(tensor), tensor.shape[0])) for tensor in self.outputs)
