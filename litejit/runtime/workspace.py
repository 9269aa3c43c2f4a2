"""Workspaces: the buffers and arenas with which one caller runs a plan."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from litejit.delegate import aligned
from litejit.delegate.cpu.program import Program
from litejit.graph import Shape, Tensor
from litejit.graph.limits import MAX_ARENA_BYTES
from litejit.runtime.plan import Compiled, Plan, Reference

if TYPE_CHECKING:
    from litejit.ops import Runner

# Up to this many bytes of inputs and outputs, copying them is quicker than binding the caller's arrays.
_COPY_LIMIT = 1 << 17
# Python handles Ctrl-C only between native calls, so a large batch goes in pieces of about a tenth of a second.
_WORK_PER_CALL = 1 << 32  # multiply-adds
_BYTE_WORK = 8  # and how many of them take about as long as moving a byte


class Workspace:
    """Fill `inputs`, call `run`, read `outputs`. One run covers `rows` runs of the plan."""

    inputs: list[np.ndarray]
    outputs: list[np.ndarray]

    def __init__(self, plan: Plan, rows: int) -> None:
        self.plan = plan
        self.rows = rows
        self.copies = True  # whether `call` goes through `inputs` and `outputs`

    def run(self) -> None:
        raise NotImplementedError

    def profile(self) -> list[float]:
        """Run, and give the seconds that each step of each stage took."""
        raise NotImplementedError

    def call(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Run on arrays of the inputs' shapes and types, and give outputs that the caller owns."""
        self.fill(arrays)
        self.run()
        return [output.copy() for output in self.outputs]

    def fill(self, arrays: Sequence[np.ndarray]) -> None:
        for position, buffer in enumerate(self.inputs):
            buffer[...] = arrays[position]

    def take_inputs(self, arrays: list[np.ndarray]) -> None:
        """Make these contiguous arrays the inputs. Only a workspace that does not copy can."""
        raise NotImplementedError

    def _allocate(self, tensors: Sequence[Tensor]) -> list[np.ndarray]:
        _check_batch(tensors, self.rows)
        return [aligned.zeros(batched(tensor.shape, self.rows), tensor.dtype) for tensor in tensors]


def _check_batch(tensors: Iterable[Tensor], rows: int) -> None:
    if (size := rows * sum(tensor.nbytes for tensor in tensors)) > MAX_ARENA_BYTES:
        raise ValueError(f"a batch of {rows:,} takes {size:,} bytes; the limit is {MAX_ARENA_BYTES:,}")


def batched(shape: Shape, rows: int) -> Shape:
    """The shape of that many tensors, one after the other."""
    return shape if rows == 1 else (rows * math.prod(shape[:1]), *shape[1:])


