"""One graph's tensors as the Interpreter shows them: resized, allocated, set, invoked and read by index."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from litejit.api.arguments import find_tensor, quantizing_hint
from litejit.delegate import aligned
from litejit.graph import RESOURCE, Graph, Shape, Tensor
from litejit.graph.limits import check_shape
from litejit.runtime.session import Session, Variables
from litejit.runtime.workspace import Workspace, batched

# Each intermediate that is asked for costs a new plan. Past this many the caller is walking the graph: keep them all.
_KEPT_ONE_BY_ONE = 8
# NumPy copies up to this many elements with the GIL held, so setting such an input needs no lock.
_SMALL = 500
# From this many bytes on, pointing the compiled code at an input is quicker than copying it.
_LARGE = 1 << 17


class Subgraph:
    """The caller sets inputs in arrays of its own, which `invoke` copies to the workspace.

    The workspace thus keeps the inputs of the last invoke, from which any intermediate can be computed again. A large
    input is handed over instead, and the caller's next write goes to the array that the workspace gave up for it.
    """

    def __init__(self, session: Session, index: int, keep_all: bool = False) -> None:
        self.session, self.index = session, index
        self.declared = session.engine.declared(index)
        self.shapes = {tensor.index: tensor.shape for tensor in self.declared.inputs + self.declared.outputs}
        self.workspace: Workspace | None = None
        self._arrays: dict[int, np.ndarray] = {}  # by tensor index; empty until allocated
        self.small_inputs: dict[int, np.ndarray] = {}
        self._inner_shapes: dict[int, Shape] | None = None
        self._staged: dict[int, np.ndarray] = {}
        self._spares: dict[int, np.ndarray] = {}  # for the inputs that are handed over
        self._kept = self._intermediates() if keep_all else ()
        self._state_before: Variables | None = None  # None until there has been an invoke
        self._copies: list[tuple[memoryview, memoryview]] = []

    @property
    def graph(self) -> Graph:
        return self.session.engine.source.module.graphs[self.index]

    def tensor(self, index: int) -> Tensor:
        index = operator.index(index)
        ends = (tensor for tensor in self.declared.inputs + self.declared.outputs if tensor.index == index)
        return next(ends, None) or find_tensor(self.graph, index)

    def resize(self, index: int, shape: Shape, strict: bool = False) -> None:
        inputs = {tensor.index: tensor for tensor in self.declared.inputs}
        tensor = inputs.get(operator.index(index))
        if tensor is None:
            raise RuntimeError(f"tensor {index} cannot be resized: the inputs are tensors {list(inputs)}")
        if shape == self.shapes[index]:
            return
        check_shape(shape, tensor.dtype, f"input {tensor.name!r}")
        signature = tensor.signature or tensor.shape
        if strict and not _fits(shape, signature):
            raise RuntimeError(
                f"a strict resize changes only open dimensions: input {tensor.name!r} is {list(signature)}, "
                f"and cannot become {list(shape)}"
            )
        self.shapes[index] = shape
        self.workspace, self._arrays, self.small_inputs = None, {}, {}

    def allocate(self) -> None:
        if self.workspace is not None:
            return
        workspace = self._workspace(self.session, self._kept)
        for tensor, buffer in zip(self.declared.inputs, workspace.inputs, strict=True):
            if tensor.index not in self._staged or self._staged[tensor.index].shape != buffer.shape:
                self._staged[tensor.index] = aligned.zeros(buffer.shape, buffer.dtype)
        self._state_before = self._inner_shapes = None
        self._adopt(workspace)
        self.session.reset_variable_tensors(self.index)

    def invoke(self) -> None:
        workspace = self.workspace
        if workspace is None:
            raise RuntimeError("call allocate_tensors() before invoke(), and again after a resize")
        if self._state_before is None or len(self._state_before) != len(self.session.variables):
            self._state_before = self.session.snapshot()
            self._list_copies(workspace)
        for target, source in self._copies:
            target[:] = source
        if self._spares:
            self._hand_over(workspace)
        workspace.run()

    def set(self, index: int, value: ArrayLike) -> None:
        buffer = self._arrays.get(index)
        if buffer is None:
            if self.tensor(index).constant:
                raise ValueError(f"tensor {index} ({self.tensor(index).name!r}) is a constant, so it cannot be set")
            buffer = self._array(index)
        array = np.asarray(value)
        if array.dtype != buffer.dtype or array.shape != buffer.shape:
            raise self._mismatch(index, array, buffer)
        self._take_back(index)
        self._arrays.get(index, buffer)[...] = array

    def view(self, index: int) -> np.ndarray:
        """A tensor's memory, for the caller to write to."""
        array = self._array(index)
        if self._take_back(index):
            self._arrays[index][...] = array
        return self._arrays.get(index, array)

    def get(self, index: int) -> Any:
        buffer = self._arrays.get(index)
        if buffer is None:
            buffer = self._array(index)
        return buffer.copy() if buffer.ndim else buffer[()]

    def _array(self, index: int) -> np.ndarray:
        """The memory that holds a tensor's value."""
        if index in self._arrays:
            return self._arrays[index]
        tensor = self.tensor(index)
        if tensor.constant:
            return tensor.value
        if self.workspace is None:
            raise ValueError(f"tensor {index} ({tensor.name!r}) has no memory yet: call allocate_tensors() first")
        if tensor.variable:
            return self.session.variable(self.index, tensor)
        every = self._intermediates()
        if index not in every:
            raise ValueError(f"tensor {index} ({tensor.name!r}) has no value that can be read")
        self._keep((*self._kept, int(index)) if len(self._kept) < _KEPT_ONE_BY_ONE else every, self.workspace)
        return self._arrays[index]

    def shape(self, tensor: Tensor) -> Shape:
        """An input's changes with a resize, and any other with the allocation after it."""
        if tensor.index in self.shapes:
            return self.shapes[tensor.index]
        if self._inner_shapes is None and self.workspace is not None:
            self._inner_shapes = self._infer_shapes()
        return (self._inner_shapes or {}).get(tensor.index, tensor.shape)

    def _infer_shapes(self) -> dict[int, Shape]:
        engine = self.session.engine
        request, rows = engine.request(self.index, self._input_shapes(), None)
        graph = engine.specialize(request)
        return {y.index: batched(y.shape, rows if y in graph.producers else 1) for y in graph.tensors}

    def rebuild(self) -> None:
        """Move to a new workspace, as after a change of engine, with every value kept."""
        if self.workspace is not None:
            self._move(self._workspace(self.session, self._kept), self.workspace.inputs, self._arrays)

    def __getstate__(self) -> tuple[dict[str, Any], list[np.ndarray] | None]:
        fields: dict[str, Any] = vars(self) | {"workspace": None, "declared": None, "_copies": [], "_spares": {}}
        return fields, self.workspace.inputs if self.workspace else None

    def __setstate__(self, state: tuple[dict[str, Any], list[np.ndarray] | None]) -> None:
        fields, last_inputs = state
        vars(self).update(fields)
        self.declared = self.session.engine.declared(self.index)
        self._staged = {index: aligned.copy(array) for index, array in self._staged.items()}
        if last_inputs is not None:
            self._move(self._workspace(self.session, self._kept), last_inputs, self._arrays)

    def _keep(self, kept: tuple[int, ...], old: Workspace) -> None:
        """Make more intermediates outputs, with the values that the last invoke gave them."""
        new, values = self._workspace(self.session, kept), {}
        if self._state_before is not None:
            replay = Session(self.session.engine, self._state_before)
            results = self._workspace(replay, kept).call(old.inputs)
            values = dict(zip(self._indices(kept), results, strict=True))
        self._kept = kept
        self._move(new, old.inputs, values | self._arrays)

    def _move(self, workspace: Workspace, inputs: Sequence[np.ndarray], values: dict[int, np.ndarray]) -> None:
        for index, buffer in zip(self._indices(self._kept), workspace.outputs, strict=True):
            if index in values:
                buffer[...] = values[index]
        workspace.fill(inputs)
        self._adopt(workspace)

    def _adopt(self, workspace: Workspace) -> None:
        self._arrays = dict(zip(self._indices(self._kept), workspace.outputs, strict=True)) | self._staged
        self.shapes.update((tensor.index, self._arrays[tensor.index].shape) for tensor in self.declared.outputs)
        self.small_inputs = {index: array for index, array in self._staged.items() if array.size <= _SMALL}
        large = [] if workspace.copies else [(at, x) for at, x in self._staged.items() if x.nbytes >= _LARGE]
        self._spares = {index: aligned.empty(array.shape, array.dtype) for index, array in large}
        self.workspace = workspace
        self._list_copies(workspace)

    def _list_copies(self, workspace: Workspace) -> None:
        inputs = zip(self.declared.inputs, workspace.inputs, strict=True)
        pairs = [(buffer, self._staged[x.index]) for x, buffer in inputs if x.index not in self._spares]
        pairs += [(before, self.session.variables[key]) for key, before in (self._state_before or {}).items()]
        # A memoryview copies a small array in half the time that NumPy takes.
        self._copies = [(_bytes(target), _bytes(source)) for target, source in pairs]

    def _hand_over(self, workspace: Workspace) -> None:
        arrays = list(workspace.inputs)
        for position, tensor in enumerate(self.declared.inputs):
            if tensor.index in self._spares and arrays[position] is not self._staged[tensor.index]:
                self._spares[tensor.index], arrays[position] = arrays[position], self._staged[tensor.index]
        if any(map(operator.is_not, arrays, workspace.inputs)):
            workspace.take_inputs(arrays)

    def _take_back(self, index: int) -> bool:
        """If an input has been handed over, give the caller another array for it, with any contents."""
        held = self.workspace.inputs if self.workspace and index in self._spares else ()
        if not any(array is self._staged[index] for array in held):
            return False
        self._arrays[index] = self._staged[index] = self._spares[index]
        return True

    def _workspace(self, session: Session, kept: tuple[int, ...]) -> Workspace:
        try:
            return session.workspace(self.index, self._input_shapes(), self._indices(kept) if kept else None)
        except ValueError as error:
            raise RuntimeError(str(error)) from error

    def _input_shapes(self) -> tuple[Shape, ...]:
        return tuple(self.shapes[tensor.index] for tensor in self.declared.inputs)

    def _indices(self, kept: tuple[int, ...]) -> tuple[int, ...]:
        return (*(tensor.index for tensor in self.declared.outputs), *kept)

    def _intermediates(self) -> tuple[int, ...]:
        ends = set(self.graph.outputs)
        return tuple(tensor.index for tensor in self.graph.producers if tensor.dtype != RESOURCE and tensor not in ends)

    def _mismatch(self, index: int, array: np.ndarray, buffer: np.ndarray) -> ValueError:
        tensor = self.tensor(index)
        hint = quantizing_hint(tensor) if array.dtype != buffer.dtype else "; for another shape, resize the input first"
        return ValueError(
            f"tensor {index} ({tensor.name!r}) is {buffer.dtype}{list(buffer.shape)}, "
            f"but was given {array.dtype}{list(array.shape)}{hint}"
        )


def _fits(shape: Shape, signature: Shape) -> bool:
    return len(shape) == len(signature) and all(old in (-1, new) for old, new in zip(signature, shape, strict=True))


def _bytes(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
