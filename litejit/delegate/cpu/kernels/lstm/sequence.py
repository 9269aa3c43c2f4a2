"""The loop over time that plain RNNs and float and integer LSTMs share.

Cells are taken a vector at a time, with all their gates together, so that a gate's sums never leave the registers.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from litejit.codegen.dsl import Function, Ptr, Type, Var, Vec, f32
from litejit.codegen.isa import Dot, Isa
from litejit.delegate.aligned import LINE
from litejit.delegate.cpu.kernels.loops import tiles
from litejit.delegate.cpu.steps import Kernel
from litejit.delegate.cpu.storage import restore
from litejit.graph.sizes import ceil_div, power_below, round_up
from litejit.ops.recurrent.parts import CELL, FORGET, INPUT, OUTPUT


def by_block(rows: Sequence[np.ndarray], lanes: int) -> np.ndarray:
    """Arrays whose first axis is the cell, padded with zeros, as [block, array, lane, ...]."""
    stacked = np.zeros((len(rows), round_up(len(rows[0]), lanes), *rows[0].shape[1:]), rows[0].dtype)
    stacked[:, : len(rows[0])] = rows
    return stacked.reshape(len(rows), -1, lanes, *rows[0].shape[1:]).swapaxes(0, 1)


def _transfer(isa: Isa, source: Ptr, before: Type, target: Ptr, after: Type, count: int) -> None:
    lanes = min(isa.lanes, power_below(count))
    with tiles(source.k, count, lanes) as at:
        value = (source + at * before.size).load(before, lanes)
        if before.size == 1:
            value = restore(value, after if after.size == 1 else isa.byte)
        (target + at * after.size).store(value.to(after))


@dataclass(frozen=True)
class Product:
    """`count` matrices times one vector of `depth` inputs, for a block of `lanes` rows of each."""

    dot: Dot
    lanes: int
    count: int
    depth: int
    scaled: bool  # integer sums stand for floats; the inputs' scale lies at `SCALE` from them

    SCALE = -8

    def pack(self, matrices: Sequence[np.ndarray], biases: Sequence[np.ndarray], scales: Sequence[float]) -> np.ndarray:
        """For each block: the biases, the weights in the order in which `sums` reads them, and any scales."""
        dot = self.dot
        weights = by_block([np.pad(matrix, [(0, 0), (0, -self.depth % dot.depth)]) for matrix in matrices], self.lanes)
        weights = weights.reshape(len(weights), self.count * self.lanes, -1, dot.depth).swapaxes(1, 2)
        parts = [by_block(biases, self.lanes).astype(self.result.dtype), weights.astype(dot.weights.dtype)]
        parts += [np.tile(np.array(scales, np.float32), (len(weights), 1))] * self.scaled
        return np.hstack([np.ascontiguousarray(part).reshape(len(weights), -1).view(np.uint8) for part in parts])

    @property
    def result(self) -> Type:
        return f32 if self.scaled else self.dot.accumulator

    def sums(self, k: Function, packed: Ptr, block: Vec, inputs: Ptr) -> list[Vec]:
        dot, lanes, groups = self.dot, self.lanes, ceil_div(self.depth, self.dot.depth)
        bias_size, size = lanes * dot.accumulator.size, lanes * dot.depth * dot.weights.size
        scales_at = self.count * (bias_size + groups * size)
        packed += block * (scales_at + 4 * self.count * self.scaled)
        biases = [(packed + at * bias_size).load(self.result, lanes) for at in range(self.count)]
        sums = [Var(k.constant(dot.accumulator, 0, lanes) if self.scaled else bias) for bias in biases]
        with k.loop(groups) as group:
            x = dot.broadcast(inputs + group * dot.group_size, lanes)
            weights = packed + self.count * bias_size + group * (self.count * size)
            for at, total in enumerate(sums):
                total.value = dot.accumulate(total.value, x, (weights + at * size).load(dot.weights, lanes * dot.depth))
        if not self.scaled:
            return [total.value for total in sums]
        scales = ((packed + scales_at + 4 * at).load(f32) * (inputs + self.SCALE).load(f32) for at in range(self.count))
        return [total.value.to(f32) * scale + bias for total, scale, bias in zip(sums, scales, biases, strict=True)]


@dataclass(frozen=True)
class Form:
    """The sizes and optional parts of one direction of a layer."""

    depths: tuple[int, ...]  # of the input, and of any auxiliary input
    cells: int
    outputs: int
    pitch: int  # the values in a row of the result, which may also hold the other direction's
    gates: tuple[int, ...]  # those that have weights
    peepholes: tuple[int, ...]  # the gates that have one
    diagonal: bool  # the recurrent weights are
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
        counts = *self.multiplied, self.cells, self.cells, self.cells, self.outputs
        return list(accumulate((round_up(4 * count, LINE) + LINE for count in counts), initial=LINE))


@dataclass(frozen=True)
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
        scratch, parameters, peepholes, diagonals, *packed = (k.pointer() for _ in range(5 + len(products)))
        first, stop, batch_stride, steps, step_stride = (k.integer() for _ in range(5))
        *staged, cells, hidden, staged_hidden, projected = (scratch + at for at in form.scratch[:-1])
        output = projected if form.projected else hidden
        with k.loop(stop, first) as sequence:
            working = (output, self.state, form.outputs), (cells, self.cell, form.cells)
            states = [
                (start + sequence * (count * type.size), place, type, count)
                for start, (place, type, count) in zip(kept, working, strict=False)
            ]
            for start, place, type, count in states:
                _transfer(isa, start, type, place, type, count)
            with k.loop(steps) as step:
                row = sequence * batch_stride + step * step_stride
                for x, type, place, depth in zip(inputs, self.sources, staged, form.depths, strict=False):
                    self.stage(isa, x + row * (depth * type.size), type, place, depth)
                if not form.diagonal:
                    self.stage(isa, output, self.state, staged[-1], form.outputs)
                with k.loop(ceil_div(form.cells, isa.lanes)) as block:
                    sums = [product.sums(k, packed[n], block, staged[n]) for n, product in enumerate(products)]
                    if form.diagonal:
                        sums.append(self._diagonal_terms(isa, diagonals, block, output))
                    terms = dict(zip(form.gates, zip(*sums, strict=True), strict=True))
                    self._advance(isa, parameters, terms, block, peepholes, cells, hidden)
                if form.projected:
                    self.stage(isa, hidden, self.state, staged_hidden, form.cells)
                    with k.loop(ceil_div(form.outputs, isa.lanes)) as block:
                        result = self.project(isa, parameters, *projection.sums(k, packed[-1], block, staged_hidden))
                        (projected + block * (isa.lanes * self.state.size)).store(result.to(self.state))
                _transfer(isa, output, self.state, y + row * (form.pitch * self.target.size), self.target, form.outputs)
            for start, place, type, count in states:
                _transfer(isa, place, type, start, type, count)

    def _diagonal_terms(self, isa: Isa, diagonals: Ptr, block: Vec, output: Ptr) -> list[Vec]:
        """For each gate, a block of the last output times that of its diagonal. Both are floats."""
        last, count = (output + block * isa.vector_size).load(f32, isa.lanes), len(self.form.gates)
        return [last * (diagonals + (block * count + at) * isa.vector_size).load(f32, isa.lanes) for at in range(count)]

    def _advance(self, isa: Isa, parameters: Ptr, terms: dict[int, tuple[Vec, ...]], block: Vec, *arrays: Ptr) -> None:
        """Update one block of cells and of hidden values, from the sums of its gates."""
        wide, looking, start = terms[CELL][0].type, self.form.peepholes, block * isa.lanes
        sizes = len(looking) * wide.size, self.cell.size, self.state.size
        peepholes, cells, hidden = (array + start * size for array, size in zip(arrays, sizes, strict=True))
        if not self.form.has_cell:
            hidden.store(self.gate(isa, parameters, CELL, terms[CELL]))
            return

        def gate(index: int, cell: Vec) -> Vec:
            parts = list(terms[index])
            if index in looking:
                parts.append(cell * (peepholes + looking.index(index) * isa.vector_size).load(wide, isa.lanes))
            return self.gate(isa, parameters, index, parts)

        cell = cells.load(self.cell, isa.lanes).to(wide)
        admit = gate(INPUT, cell) if INPUT in terms else None
        cell = self.update(parameters, cell, gate(FORGET, cell), admit, gate(CELL, cell))
        cells.store(cell.to(self.cell))
        hidden.store(self.expose(isa, parameters, cell, gate(OUTPUT, cell)).to(self.state))

    def products(self, isa: Isa) -> list[Product]:
        """With each of the form's `multiplied` vectors, and then that of the projection."""
        form, dot = self.form, self.dot(isa)
        shapes = *((len(form.gates), depth) for depth in form.multiplied), (1, form.cells)
        return [Product(dot, isa.lanes, *shape, self.cell.floating != dot.inputs.floating) for shape in shapes]

    def stage(self, isa: Isa, source: Ptr, type: Type, staged: Ptr, count: int) -> None:
        """Make values into the inputs of a product."""
        _transfer(isa, source, type, staged, self.dot(isa).inputs, count)

    @abstractmethod
    def dot(self, isa: Isa) -> Dot: ...

    @abstractmethod
    def gate(self, isa: Isa, parameters: Ptr, index: int, terms: Sequence[Vec]) -> Vec:
        """From the products with the inputs, with the last output and, given a peephole, with the cell."""

    @abstractmethod
    def update(self, parameters: Ptr, cell: Vec, forget: Vec, admit: Vec | None, candidate: Vec) -> Vec:
        """The next cell. Without an input gate, it admits as much as it forgets."""

    @abstractmethod
    def expose(self, isa: Isa, parameters: Ptr, cell: Vec, gate: Vec) -> Vec:
        """The hidden values."""

    @abstractmethod
    def project(self, isa: Isa, parameters: Ptr, sums: Vec) -> Vec: ...
