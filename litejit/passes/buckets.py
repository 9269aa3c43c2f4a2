"""Which bucket serves a new length. Planning a length takes several times as long as running it, so few are planned.

Every bucket gives the same bits as a length's own plan, so the choice may depend on the lengths that came before.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Protocol

from litejit.graph import Graph, Node, Shape
from litejit.graph.sizes import power_above, round_up
from litejit.ops.checks import require
from litejit.passes.masking import Bucket, Placement

Shapes = tuple[Shape, ...]
Axis = tuple[int, int]  # an input's position, and one of its axes

PLANNING = 10_000_000  # about what it takes to plan one node, in the units of `Operator.work`
# A call may spend on padding this share of its own work, and this share of what a tighter bucket would take to plan.
OWN_SHARE, PLANNING_SHARE = 1 / 4, 1 / 16
FIRST_GUESS = 1 / 8  # at what a padded position costs beside a true one
FINEST = 64  # a bucket's length is a multiple of at least this part of the next power of two
KEPT = 12
STEADY_CALLS, RECENT_CALLS = 16, 256  # shapes are in steady use if they make up so many of the last calls
MOST_REFUSED, MOST_UNFIT = 16, 2  # after so many failures, no more buckets are tried


class Backend(Protocol):
    def refusal(self, node: Node) -> str | None: ...

    def rounding(self, graph: Graph, node: Node, axes: Sequence[int]) -> Callable[[Node], Hashable] | None: ...


class Buckets:
    """Those of one graph, which `specialize` gives at any shapes, and which has run at the shapes `first`."""

    def __init__(self, specialize: Callable[[Shapes], Graph], first: Shapes, backend: Backend) -> None:
        self._specialize, self._backend = specialize, backend
        self._recent: deque[int] = deque(maxlen=RECENT_CALLS)  # the hashes of the shapes that ran last
        self._longest, self._sample = first, specialize(first)
        self._work = max(sum(node.op.work(node) for node in self._sample.nodes) / max(_elements(first), 1), 1)
        # The inputs' axes that have varied. Those that have always been equal have the same number.
        self._first, self._open = first, dict[Axis, int]()
        self._buckets: dict[Bucket, float] = {}  # each with what `plan` gave; the one used last comes last
        self._refused: set[Shapes] = set()  # capacities at which no bucket could be made
        self._unfit = 0  # how many of those the model itself takes

    def is_steady(self, shapes: Shapes) -> bool:
        """Count one more call at these shapes, and say whether they now deserve a plan of their own."""
        self._recent.append(key := hash(shapes))
        return self._recent.count(key) > STEADY_CALLS

    def place(self, shapes: Shapes, plan: Callable[[Graph], float]) -> Placement | None:
        """None if these shapes, which have the ranks of the first, need a plan of their own.

        `plan` compiles a new bucket's graph, and gives the share of its time that does not follow the true length.
        """
        self._note(shapes)
        if not self._open or not all(map(all, shapes)):
            return None
        near = [bucket for bucket, share in self._buckets.items() if self._is_near(bucket.shapes, share, shapes)]
        for bucket in sorted(near, key=lambda bucket: _elements(bucket.shapes)) or self._make(shapes, plan):
            with suppress(ValueError):
                self._buckets[bucket] = self._buckets.pop(bucket)
                return bucket.place(shapes)
        return None

    def _note(self, shapes: Shapes) -> None:
        """Buckets that were made before an axis varied, or before two differed, are of no more use."""
        groups: dict[Hashable, int] = {}
        found = {
            (at, axis): groups.setdefault((self._open.get((at, axis)), first, size), len(groups))
            for at, pair in enumerate(zip(self._first, shapes, strict=True))
            for axis, (first, size) in enumerate(zip(*pair, strict=True))
            if size != first or (at, axis) in self._open
        }
        if found != self._open:
            self._open, self._buckets = found, {}
        self._longest = tuple(tuple(map(max, *pair)) for pair in zip(shapes, self._longest, strict=True))

    def _is_near(self, capacity: Shapes, share: float, shapes: Shapes) -> bool:
        planning, elements = PLANNING * len(self._sample.nodes), _elements(shapes)
        spare = min(OWN_SHARE * self._work * elements + PLANNING_SHARE * planning, 2 * planning)
        holds = all(a <= b for pair in zip(shapes, capacity, strict=True) for a, b in zip(*pair, strict=True))
        return holds and share * self._work * (_elements(capacity) - elements) <= spare

    def _make(self, shapes: Shapes, plan: Callable[[Graph], float]) -> list[Bucket]:
        """The longest that is near enough and that the model takes, if it can be made."""
        share = next(reversed(self._buckets.values()), FIRST_GUESS)
        for capacity in self._capacities(shapes) if self._unfit < MOST_UNFIT else ():
            tried = capacity in self._refused or any(bucket.shapes == capacity for bucket in self._buckets)
            if tried or len(self._refused) >= MOST_REFUSED or not self._is_near(capacity, share, shapes):
                continue
            try:
                graph = self._specialize(capacity)
            except ValueError:
                self._refused.add(capacity)
                continue
            try:
                bucket = Bucket(graph, self._sample_for(capacity), self._backend.rounding)
                require(not any(map(self._backend.refusal, bucket.compiled)), "a node runs on its reference")
                self._buckets = dict([*self._buckets.items(), (bucket, plan(bucket.graph))][-KEPT:])
            except ValueError:
                self._refused.add(capacity)
                self._unfit += 1
                break
            return [bucket]
        return []

    def _capacities(self, shapes: Shapes) -> Iterator[Shapes]:
        """From four times the longest so far, at most, down to the shapes themselves.

        A model may have a greatest length, or take only multiples of some number, which then divides those that ran.
        """
        units = {(at, axis): math.gcd(self._first[at][axis], shapes[at][axis]) for at, axis in self._open}
        for base, halvings in (self._longest, range(2)), (shapes, range(FINEST.bit_length() + 1)):
            for n in halvings:
                rounded = {(at, axis): _rounded(base[at][axis], n) for at, axis in self._open}
                yield _resized(base, rounded)
                yield _resized(base, {axis: round_up(size, units[axis]) for axis, size in rounded.items()})
        yield shapes

    def _sample_for(self, capacity: Shapes) -> Graph:
        """It must be far from the bucket, so that every size that follows the length differs, and tell axes apart."""
        ratios = (self._sample.inputs[at].shape[axis] / capacity[at][axis] for at, axis in self._open)
        if any(self._open.values()) or any(3 / 4 < ratio < 4 / 3 for ratio in ratios):
            with suppress(ValueError):
                sizes = {(at, axis): capacity[at][axis] * (4 - n) // 8 for (at, axis), n in self._open.items()}
                return self._specialize(_resized(capacity, sizes))
        return self._sample


def _rounded(size: int, halvings: int) -> int:
    """Up to a multiple of twice the next power of two, halved so many times."""
    return round_up(size, max(2 * power_above(size) >> halvings, 1))


def _resized(shapes: Shapes, sizes: Mapping[Axis, int]) -> Shapes:
    return tuple(
        tuple(sizes.get((at, axis), size) for axis, size in enumerate(shape)) for at, shape in enumerate(shapes)
    )


def _elements(shapes: Sequence[Shape]) -> int:
    return sum(map(math.prod, shapes))
