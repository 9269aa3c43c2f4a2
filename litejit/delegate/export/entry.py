"""The functions that an export offers to C, which are thin layers over the driver.

The caller's arena holds the program's, then a tag that `reset` leaves, then the driver's table of inputs and outputs,
then the variables.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import xxhash

from litejit.codegen.dsl import Function, Ptr, u8, u64
from litejit.codegen.dsl.machine import Constant, pointer_size
from litejit.delegate.aligned import LINE
from litejit.delegate.cpu import driver
from litejit.delegate.export.targets import Target
from litejit.graph import Graph, Tensor, initial_value
from litejit.graph.sizes import round_up

UNSUPPORTED_CPU, NOT_RESET = -2, -3  # statuses; the driver's own are others


class Entry:
    def __init__(
        self, name: str, graph: Graph, part: Graph, rows: int, model: Constant, arena_size: int, target: Target
    ) -> None:
        self._name, self._graph, self._rows, self._isa = name, graph, rows, target.isa
        self._pointer_size = pointer_size(target.triple)
        self._io = (*part.inputs, *part.outputs)
        self._tag_offset = round_up(arena_size, LINE)
        self._table = self._tag_offset + LINE
        variables = list(dict.fromkeys(tensor for tensor in (*part.inputs, *graph.outputs) if tensor.variable))
        sizes = [8 * (driver.Io.TENSORS + len(self._io)), *(tensor.nbytes for tensor in variables)]
        *offsets, end = accumulate((round_up(size, LINE) for size in sizes), initial=self._table)
        self._variables = dict(zip(variables, offsets[1:], strict=True))
        self.arena_size = end + LINE  # which leaves room to align it
        self._tag = xxhash.xxh3_64_intdigest(f"{name} {end}".encode())
        self.constants: list[Constant] = []
        self.functions = [self._run(model), self._reset(), self._serve()]

    def _run(self, model: Constant) -> Function:
        k = self._isa.function(f"{self._name}_run", 4)
        memory, inputs, outputs, pool = k.parameters
        arena, results = _aligned(memory), self._addresses(outputs, self._graph.outputs)
        with k.when((arena + self._tag_offset).load(u64).differs(self._tag)):
            k.leave(NOT_RESET)
        places = dict(results) | dict(self._addresses(inputs, self._graph.inputs))
        places |= {tensor: arena + offset for tensor, offset in self._variables.items()}
        table = arena + self._table
        driver.write_io(table, self._rows, [places[tensor] for tensor in self._io])
        status = k.call(driver.RUN, Ptr(k, f"@{model.name}"), arena, table, pool)
        # No kernel writes an output that is a constant, an input, a variable or the same as another output.
        for tensor, target in results:
            size = tensor.nbytes * self._rows
            if tensor.constant:
                self._copy(self._constant(k, tensor.value.tobytes() * self._rows), target, size)
            elif places[tensor] is not target:
                self._copy(places[tensor], target, size)
        k.leave(status)
        return k

    def _reset(self) -> Function:
        k = self._isa.function(f"{self._name}_reset")
        arena = _aligned(k.parameters[0])
        (arena + self._tag_offset).store(k.constant(u64, self._tag))
        for tensor, offset in self._variables.items():
            self._copy(self._constant(k, initial_value(tensor).tobytes()), arena + offset, tensor.nbytes)
        return k

    def _serve(self) -> Function:
        k = Function(f"{self._name}_serve")
        k.call(driver.SERVE, k.parameters[0])
        return k

    def _addresses(self, array: Ptr, tensors: Sequence[Tensor]) -> list[tuple[Tensor, Ptr]]:
        return [(tensor, (array + self._pointer_size * index).pointer()) for index, tensor in enumerate(tensors)]

    def _constant(self, k: Function, content: bytes) -> Ptr:
        self.constants.append(Constant(f"litejit_constant_{len(self.constants)}", content))
        return Ptr(k, f"@{self.constants[-1].name}")

    def _copy(self, source: Ptr, target: Ptr, size: int) -> None:
        step = self._isa.vector_size
        rest = size % step
        with source.k.loop(size - rest, step=step) as offset:
            (target + offset).store((source + offset).load(u8, step))
        if rest:
            (target + (size - rest)).store((source + (size - rest)).load(u8, step, rest), rest)


def _aligned(memory: Ptr) -> Ptr:
    return memory + (-memory.address & LINE - 1)
