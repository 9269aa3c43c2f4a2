"""Rows in batches, whose statistics lie side by side in vectors, so that short rows share the work on them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from litejit.codegen.dsl import Vec, i32, minimum
from litejit.codegen.isa import Isa
from litejit.graph.frozen import frozen

BATCH = 32  # rows. The work on a statistic is one long chain, so it pays to have several vectors of it at once.
FEW = 4  # rows, for which narrow statistics take half the time to compile

Combine = Callable[[Vec, Vec], Vec]
Kept = Callable[[Vec], Vec]  # from a row of a batch to its lane of a statistic


def reduce_each(vectors: Sequence[Vec], combine: Combine) -> Vec:
    """The vectors, taken end to end, are as many equal runs as each has lanes. Gives a lane for each run.

    Runs are combined by halves, in the order of `Vec.reduce`.
    """
    lanes = len(vectors[0])
    while half := len(vectors) // 2:
        picks = [[lane for lane in range(2 * lanes) if lane & half == upper] for upper in (0, half)]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [combine(a.shuffle(picks[0], b), a.shuffle(picks[1], b)) for a, b in pairs]
    return vectors[0]


@frozen
class Batch:
    """A statistic has `width` lanes, of which those past `count` hold anything."""

    first: Vec
    count: Vec
    lanes: int  # of a vector
    width: int = BATCH

    def reduce(self, partial: Callable[[Vec], Vec], combine: Combine) -> Vec:
        """Lane i of the result combines all the lanes of `partial(i)`."""
        return self.reduce_several(lambda row: [partial(row)], [combine])[0]

    def reduce_several(self, partials: Callable[[Vec], Sequence[Vec]], combines: Sequence[Combine]) -> list[Vec]:
        with self.count.k.loop(self.count) as row:
            finishes = [self._put(row, *pair) for pair in zip(partials(row), combines, strict=True)]
        return [finish() for finish in finishes]

    def _put(self, row: Vec, value: Vec, combine: Combine) -> Callable[[], Vec]:
        while (half := len(value) // 2) >= min(self.lanes, self.width):
            value = combine(value.part(0, half), value.part(half, half))
        wide = value if value.type.size >= 4 else value.to(i32)  # for quicker shuffles
        size = self.width * wide.type.size
        table = row.k.stack(len(wide) * size)
        (table + row * (len(wide) * wide.type.size)).store(wide)
        places = [table + at * size for at in range(len(wide))]
        return lambda: reduce_each([at.load(wide.type, self.width) for at in places], combine).to(value.type)

    def keep(self, values: Vec) -> Kept:
        table = values.k.stack(self.width * values.type.size)
        table.store(values)
        return lambda row: (table + row * values.type.size).load(values.type)


def batches(rows: Vec, isa: Isa, size: int | Vec = BATCH) -> Iterator[Batch]:
    """A fixed size is a power of two, and one that is known only at run time is at most `BATCH`."""
    with rows.k.loop(rows, step=size) as first:
        yield Batch(first, minimum(rows - first, size), isa.lanes, size if isinstance(size, int) else BATCH)
