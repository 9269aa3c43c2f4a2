"""`load`, and the callable model that it gives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

from litejit.api.arguments import as_input, checked, find_signature, in_order, needs_check
from litejit.api.feedback import Feedback
from litejit.delegate.feedback import Wiring, names_of
from litejit.graph import Module, Shape
from litejit.graph.sizes import rows_of
from litejit.runtime.engine import Engine, open_engine
from litejit.runtime.file import ModelLike, open_file
from litejit.runtime.instance import Instance, State
from litejit.runtime.locks import Locked
from litejit.runtime.options import Options
from litejit.runtime.plan import Plan, Route
from litejit.runtime.workspace import Workspace

if TYPE_CHECKING:
    from litejit.delegate.profile import Profile


def load(
    model: ModelLike,
    *,
    device: str | None = None,
    threads: int = 1,
    precision: str = "float32",
    signature: str | None = None,
    outputs: Sequence[int | str] | int | str | None = None,
    feedback: Feedback | None = None,
    isa: str | None = None,
    reference: bool = False,
    strict: bool = False,
    cache: bool = True,
) -> Model:
    """Load a .tflite model from a path, bytes or a binary file, and compile it.

    Args:
        device: "cpu", "cuda" or such as "cuda:1"; by default LITEJIT_DEVICE's, or else the CPU.
        threads: how many threads one call may use; 0 or -1 for every core.
        precision: "half" lets float operators use 16-bit arithmetic.
        signature: the entry point to run, where the file has several.
        outputs: tensors to give instead of the model's outputs, by index or name.
        feedback: holds the outputs that are the next call's inputs, which a call then neither takes nor gives.
        isa: the instruction set, in place of the best one or LITEJIT_ISA's.
        reference: run every node on its NumPy reference, and compile nothing.
        strict: refuse a model if any of its nodes would run on the reference.
        cache: whether to use the disk cache.
    """
    engine = open_engine(open_file(model, cache), Options(threads, precision, isa, reference, strict, cache, device))
    graph = 0 if signature is None else find_signature(engine.outline, signature).graph
    outputs = [outputs] if isinstance(outputs, int | str) else outputs
    chosen = None if outputs is None else [engine.file.module.graphs[graph].find(key) for key in outputs]
    return Model(engine, graph, None if chosen is None else tuple(tensor.index for tensor in chosen), None, feedback)


class Model(Locked):
    """Arrays in, arrays out. Any number of threads may call it at once; a model with state takes them in turn."""

    def __init__(
        self,
        engine: Engine,
        graph: int = 0,
        outputs: tuple[int, ...] | None = None,
        state: State | None = None,
        feedback: Feedback | None = None,
    ) -> None:
        self.engine, self.graph_index, self._chosen, self.feedback = engine, graph, outputs, feedback
        self._stateful = engine.stateful or feedback is not None
        self._on_device = engine.backend.call_on_device if engine.backend else None
        self.renew_lock()
        declared = engine.outline.graphs[graph]
        self.inputs, self.outputs = declared.inputs, declared.outputs
        if outputs is not None:
            self.outputs = tuple(self.module.graphs[graph].tensors[at] for at in outputs)
        self._wiring = None if feedback is None else Wiring(engine.outline, graph, self.outputs, feedback.pairs)
        self._idle = [self._new_caller(state)]
        # An open length or size is stored as 1, at which the model may not make sense; its first call compiles it.
        if not any(-1 in (tensor.signature or ())[1:] for tensor in self.inputs):
            plan = self._idle[0].select([tensor.shape for tensor in self.inputs]).plan
            self.outputs = plan.cut.rest.outputs if plan.cut else plan.outputs
        if self._wiring:
            self.inputs, self.outputs = self._wiring.free_inputs(self.inputs), self._wiring.free_outputs(self.outputs)
        # The signature's names, or else the tensors' own. A call takes the inputs' as keywords.
        self.input_names = names_of(engine.outline, graph, "inputs", self.inputs)
        self.output_names = names_of(engine.outline, graph, "outputs", self.outputs)

    @property
    def module(self) -> Module:
        """The file's graphs, signatures and metadata."""
        return self.engine.file.module

    def __call__(self, /, *inputs: ArrayLike, **named: ArrayLike) -> Any:
        """The model's output, or a tuple of them if it has several."""
        if named or self._wiring:
            inputs = tuple(in_order(self.input_names, inputs, named))
        if self._on_device and (results := self._on_device(self, inputs)) is not None:
            return results[0] if len(results) == 1 else tuple(results)
        if self._stateful:
            with self.lock:
                return self._idle[0].call(inputs)
        try:
            caller = self._idle.pop()
        except IndexError:
            caller = self._new_caller()
        try:
            return caller.call(inputs)
        finally:
            self._idle.append(caller)

    def run(self, inputs: Sequence[ArrayLike]) -> list[np.ndarray]:
        """A list of outputs from a list of inputs, however many there are of each."""
        results = self(*inputs)
        return list(results) if isinstance(results, tuple) else [results]

    def profile(self, /, *inputs: ArrayLike, runs: int = 20, **named: ArrayLike) -> Profile:
        """The median time of each step over `runs` calls, which leave the model's state as it was."""
        from litejit.delegate.profile import measure

        caller = self._new_caller(self._state())
        arrays = caller.convert(caller.gather(in_order(self.input_names, inputs, named)))
        self.plan_for(shapes := [array.shape for array in arrays])  # their own, since a bucket's counts its padding
        (workspace := caller.select(shapes)).fill(arrays)
        workspace.bind(workspace.inputs, workspace.new_outputs(workspace.inputs, caller.reused))
        if not workspace.route.rows:
            raise ValueError("an empty batch has nothing to profile")
        return measure(workspace.run, self.engine.backend, runs)

    def plan_for(self, shapes: Sequence[Shape]) -> tuple[Plan, Route]:
        """What a call with inputs of these shapes runs, compiled if it was not yet."""
        route = self.engine.route(self.graph_index, shapes, self._chosen, keep_rows=True)
        return self.engine.plan(route.request), route

    def reset(self) -> None:
        """Forget the state that earlier calls left, such as an LSTM's."""
        if self._stateful:
            with self.lock:
                self._idle[0].instance.reset()
        if self.feedback:
            self.feedback.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self.engine, self.graph_index, self._chosen, self._state(), self.feedback)

    def __repr__(self) -> str:
        return f"<litejit.Model {list(self.inputs)} -> {list(self.outputs)}>"

    def _state(self) -> State:
        if not self._stateful:
            return {}
        with self.lock:
            return self._idle[0].instance.snapshot()

    def _new_caller(self, state: State | None = None) -> _Caller:
        return _Caller(Instance(self.engine, state), self.graph_index, self._chosen, self._wiring, self.feedback)


