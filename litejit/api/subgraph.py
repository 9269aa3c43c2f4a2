"""One graph's tensors as the Interpreter shows them: resized, allocated, set, invoked and read by index."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from litejit.api.arguments import as_array, for_tensor, needs_check
from litejit.delegate import aligned
from litejit.delegate.feedback import find_caches
from litejit.delegate.recycling import Recycler
from litejit.graph import RESOURCE, Graph, Shape, Tensor
from litejit.graph.limits import check_shape
from litejit.graph.sizes import batched, fits
from litejit.runtime.instance import Instance, State
from litejit.runtime.workspace import COPY_LIMIT, Workspace

# Each intermediate that is asked for costs a new plan. Past this many the caller is walking the graph: keep them all.
_KEPT_ONE_BY_ONE = 8
# NumPy copies up to this many elements with the GIL held, so setting such an input needs no lock.
_SMALL = 500
# From this many bytes on, a second buffer for an input slows a model that does little more than read it by a fifth.
_HUGE, _LIGHT = 1 << 21, 8  # and such a model moves at most so many times those bytes
_CLOCK = itertools.count(1)


class Subgraph:
    """The workspace keeps the inputs of the last invoke, from which any intermediate can be computed again.

    So the caller writes to other arrays. `invoke` copies the small ones. It binds the large ones, which are replaced
    at the next write. `call` binds the caller's own arrays for caches, and those are copied before any other use.
    """

    def __init__(self, instance: Instance, index: int, keep_all: bool = False) -> None:
        self.instance, self.index, self._keep_all = instance, index, keep_all
        self.declared = instance.engine.outline.graphs[index]
        self.shapes = {tensor.index: tensor.shape for tensor in self.declared.outputs + self.declared.inputs}
        self.workspace: Workspace | None = None
        self.small_inputs: dict[int, np.ndarray] = {}
        self._inputs: dict[int, np.ndarray] = {}  # as the caller has set them, by tensor index
        self._arrays: dict[int, np.ndarray] = {}  # those and the outputs; empty until allocated
        self._large: dict[int, int] = {}  # the position of each input that is bound
        self._spares: dict[int, np.ndarray] = {}  # and the array that will replace it
        self._replays = True  # false if there is no intermediate, so that a bound input may be written over
        self._overwrites = self._overwritten = False  # whether a huge one may be all the same, and whether it has been
        self._caches: set[int] = set()  # the indices of outputs that are fed back, and of their inputs
        self._lent: dict[int, np.ndarray] = {}  # their arrays, if a `call` was the last to run
        self._recycler = Recycler()
        self._checked = {tensor.index for tensor in self.declared.inputs if needs_check(tensor)}
        self._kept = self._intermediates() if keep_all else ()
        self._shown: tuple[int, ...] = ()  # the indices of the workspace's outputs
        self._state_before: State | None = None  # None until there has been an invoke
        self.invoked_at = 0  # with `keep_all`, the time of the last invoke
        self._copies: list[tuple[memoryview, memoryview]] = []

    @property
    def graph(self) -> Graph:
        return self.instance.engine.file.module.graphs[self.index]

    def tensor(self, index: int) -> Tensor:
        index = operator.index(index)
        ends = (tensor for tensor in self.declared.inputs + self.declared.outputs if tensor.index == index)
        return next(ends, None) or self.graph.find(index)

    def shape(self, tensor: Tensor) -> Shape:
        """An input's changes with a resize, and any other with the allocation or the invoke that settles it."""
        if tensor.index in self._arrays:
            return self._arrays[tensor.index].shape
        if self.workspace is None or tensor.index in self.shapes:
            return self.shapes.get(tensor.index, tensor.shape)
        shape = self.workspace.plan.shapes.get(tensor.index, self.instance.shapes[self.index].get(tensor.index))
        return tensor.shape if shape is None else batched(shape, self.workspace.route.rows)

    def resize(self, index: int, shape: Shape, strict: bool = False) -> None:
        inputs = {tensor.index: tensor for tensor in self.declared.inputs}
        if (tensor := inputs.get(operator.index(index))) is None:
            raise RuntimeError(f"tensor {index} cannot be resized: the inputs are tensors {list(inputs)}")
        if shape == self.shapes[index]:
            return
        check_shape(shape, tensor.dtype, f"input {tensor.name!r}")
        signature = tensor.signature or tensor.shape
        if strict and not fits(shape, signature):
            raise RuntimeError(
                f"a strict resize changes only open dimensions: input {tensor.name!r} is {list(signature)}, "
                f"and cannot become {list(shape)}"
            )
        if self._lent:
            self.instance.forget(self.index)
        self.shapes |= {y.index: self.shape(y) for y in self.declared.outputs} | {index: shape}
        self.workspace, self._arrays, self.small_inputs = None, {}, {}

    def allocate(self) -> Workspace:
        if self.workspace is not None:
            return self.workspace
        workspace = self._workspace(self.instance, self._kept)
        for tensor, buffer in zip(self.declared.inputs, workspace.inputs, strict=True):
            if tensor.index not in self._inputs or self._inputs[tensor.index].shape != buffer.shape:
                self._inputs[tensor.index] = aligned.zeros(buffer.shape, buffer.dtype)
        self._state_before = None
        self._adopt(workspace)
        self.instance.reset(self.index)
        return workspace

    def invoke(self) -> None:
        if (workspace := self.workspace) is None:
            raise RuntimeError("call allocate_tensors() before invoke(), and again after a resize")
        if self._lent:
            self.rebuild()
            return self.invoke()
        if self._state_before is None or len(self._state_before) != len(self.instance.state):
            self._state_before = self.instance.snapshot()
            self._list_copies(workspace)
        for target, source in self._copies:
            target[:] = source
        if self._large:
            self._bind_large(workspace)
        self._overwritten = False
        workspace.run()
        if workspace.dynamic:
            self._arrays.update(zip(self._shown, workspace.outputs))  # noqa: B905 - `strict` doubles its cost
            self._arrays |= self._inputs
        if self._keep_all:
            self.invoked_at = next(_CLOCK)

    def call(self, values: Mapping[int, Any], wanted: Iterable[int] = ()) -> list[Any]:
        """Resize, allocate, set, invoke and get, by tensor index. The run itself makes the only copy of a cache."""
        for index, value in values.items():
            if (shape := value.shape if type(value) is np.ndarray else np.shape(value)) != self.shapes.get(index):
                self.resize(index, shape)
        workspace = self.allocate()
        lent = {index: array for index, array in self._lent.items() if index in self._inputs}
        for index, value in values.items():
            if index in self._caches:
                lent[index] = aligned.usable(self._conform(index, value, self._arrays[index]))
            else:
                self.set(index, value)
        if lent:
            self._lend(workspace, lent)
        try:
            self.invoke()
        finally:
            self._lent = lent
        given = {index: self._arrays[index] for index in lent}
        return [given.pop(index) if index in given else self.get(index) for index in wanted]

    def follow(self, caller: Subgraph) -> None:
        """If this is a composite's decomposition, which was inlined, give it the values of the caller's last use."""
        nodes = reversed(caller.graph.nodes if caller.invoked_at > self.invoked_at else ())
        node = next((n for n in nodes if getattr(n.op, "decomposition_subgraph_index", None) == self.index), None)
        if node is not None:
            state = self.instance.snapshot()
            self.call({x.index: caller.get(node.input(at).index) for at, x in enumerate(self.declared.inputs)})
            for key, value in state.items():
                self.instance.state[key][...] = value

    def set(self, index: int, value: ArrayLike) -> None:
        if index in self._lent:
            self.rebuild()
        if (buffer := self._arrays.get(index)) is None:
            if self.tensor(index).constant:
                raise ValueError(f"tensor {index} ({self.tensor(index).name!r}) is a constant, so it cannot be set")
            buffer = self._array(index)
        array = self._conform(index, value, buffer)
        if index in self._large and self._is_bound(index):
            if self._overwrites and buffer.nbytes >= _HUGE and array is not buffer:
                self._overwritten = True
            else:
                buffer = self._arrays[index] = self._inputs[index] = self._spares[index]
        buffer[...] = array

    def view(self, index: int) -> np.ndarray:
        """A tensor's memory, for the caller to write to."""
        if index in self._lent or self._is_bound(index):
            self.set(index, self._array(index))
        return self._array(index)

    def get(self, index: int) -> Any:
        buffer = self._arrays[index] if index in self._arrays else self._array(index)
        return buffer.copy() if buffer.ndim else buffer[()]

    def rebuild(self) -> None:
        """Move to a new workspace, as after a change of engine, with every value kept."""
        if self.workspace is not None:
            self._move(self.workspace.inputs, self._arrays)

    def __getstate__(self) -> tuple[dict[str, Any], list[np.ndarray] | None]:
        fields: dict[str, Any] = vars(self) | {"workspace": None, "_copies": [], "_spares": {}}
        return fields, self.workspace.inputs if self.workspace else None

    def __setstate__(self, state: tuple[dict[str, Any], list[np.ndarray] | None]) -> None:
        vars(self).update(state[0])
        self._inputs = {index: aligned.copy(array) for index, array in self._inputs.items()}
        if state[1] is not None:
            self._move(state[1], self._arrays)

    def _array(self, index: int) -> np.ndarray:
        """The memory that holds a tensor's value. An intermediate is an output from now on."""
        if index in self._arrays:
            return self._arrays[index]
        tensor = self.tensor(index)
        if tensor.constant:
            return tensor.value
        if self.workspace is None and not self._keep_all:
            raise ValueError(f"tensor {index} ({tensor.name!r}) has no memory yet: call allocate_tensors() first")
        if tensor.variable:
            return self.instance.variable(self.index, tensor)
        if self._keep_all:  # nothing has written to it, but TFLite's tools read every tensor
            return aligned.zeros(tensor.shape, tensor.dtype)
        if index not in (every := self._intermediates()):
            raise ValueError(f"tensor {index} ({tensor.name!r}) has no value that can be read")
        assert self.workspace is not None
        kept, values = (*self._kept, int(index)) if len(self._kept) < _KEPT_ONE_BY_ONE else every, {}
        if self._state_before is not None:
            if self._overwritten:
                raise ValueError(f"the input that gave tensor {index} its value is gone: read it before set_tensor()")
            replay = Instance(self.instance.engine, self._state_before)
            results = self._workspace(replay, kept).call(self.workspace.inputs)
            values = dict(zip(self._indices(kept), results, strict=True))
        self._kept = kept
        self._move(self.workspace.inputs, values | self._arrays)
        return self._arrays[index]

    def _conform(self, index: int, value: ArrayLike, buffer: np.ndarray) -> np.ndarray:
        array = np.asarray(value)
        if array.dtype != buffer.dtype or array.shape != buffer.shape or index in self._checked:
            return for_tensor(as_array(value, self.tensor(index)), self.tensor(index), buffer.shape)
        return array

    def _lend(self, workspace: Workspace, lent: dict[int, np.ndarray]) -> None:
        """Bind these arrays for the caches' inputs, and add new ones for their outputs."""
        self._inputs, self._arrays, self._lent = self._inputs | lent, self._arrays | lent, {}
        inputs = [lent.get(x.index, old) for x, old in zip(self.declared.inputs, workspace.inputs, strict=True)]
        workspace.release(inputs, workspace.outputs)  # which frees the last call's inputs, to be these outputs
        outputs = list(zip(self._shown, workspace.outputs, strict=True))
        new = self._recycler.empty_like({index: y for index, y in outputs if index in self._caches})
        workspace.bind(inputs, [new.get(index, old) for index, old in outputs])
        self._arrays |= new
        lent |= new

    def _move(self, last_inputs: Sequence[np.ndarray], values: dict[int, np.ndarray]) -> None:
        workspace = self._workspace(self.instance, self._kept)
        pairs = zip(self._indices(self._kept), workspace.outputs, strict=True)
        workspace.outputs = [aligned.copy(values.get(index, buffer)) for index, buffer in pairs]
        workspace.bind(list(map(aligned.copy, last_inputs)), workspace.outputs)
        self._adopt(workspace)

    def _adopt(self, workspace: Workspace) -> None:
        self.workspace, self._large, self.small_inputs, self._shown = workspace, {}, {}, self._indices(self._kept)
        self._inputs |= {index: aligned.copy(x) for index, x in self._inputs.items() if x is self._lent.get(index)}
        caches = find_caches(self.instance.engine.outline, self.index, workspace.in_place)
        large = sum(array.nbytes for index, array in self._inputs.items() if index in caches) >= COPY_LIMIT
        self._caches, self._lent = caches if large else set(), {}
        plainly_inner = len(workspace.plan.shapes) > len(workspace.outputs)  # which is known without parsing the file
        small = sum(x.nbytes for x in workspace.inputs) <= COPY_LIMIT // 2
        self._replays = plainly_inner or small or bool(self._intermediates())
        work = workspace.route.rows * sum(step.traffic + step.macs / 32 for step in workspace.plan.steps)
        self._overwrites = not workspace.dynamic and work <= _LIGHT * sum(x.nbytes for x in workspace.inputs)
        for position, tensor in enumerate(self.declared.inputs):
            array = self._inputs[tensor.index]
            if (array.nbytes >= COPY_LIMIT if self._replays else array.size > _SMALL) or tensor.index in self._caches:
                self._large[tensor.index] = position
                self._spares[tensor.index] = aligned.empty(array.shape, array.dtype)
            elif array.size <= _SMALL and tensor.index not in self._checked:
                self.small_inputs[tensor.index] = array
        self._arrays = dict(zip(self._shown, workspace.outputs, strict=True)) | self._inputs
        self._list_copies(workspace)

    def _list_copies(self, workspace: Workspace) -> None:
        inputs = zip(self.declared.inputs, workspace.inputs, strict=True)
        pairs = [(buffer, self._inputs[x.index]) for x, buffer in inputs if x.index not in self._large]
        pairs += [(before, self.instance.state[key]) for key, before in (self._state_before or {}).items()]
        self._copies = [(aligned.flat_view(target), aligned.flat_view(source)) for target, source in pairs]

    def _bind_large(self, workspace: Workspace) -> None:
        arrays = list(workspace.inputs)
        for index, position in self._large.items():
            if arrays[position] is not self._inputs[index]:
                self._spares[index], arrays[position] = arrays[position], self._inputs[index]
                workspace.bind(arrays)

    def _is_bound(self, index: int) -> bool:
        held = self.workspace.inputs[self._large[index]] if self.workspace and index in self._large else None
        return self._replays and held is not None and held is self._inputs[index]

    def _workspace(self, instance: Instance, kept: tuple[int, ...]) -> Workspace:
        shapes = [self.shapes[tensor.index] for tensor in self.declared.inputs]
        try:
            return instance.workspace(self.index, shapes, self._indices(kept) if kept else None)
        except ValueError as error:
            raise RuntimeError(str(error)) from error

    def _indices(self, kept: tuple[int, ...]) -> tuple[int, ...]:
        return (*(tensor.index for tensor in self.declared.outputs), *kept)

    def _intermediates(self) -> tuple[int, ...]:
        ends = set(self.graph.outputs)
        return tuple(y.index for y in self.graph.producers if y.dtype != RESOURCE and y not in ends)