def _some_rows(batches: Sequence[np.ndarray], rows: int, start: int, count: int = 1) -> list[np.ndarray]:
    return [batch.reshape(rows, batch.size // rows)[start : start + count] for batch in batches]


def new_workspace(plan: Plan, rows: int, variable: Callable[[Tensor, int], np.ndarray], context: Runner) -> Workspace:
    """`variable` gives the array that holds a variable tensor for one row of a batch."""
    if rows and (stage := plan.native):
        return _Native(plan, rows, stage)
    if rows == 1:
        return _Staged(plan, lambda tensor: variable(tensor, 0), context)
    return _RowByRow(plan, rows, variable, context)


class _Native(Workspace):
    """One native call takes the inputs to the outputs, so it can as well work on the caller's own arrays."""

    def __init__(self, plan: Plan, rows: int, stage: Compiled) -> None:
        super().__init__(plan, rows)
        self.inputs, self.outputs = self._allocate(plan.inputs), self._allocate(plan.outputs)
        positions = {tensor: position for position, tensor in enumerate((*plan.inputs, *plan.outputs))}
        self._order = [positions[tensor] for tensor in (*stage.inputs, *stage.outputs)]
        self._program = stage.program
        self._buffers = self._in_order(self.inputs + self.outputs)
        self._frame = stage.executable.frame(_some_rows(self._buffers, rows, 0))
        self._frame.bind(self._buffers, rows)
        self.copies = sum(buffer.nbytes for buffer in self._buffers) <= _COPY_LIMIT
        work = sum(step.macs + _BYTE_WORK * step.traffic for step in stage.program.steps)
        self._rows_per_call = max(1, _WORK_PER_CALL // max(work, 1))

    def run(self) -> None:
        if self.rows > self._rows_per_call:
            self._run_on(self._buffers)
        elif status := self._frame.run():
            raise _bad_index(self._program, status)

    def call(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        if self.copies:
            return super().call(arrays)
        inputs = list(arrays)
        for position, array in enumerate(arrays):
            if not (array.flags.c_contiguous and array.flags.aligned):
                inputs[position] = self.inputs[position]
                inputs[position][...] = array
        outputs = [aligned.empty(buffer.shape, buffer.dtype) for buffer in self.outputs]
        self._run_on(self._in_order(inputs + outputs))
        return outputs

    def take_inputs(self, arrays: list[np.ndarray]) -> None:
        self.inputs = arrays
        self._buffers = self._in_order(arrays + self.outputs)
        self._frame.bind(self._buffers, self.rows)

    def profile(self) -> list[float]:
        if self.rows == 1:
            return list(self._frame.profile())
        try:
            return np.sum([self._profile_row(row) for row in range(self.rows)], axis=0).tolist()
        finally:
            self._frame.bind(self._buffers, self.rows)

    def _profile_row(self, row: int) -> np.ndarray:
        self._frame.bind(_some_rows(self._buffers, self.rows, row))
        return self._frame.profile()

    def _in_order(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        return [arrays[position] for position in self._order]

    def _run_on(self, arrays: list[np.ndarray]) -> None:
        for start in range(0, self.rows, self._rows_per_call):
            rows = min(self._rows_per_call, self.rows - start)
            part = arrays if rows == self.rows else _some_rows(arrays, self.rows, start, rows)
            if status := self._frame.run_on(part, rows):
                raise _bad_index(self._program, status)


class _Staged(Workspace):
    """Any plan. Tensors that compiled code touches have fixed buffers; the others live only until their last use."""

    def __init__(self, plan: Plan, variable: Callable[[Tensor], np.ndarray], context: Runner) -> None:
        super().__init__(plan, 1)
        fixed = {*plan.inputs, *plan.outputs, *(x for stage in plan.compiled for x in (*stage.inputs, *stage.outputs))}
        fixed.update(tensor for stage in plan.stages for tensor in stage.inputs if tensor.variable)
        values = {tensor: variable(tensor) if tensor.variable else _buffer(tensor) for tensor in fixed}
        self.inputs, self.outputs = [values[x] for x in plan.inputs], [values[y] for y in plan.outputs]

        last_use = {tensor: stage for stage in plan.stages for tensor in (*stage.outputs, *stage.inputs)}
        self._steps: list[_Partition | _Node] = []
        for stage in plan.stages:
            if isinstance(stage, Compiled):
                self._steps.append(_Partition(stage, values))
            else:
                spent = {x for x in (*stage.inputs, *stage.outputs) if last_use[x] is stage} - fixed
                self._steps.append(_Node(stage, values, fixed, spent, context))

    def run(self) -> None:
        for step in self._steps:
            step.run()

    def profile(self) -> list[float]:
        return [seconds for step in self._steps for seconds in step.profile()]


class _Partition:
    def __init__(self, stage: Compiled, values: dict[Tensor, np.ndarray]) -> None:
        self._program = stage.program
        self._frame = stage.executable.frame([values[tensor] for tensor in (*stage.inputs, *stage.outputs)])
        self.profile = self._frame.profile

    def run(self) -> None:
        if status := self._frame.run():
            raise _bad_index(self._program, status)


class _Node:
    def __init__(
        self,
        stage: Reference,
        values: dict[Tensor, np.ndarray],
        fixed: set[Tensor],
        spent: set[Tensor],
        context: Runner,
    ) -> None:
        from litejit.ops import evaluate

        self._evaluate: Callable[[list[Any]], list[np.ndarray]] = partial(evaluate, stage.node, runner=context)
        self._node, self._values, self._fixed, self._spent = stage.node, values, fixed, spent

    def run(self) -> None:
        values = self._values
        arrays = [x and (x.data if x.constant else values[x]) for x in self._node.inputs]
        try:
            results = self._evaluate(arrays)
        except ValueError as error:
            raise RuntimeError(str(error)) from error
        for tensor, result in zip(self._node.outputs, results, strict=True):
            if tensor in self._fixed:
                values[tensor][...] = result
            else:
                values[tensor] = result
        for tensor in self._spent:
            del values[tensor]

    def profile(self) -> list[float]:
        start = time.perf_counter()
        self.run()
        return [time.perf_counter() - start]


class Repeated(Workspace):
    """Runs another workspace several times, on parts of its own inputs and outputs."""

    def __init__(self, part: Workspace, times: int) -> None:
        super().__init__(part.plan, times)
        self._part = part

    def run(self) -> None:
        for _ in self._turns():
            self._part.run()

    def profile(self) -> list[float]:
        return np.sum([self._part.profile() for _ in self._turns()], axis=0).tolist()

    def _turns(self) -> Iterator[None]:
        """Fill the part's inputs before each yield, and take its outputs after it."""
        raise NotImplementedError


class _RowByRow(Repeated):
    """Each row is a stream with its own state, which is lent to the plan for its turn."""

    def __init__(self, plan: Plan, rows: int, variable: Callable[[Tensor, int], np.ndarray], context: Runner) -> None:
        lent = {tensor: _buffer(tensor) for tensor in plan.tensors if tensor.variable}
        super().__init__(_Staged(plan, lent.__getitem__, context), rows)
        self.inputs, self.outputs = self._allocate(plan.inputs), self._allocate(plan.outputs)
        _check_batch(lent, rows)
        self._states = [(array, [variable(tensor, row) for row in range(rows)]) for tensor, array in lent.items()]

    def _turns(self) -> Iterator[None]:
        for row in range(self.rows):
            self._part.fill([batch[row] for batch in self.inputs])
            for lent, own in self._states:
                lent[...] = own[row]
            yield
            for lent, own in self._states:
                own[row][...] = lent
            for place, result in zip(_some_rows(self.outputs, self.rows, row), self._part.outputs, strict=True):
                place[...] = result.reshape(-1)


def _buffer(tensor: Tensor) -> np.ndarray:
    return aligned.copy(tensor.value) if tensor.constant else aligned.zeros(tensor.shape, tensor.dtype)


def _bad_index(program: Program, status: int) -> RuntimeError:
    step = program.steps[status - 1]
    nodes = ", ".join(f"node {index} ({name})" for index, name in zip(step.nodes, step.operators, strict=True))
    return RuntimeError(f"{nodes}: an index is out of range")
