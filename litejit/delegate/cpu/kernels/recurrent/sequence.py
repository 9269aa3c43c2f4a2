"""The loop over time that plain RNNs and float and integer LSTMs share.

Cells are taken a vector at a time, with all their gates together, so that a gate's sums never leave the registers.
Only a layer normalization, which needs all of a gate's sums at once, takes further passes.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import NamedTuple

from litejit.codegen.dsl import Function, Ptr, Type, Vec, f32, i32
from litejit.codegen.isa import Dot, Isa
from litejit.delegate.aligned import LINE
from litejit.delegate.cpu.kernels.recurrent.products import Gemv, transfer
from litejit.delegate.cpu.steps import Kernel
from litejit.graph.frozen import frozen
from litejit.graph.sizes import ceil_div, round_up
from litejit.ops.recurrent.parts import CELL, FORGET, INPUT, OUTPUT


@frozen
class Form:
    """The sizes and optional parts of one direction of a layer."""

    depths: tuple[int, ...]  # of the input, and of any auxiliary input
    cells: int
    outputs: int
    pitch: int  # the values in a row of the result, which may also hold the other direction's
    gates: tuple[int, ...]  # those that have weights
    peepholes: tuple[int, ...]  # the gates that have one
    diagonal: bool  # the recurrent weights are
    normalized: bool
    projected: bool

    @property
    def has_cell(self) -> bool:
        """A plain RNN has none: its one gate is its output."""
        return FORGET in self.gates

    @property
    def multiplied(self) -> tuple[int, ...]:
        """The lengths of the vectors that each gate has a matrix for: the inputs, and then the last output."""
        return self.depths if self.diagonal else (*self.depths, self.outputs)

    @property
    def macs(self) -> int:
        """For one step of one sequence."""
        return self.cells * (len(self.gates) * sum(self.multiplied) + self.outputs * self.projected)

    @property
    def scratch(self) -> list[int]:
        """Where the working vectors of one sequence start, each with room before it for a scale, and where they end."""
        totals = [self.cells] * len(self.gates) * self.normalized
        counts = self.cells, self.cells, self.cells, self.outputs, *self.multiplied, *totals
        return list(accumulate((round_up(4 * count, LINE) + LINE for count in counts), initial=LINE))


class Places(NamedTuple):
    """The constants and working vectors from which the gates make the next cell and the hidden values."""

    parameters: Ptr
    peepholes: Ptr  # [block, gate that has one, lane]
    norms: Ptr  # [block, gate, gain or bias, lane]
    cells: Ptr
    hidden: Ptr
    totals: dict[int, Ptr]  # by gate, the sums that are to be normalized


Normalizer = Callable[[Vec, Vec, Vec], Vec]  # from a block of a gate's sums, its gains and its biases


@frozen
class Lstm(Kernel):
    """Subclasses give the arithmetic, on 32-bit lanes; `parameters` points at whatever numbers they need."""

    form: Form
    sources: tuple[Type, ...]
    target: Type
    state: Type  # of the output state, and of the hidden values
    cell: Type

    def emit(self, k: Function, isa: Isa) -> None:
        form, (*products, projection) = self.form, self.products(isa)
        *inputs, y = (k.pointer() for _ in range(len(form.depths) + 1))
        kept = [k.pointer() for _ in range(1 + form.has_cell)]
        scratch, parameters, peepholes, norms, diagonals, *packed = (k.pointer() for _ in range(6 + len(products)))
        first, stop, batch_stride, steps, step_stride = (k.integer() for _ in range(5))
        cells, hidden, staged_hidden, projected, *others = (scratch + at for at in form.scratch[:-1])
        staged, totals = others[: len(products)], dict(zip(form.gates, others[len(products) :], strict=False))
        places = Places(parameters, peepholes, norms, cells, hidden, totals)
        output = projected if form.projected else hidden
        with k.loop(stop, first) as sequence:
            working = (output, self.state, form.outputs), (cells, self.cell, form.cells)
            states = [
                (start + sequence * (count * type.size), place, type, count)
                for start, (place, type, count) in zip(kept, working, strict=False)
            ]
            for start, place, type, count in states:
                transfer(isa, start, type, place, type, count)
            with k.loop(steps) as step:
                row = sequence * batch_stride + step * step_stride
                for x, type, place, depth in zip(inputs, self.sources, staged, form.depths, strict=False):
                    self.stage(isa, x + row * (depth * type.size), type, place, depth)
                if not form.diagonal:
                    self.stage(isa, output, self.state, staged[-1], form.outputs)
                with self._blocks(k, isa) as block:
                    sums = [product.sums(k, packed[n], block, staged[n]) for n, product in enumerate(products)]
                    if form.diagonal:
                        sums.append(self._diagonal_terms(isa, diagonals, block, output))
                    terms = dict(zip(form.gates, zip(*sums, strict=True), strict=True))
                    self._take_terms(isa, places, block, terms)
                if form.normalized:
                    self._normalized_step(k, isa, places)
                if form.projected:
                    self.stage(isa, hidden, self.state, staged_hidden, form.cells)
                    with k.loop(ceil_div(form.outputs, isa.lanes)) as block:
                        result = self.project(isa, parameters, *projection.sums(k, packed[-1], block, staged_hidden))
                        (projected + block * (isa.lanes * self.state.size)).store(result.to(self.state))
                transfer(isa, output, self.state, y + row * (form.pitch * self.target.size), self.target, form.outputs)
            for start, place, type, count in states:
                transfer(isa, place, type, start, type, count)

    def _diagonal_terms(self, isa: Isa, diagonals: Ptr, block: Vec, output: Ptr) -> list[Vec]:
        """For each gate, a block of the last output times that of its diagonal. Both are floats."""
        last, count = (output + block * isa.vector_size).load(f32, isa.lanes), len(self.form.gates)
        return [last * (diagonals + (block * count + at) * isa.vector_size).load(f32, isa.lanes) for at in range(count)]

    @contextmanager
    def _blocks(self, k: Function, isa: Isa) -> Iterator[Vec]:
        with k.loop(ceil_div(self.form.cells, isa.lanes)) as block:
            yield block

    def _take_terms(self, isa: Isa, at: Places, block: Vec, terms: dict[int, tuple[Vec, ...]]) -> None:
        """From a block of each gate's products to the next cell and hidden values, or else to sums to normalize."""
        totals = {index: self.total(isa, at.parameters, index, products) for index, products in terms.items()}
        if not self.form.has_cell:
            (at.hidden + block * isa.vector_size).store(self.squash(at.parameters, CELL, totals[CELL]))
            return
        cell = self._cell(isa, at, block)
        totals |= {
            index: self._peephole(isa, at, block, index, totals[index], cell) for index in totals if index != OUTPUT
        }
        if self.form.normalized:
            for index, total in totals.items():
                (at.totals[index] + block * isa.vector_size).store(total)
        else:
            cell = self._store_cell(isa, at, block, cell, totals)
            self._store_hidden(isa, at, block, cell, self._peephole(isa, at, block, OUTPUT, totals[OUTPUT], cell))

    def _normalized_step(self, k: Function, isa: Isa, at: Places) -> None:
        """The output gate's turn comes last, since its peephole looks at the new cell."""

        def normalizer(index: int) -> Callable[[Vec], Vec]:
            apply, gates = self.normalizer(isa, at.parameters, index, at.totals[index]), self.form.gates

            def of_block(block: Vec) -> Vec:
                gains = at.norms + (block * len(gates) + gates.index(index)) * (2 * isa.vector_size)
                places = at.totals[index] + block * isa.vector_size, gains, gains + isa.vector_size
                return apply(*(place.load(self.wide, isa.lanes) for place in places))

            return of_block

        inner = {index: normalizer(index) for index in self.form.gates if index != OUTPUT}
        with self._blocks(k, isa) as block:
            totals = {index: normalized(block) for index, normalized in inner.items()}
            cell = self._store_cell(isa, at, block, self._cell(isa, at, block), totals)
            last = at.totals[OUTPUT] + block * isa.vector_size
            last.store(self._peephole(isa, at, block, OUTPUT, last.load(self.wide, isa.lanes), cell))
        outer = normalizer(OUTPUT)
        with self._blocks(k, isa) as block:
            self._store_hidden(isa, at, block, self._cell(isa, at, block), outer(block))

    def _cell(self, isa: Isa, at: Places, block: Vec) -> Vec:
        return (at.cells + block * (isa.lanes * self.cell.size)).load(self.cell, isa.lanes).to(self.wide)

    def _peephole(self, isa: Isa, at: Places, block: Vec, index: int, total: Vec, cell: Vec) -> Vec:
        """A gate's sum with what any peephole adds to it."""
        gates = self.form.peepholes
        if index not in gates:
            return total
        weights = at.peepholes + (block * len(gates) + gates.index(index)) * isa.vector_size
        return self.add_peephole(isa, at.parameters, index, total, cell * weights.load(self.wide, isa.lanes))

    def _store_cell(self, isa: Isa, at: Places, block: Vec, cell: Vec, totals: dict[int, Vec]) -> Vec:
        gates = {index: self.squash(at.parameters, index, total) for index, total in totals.items() if index != OUTPUT}
        cell = self.update(at.parameters, cell, gates[FORGET], gates.get(INPUT), gates[CELL])
        (at.cells + block * (isa.lanes * self.cell.size)).store(cell.to(self.cell))
        return cell

    def _store_hidden(self, isa: Isa, at: Places, block: Vec, cell: Vec, total: Vec) -> None:
        hidden = self.expose(isa, at.parameters, cell, self.squash(at.parameters, OUTPUT, total))
        (at.hidden + block * (isa.lanes * self.state.size)).store(hidden.to(self.state))

    @property
    def wide(self) -> Type:
        """That of the lanes in which it computes."""
        return f32 if self.cell.floating else i32

    def products(self, isa: Isa) -> list[Gemv]:
        """With each of the form's `multiplied` vectors, and then that of the projection."""
        form, dot = self.form, self.dot(isa)
        shapes = *((len(form.gates), depth) for depth in form.multiplied), (1, form.cells)
        return [Gemv(dot, isa.lanes, *shape, self.cell.floating != dot.inputs.floating) for shape in shapes]

    def stage(self, isa: Isa, source: Ptr, type: Type, staged: Ptr, count: int) -> None:
        """Make values into the inputs of a product."""
        transfer(isa, source, type, staged, self.dot(isa).inputs, count)

    @abstractmethod
    def dot(self, isa: Isa) -> Dot: ...

    @abstractmethod
    def total(self, isa: Isa, parameters: Ptr, index: int, terms: Sequence[Vec]) -> Vec:
        """A gate's sum, from its products with the inputs and with the last output."""

    @abstractmethod
    def add_peephole(self, isa: Isa, parameters: Ptr, index: int, total: Vec, term: Vec) -> Vec: ...

    @abstractmethod
    def normalizer(self, isa: Isa, parameters: Ptr, index: int, totals: Ptr) -> Normalizer:
        """Take the mean and the variance of a gate's sums."""

    @abstractmethod
    def squash(self, parameters: Ptr, index: int, total: Vec) -> Vec:
        """A gate's activation."""

    @abstractmethod
    def update(self, parameters: Ptr, cell: Vec, forget: Vec, admit: Vec | None, candidate: Vec) -> Vec:
        """The next cell. Without an input gate, it admits as much as it forgets."""

    @abstractmethod
    def expose(self, isa: Isa, parameters: Ptr, cell: Vec, gate: Vec) -> Vec:
        """The hidden values."""

    @abstractmethod
    def project(self, isa: Isa, parameters: Ptr, sums: Vec) -> Vec: ...
