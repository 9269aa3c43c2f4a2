"""A plan: one graph at known shapes, as partitions in running order."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import xxhash

from litejit.delegate.backend import StepInfo
from litejit.delegate.frames import Partition
from litejit.graph import Cut, Graph, Shape, Tensor


@dataclass(frozen=True)
class Request:
    """What a plan computes. Its `repr` is its key in the disk cache."""

    graph: int
    shapes: tuple[Shape, ...]  # of the inputs
    outputs: tuple[int, ...] | None = None  # indices of the tensors to give, if they are not the graph's outputs
    widened: int = 1  # rows to widen the graph to, once it has been specialized for one
    transient: bool = False  # a loop is passing through these shapes
    cut: Cut | None = field(default=None, repr=False)  # the plan is for the rest after this
    depth: int = 0  # how many cuts come before it
    history: str | None = ""  # a digest of the requests before those cuts; None keeps the plan off the disk
    bucket: Graph | None = field(default=None, repr=False)  # the plan is for this, which `passes.masking` made

    @property
    def place(self) -> object:
        """Requests with the same one compete for room in memory and on the disk."""
        return self.graph, self.depth, self.transient, self.bucket is None

    @cached_property
    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(repr(self).encode())

    @property
    def lasting(self) -> bool:
        return self.history is not None and not self.transient


class Route(NamedTuple):
    """The plan runs once for each row of a batch."""

    request: Request
    rows: int = 1


@dataclass(frozen=True, eq=False)
class Plan:
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]  # with a cut, what is handed on to that
    partitions: tuple[Partition, ...]
    cut: Cut | None
    cut_steps: tuple[StepInfo, ...]  # one for each of its nodes
    shapes: dict[int, Shape]  # of the tensors that it makes, by index
    stateful: bool
    updates: frozenset[str]  # the names of the resource variables that it may write to

    @property
    def repeats(self) -> bool:
        """Whether its rows are independent, and one frame makes all the outputs of any number of them."""
        made = len(self.partitions) == 1 and Counter(self.partitions[0].outputs) == Counter(self.outputs)
        return made and not self.cut and not self.stateful

    @property
    def steps(self) -> list[StepInfo]:
        return [*(step for part in self.partitions for step in part.executable.steps), *self.cut_steps]

    @property
    def uncompiled(self) -> list[StepInfo]:
        """The steps that run on the reference."""
        left = (step for part in self.partitions if not part.compiled for step in part.executable.steps)
        return [*left, *self.cut_steps[: len(self.cut.sizing.nodes) if self.cut else 0]]
