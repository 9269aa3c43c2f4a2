"""The nested loops of a `Walk`, which move through the inputs and the packed weights together."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from litejit.codegen.dsl import Ptr, Vec
from litejit.delegate.cpu.kernels.matmul.layer import Walk


class PackedSteps(NamedTuple):
    """Weights in memory: steps of `size` bytes that follow one another."""

    start: Ptr
    size: int
    gap: int = 0  # bytes after each round of the walk's outermost loop

    def moved(self, offset: int | Vec) -> PackedSteps:
        return self._replace(start=self.start + offset)


@contextmanager
def indexed_loops(
    loops: Walk, inputs: Ptr, weights: Sequence[PackedSteps], steps: int
) -> Iterator[tuple[Ptr, Sequence[PackedSteps], list[int | Vec]]]:
    """Yields the inputs and the weights of each innermost round, which takes so many steps, and each loop's index."""
    rounds, indices = math.prod(count for count, _ in loops), []
    with ExitStack() as stack:
        for count, stride in loops:
            rounds //= count
            index: int | Vec = stack.enter_context(inputs.k.loop(count)) if count > 1 else 0
            inputs += index * stride
            weights = [PackedSteps(x.start + index * (rounds * steps * x.size + x.gap), x.size) for x in weights]
            indices.append(index)
        yield inputs, weights, indices


@contextmanager
def pointer_loops(
    loops: Walk, inputs: Ptr, weights: Sequence[PackedSteps], steps: int
) -> Iterator[tuple[Ptr, Sequence[PackedSteps], list[int | Vec]]]:
    """The same by moving the pointers. LLVM would spend a fifth of its time on getting there from indices."""
    with ExitStack() as stack:
        for depth, (count, stride) in enumerate(loops, 1):
            rounds = math.prod(count for count, _ in loops[depth:])
            walks = [(place.start, rounds * steps * place.size + place.gap) for place in weights]
            *starts, inputs = stack.enter_context(inputs.k.cursors(count, *walks, (inputs, stride)))
            weights = [PackedSteps(start, place.size) for place, start in zip(weights, starts, strict=True)]
        yield inputs, weights, []