class _Caller:
    """An instance, and the workspace of its last call, which the next is likely to fit."""

    def __init__(
        self, instance: Instance, graph: int, outputs: tuple[int, ...] | None, wiring: Wiring | None, feedback: Any
    ) -> None:
        self.instance, self._graph, self._outputs = instance, graph, outputs
        self._declared, self._wiring, self._feedback = instance.engine.outline.graphs[graph], wiring, feedback
        self._checked = [(position, x) for position, x in enumerate(self._declared.inputs) if needs_check(x)]
        self._forms: list[tuple[Shape, np.dtype]] | None = None
        self._single: tuple[np.ndarray, Shape, np.dtype, Callable[[], None], Callable[[], np.ndarray]] | None = None

    def select(self, shapes: Sequence[Shape]) -> Workspace:
        workspace = self.instance.workspace(self._graph, shapes, self._outputs, keep_rows=True)
        inputs, outputs = workspace.inputs, workspace.outputs
        forms, single = [(x.shape, x.dtype) for x in inputs], None
        plain = workspace.small and not (workspace.dynamic or self._wiring or self._checked)
        if plain and len(inputs) == 1 == len(outputs):
            single = inputs[0], *forms[0], workspace.run, outputs[0].copy
        self.reused = {y: x for x, y in self._wiring.pairs & workspace.in_place} if self._wiring else {}
        self._is_batch = workspace.dynamic and rows_of(self._declared, shapes) != 1
        self._workspace, self._forms, self._single = workspace, forms, single
        return workspace

    def call(self, inputs: Sequence[Any]) -> Any:
        # A tiny model takes less time than a few Python calls do, so the usual case is `Workspace.call` written out.
        if self._single and len(inputs) == 1:
            buffer, shape, dtype, run, result = self._single
            array = inputs[0]
            if type(array) is ndarray and array.shape == shape and array.dtype == dtype:
                buffer[...] = array
                run()
                return result()
        if self._wiring is None:
            results = self._results(inputs)
        else:
            with self._feedback.lock:
                results = self._wiring.scatter(self._results(self.gather(inputs)), self._feedback.arrays)
        return results[0] if len(results) == 1 else tuple(results)

    def gather(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return self._wiring.gather(inputs, self._feedback.arrays) if self._wiring else inputs

    def convert(self, inputs: Sequence[Any]) -> list[np.ndarray]:
        tensors = self._declared.inputs
        return list(map(as_input, in_order([tensor.name for tensor in tensors], inputs, {}), tensors))

    def _results(self, inputs: Sequence[Any]) -> list[np.ndarray]:
        if [type(x) is ndarray and (x.shape, x.dtype) for x in inputs] != self._forms:
            inputs = self.convert(inputs)
            self.select([array.shape for array in inputs])
        elif self._checked:
            inputs = list(inputs)
            for position, tensor in self._checked:
                inputs[position] = checked(inputs[position], tensor)
        results = self._workspace.call(inputs, reused=self.reused)
        if self._is_batch:
            from litejit.passes.batching import check_rows_kept

            check_rows_kept(self._declared, [x.shape for x in inputs], results)
        return results
