"""The calls of one task: a share of a chain's rows, taken in bands that stay in cache."""

from __future__ import annotations

from collections.abc import Iterator

from litejit.codegen.dsl import Function, u8
from litejit.codegen.isa import Isa
from litejit.delegate.aligned import LINE
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.chains import Chain
from litejit.delegate.cpu.demand import Demand, columns_needed
from litejit.delegate.cpu.driver import Region
from litejit.delegate.cpu.steps import Address, Buffer, Call, Kernel, Locator, Step
from litejit.graph import Tensor
from litejit.graph.frozen import frozen
from litejit.graph.sizes import ceil_div, round_up, share

BAND_SHARE = 5 / 16  # of the second-level cache, for all the tensors inside a chain


@frozen
class Slide(Kernel):
    """Move the rows that the next band shares with the last one to the front of their buffer."""

    def emit(self, k: Function, isa: Isa) -> None:
        source, target, size = k.pointer(), k.pointer(), k.integer()
        with k.loop(size, step=isa.vector_size) as offset:
            (target + offset).store((source + offset).load(u8, isa.vector_size))


class _Band:
    """The rows of an inner step's output that a thread holds, in its scratch memory."""

    def __init__(self, step: Step) -> None:
        self.step, self.row_size = step, step.outputs[0].nbytes // step.rows
        self.start = Address(Buffer(region=Region.SCRATCH))
        self.rows, self.size = range(0), 0

    def advance(self, wanted: range) -> tuple[range, list[Call]]:
        """Hold `wanted` from now on. Gives the rows still to compute, and the calls that keep the others."""
        if not wanted:
            return wanted, []
        held, kept = self.rows, range(0)
        if wanted.start in held:
            kept = range(wanted.start, held.stop)
        self.rows = range(wanted.start, max(wanted.stop, kept.stop))
        self.size = max(self.size, len(self.rows) * self.row_size)
        source = self.start + (wanted.start - held.start) * self.row_size
        moves = [Call(Slide(), (source, self.start, len(kept) * self.row_size))] if kept and source.offset else []
        return self.rows[len(kept) :], moves


class Tasks:
    """Makes the tasks of one chain, and lays out the scratch memory that they need."""

    def __init__(self, chain: Chain, context: Context, at: Locator) -> None:
        self._chain, self._context, self._outer = chain, context, at
        self._band_size = max(1, int(BAND_SHARE * context.isa.caches.l2))
        self._bands = {context.home(step.outputs[0]): _Band(step) for step in chain.steps[:-1]}
        self._scratch = {tensor: Buffer(region=Region.SCRATCH) for step in chain.steps for tensor in step.scratch}
        self.calls = [list(self._task(number)) for number in range(chain.tasks)]

    def place(self, offset: int) -> int:
        """Put the bands and the steps' working memory in scratch memory from `offset` on, and give their end."""
        for band in self._bands.values():
            band.start.buffer.offset = offset
            offset += round_up(band.size, LINE) + LINE
        for tensor, buffer in self._scratch.items():
            buffer.offset = offset
            offset += round_up(tensor.nbytes, LINE) + LINE
        return offset

    def _at(self, tensor: Tensor) -> Address:
        if tensor in self._scratch:
            return Address(self._scratch[tensor])
        band = self._bands.get(self._context.home(tensor))
        if band is None:
            return self._outer(tensor)
        return band.start + (self._context.offset(tensor) - band.rows.start * band.row_size)

    def _task(self, number: int) -> Iterator[tuple[Step, Call]]:
        steps, grid = self._chain.steps, self._chain.grid
        unit = steps[-1].units[grid.unit]
        rows = share(range(steps[-1].rows), number // grid.columns, grid.rows, unit)
        own = share(range(steps[-1].columns), number % grid.columns, grid.columns)
        columns = dict(zip(steps, columns_needed(steps, own, self._context), strict=True))
        for band in self._bands.values():
            band.rows = range(0)
        count = min(self._band_count(len(rows)), ceil_div(len(rows), unit))
        for index in range(count):
            yield from self._band(share(rows, index, count, unit), columns)

    def _band_count(self, rows: int) -> int:
        steps, total = self._chain.steps, self._chain.steps[-1].rows
        size = sum(tensor.nbytes for tensor in self._bands) * rows // total
        least = max(ceil_div(step.least_rows * total, step.rows) for step in steps)
        return max(1, min(ceil_div(size, self._band_size), rows // least))

    def _band(self, rows: range, columns: dict[Step, range]) -> Iterator[tuple[Step, Call]]:
        last = self._chain.steps[-1]
        work, demand = [(last, rows)], Demand(self._context)
        demand.add(last, rows)
        for band in reversed(self._bands.values()):
            fresh, moves = band.advance(demand.rows(band.step))
            yield from ((band.step, move) for move in moves)
            demand.add(band.step, fresh)
            if fresh:
                work.append((band.step, fresh))
        for step, step_rows in reversed(work):
            yield from ((step, call) for call in step.calls(step_rows, columns[step], self._at))
