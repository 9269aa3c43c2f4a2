"""`Interpreter` and `SignatureRunner`, with the arguments, results and exception types of TFLite's."""

from __future__ import annotations

import enum
import operator
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, NoReturn

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

from litejit.api import details
from litejit.api.arguments import find_signature, in_order
from litejit.api.details import Details
from litejit.api.subgraph import Subgraph
from litejit.api.wrapper import Wrapper
from litejit.runtime.engine import Engine
from litejit.runtime.locks import Locked
from litejit.runtime.options import Options
from litejit.runtime.session import Session
from litejit.runtime.source import open_source


class OpResolverType(enum.Enum):
    """BUILTIN_REF runs the NumPy reference. The others all run the delegate."""

    AUTO = 0
    BUILTIN = 1
    BUILTIN_REF = 2
    BUILTIN_WITHOUT_DEFAULT_DELEGATES = 3


class Interpreter(Locked):
    """A drop-in for `tflite_runtime.interpreter.Interpreter`. Calls from several threads take turns.

    The keyword-only arguments are those of `litejit.load`. The last five `experimental_` ones tune LiteRT's own
    delegate, and change nothing here.
    """

    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        model_content: bytes | bytearray | memoryview | None = None,
        experimental_delegates: Sequence[Any] | None = None,
        num_threads: int | None = None,
        experimental_op_resolver_type: OpResolverType = OpResolverType.AUTO,
        experimental_preserve_all_tensors: bool = False,
        experimental_disable_delegate_clustering: bool = False,
        experimental_default_delegate_latest_features: bool = False,
        experimental_compress_quantization_zero_points: bool = False,
        experimental_disable_delegate_node_fusion: bool = False,
        experimental_force_delegate_node_profiling: bool = False,
        *,
        precision: str = "float32",
        isa: str | None = None,
        strict: bool = False,
        cache: bool = True,
    ) -> None:
        model = model_path or model_content
        if not model or (model_path and model_content):
            raise ValueError("give either model_path or model_content")
        if isinstance(model_content, str) and model_content:
            raise TypeError("model_content must be bytes; a path goes in model_path")
        if experimental_delegates:
            raise ValueError("litejit runs on the CPU with its own delegate, and takes no other")
        # By value, so that the enum of an installed TFLite will do as well.
        resolver = OpResolverType(getattr(experimental_op_resolver_type, "value", None))
        options = Options(_threads(num_threads), precision, isa, resolver is OpResolverType.BUILTIN_REF, strict, cache)
        self.experimental_compress_quantization_zero_points = experimental_compress_quantization_zero_points
        self._session = Session(Engine(open_source(os.fsdecode(model_path) if model_path else model), options))
        self._main = Subgraph(self._session, 0, experimental_preserve_all_tensors)
        self._subgraphs = {0: self._main}
        self._new_lock()
        self._views: set[int] = set()

    def allocate_tensors(self) -> None:
        """Compile the model for its inputs' present shapes. It costs nothing if they have not changed."""
        self._ensure_safe()
        with self._lock:
            self._main.allocate()

    def resize_tensor_input(self, input_index: int, tensor_size: Sequence[int], strict: bool = False) -> None:
        """With `strict`, only the dimensions that are -1 in the input's `shape_signature` may change."""
        self._ensure_safe()
        sizes = np.array(tensor_size, np.int64)
        if sizes.ndim != 1:
            raise ValueError(f"a shape is a flat list of sizes, not {tensor_size!r}")
        with self._lock:
            self._main.resize(input_index, tuple(sizes.tolist()), strict)

    def set_tensor(self, tensor_index: int, value: ArrayLike) -> None:
        """Copy in a value of exactly the tensor's type and shape."""
        buffer = self._main.small_inputs.get(tensor_index)
        if (
            buffer is not None
            and type(value) is ndarray
            and value.shape == buffer.shape
            and value.dtype == buffer.dtype
        ):
            buffer[...] = value
            return
        with self._lock:
            self._main.set(tensor_index, value)

    def invoke(self) -> None:
        if self._views:
            self._ensure_safe()
        with self._lock:
            self._main.invoke()

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> Any:
        """A copy of any tensor's value. For an intermediate, that is the value which the last invoke gave it."""
        subgraph = self._subgraph(subgraph_index) if subgraph_index else self._main
        with self._lock:
            return subgraph.get(tensor_index)

    def tensor(self, tensor_index: int) -> Callable[[], np.ndarray]:
        """A function that gives a view of the tensor. No view may be alive during an invoke, resize or allocation."""

        def view() -> np.ndarray:
            with self._lock:
                return np.asarray(_Lease(self._main.view(tensor_index), self._views))

        return view

    def reset_all_variables(self) -> None:
        with self._lock:
            self._session.reset_variable_tensors(0)

    def get_input_details(self) -> list[Details]:
        return [details.tensor_details(self._main, tensor) for tensor in self._main.declared.inputs]

    def get_output_details(self) -> list[Details]:
        return [details.tensor_details(self._main, tensor) for tensor in self._main.declared.outputs]

    def get_tensor_details(self, subgraph_index: int = 0) -> list[Details]:
        subgraph = self._subgraph(subgraph_index)
        return [details.tensor_details(subgraph, tensor) for tensor in subgraph.graph.tensors]

    def num_subgraphs(self) -> int:
        return len(self._session.engine.source.module.graphs)

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {
            key: {end: list(indices) for end, indices in signature.items()}
            for key, signature in self._get_full_signature_list().items()
        }

    def get_signature_runner(self, signature_key: str | None = None) -> SignatureRunner:
        return SignatureRunner(self, signature_key)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_lock", "_views")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _views=set())
        self._new_lock()

    # TFLite's private methods, which programs call all the same.

    @property
    def _interpreter(self) -> Wrapper:
        return Wrapper(self)

    def _get_full_signature_list(self) -> dict[str, dict[str, dict[str, int]]]:
        return {
            key: {"inputs": dict(sorted(signature.inputs.items())), "outputs": dict(sorted(signature.outputs.items()))}
            for key, signature in self._session.engine.source.module.signatures.items()
        }

    def _get_tensor_details(self, tensor_index: int, subgraph_index: int = 0) -> Details:
        subgraph = self._subgraph(subgraph_index)
        return details.tensor_details(subgraph, subgraph.tensor(int(tensor_index)))

    def _get_ops_details(self) -> list[Details]:
        return [details.operator_details(index, *entry) for index, entry in enumerate(details.operators(self._main))]

    def _get_op_details(self, op_index: int) -> Details:
        entries, index = details.operators(self._main), int(op_index)
        if not 0 <= index < len(entries):
            raise ValueError(f"there is no node {index}; the indices go from 0 to {len(entries) - 1}")
        return details.operator_details(index, *entries[index])

    def _safe_to_run(self) -> bool:
        return not self._views

    def _ensure_safe(self) -> None:
        if self._views:
            raise RuntimeError(
                "an array from tensor(), or a slice of one, is still alive; "
                "keep the function that tensor() gives rather than its result, or use get_tensor()"
            )

    def _native_handle(self) -> NoReturn:
        raise RuntimeError("litejit has no C++ interpreter to hand out; use set_tensor(), invoke() and get_tensor()")

    def _subgraph(self, index: int) -> Subgraph:
        if index not in self._subgraphs:
            if not 0 <= operator.index(index) < self.num_subgraphs():
                raise ValueError(f"there is no subgraph {index}; the model has {self.num_subgraphs()}")
            self._subgraphs.setdefault(index, Subgraph(self._session, int(index)))
        return self._subgraphs[index]

    def _set_threads(self, num_threads: int) -> None:
        with self._lock:
            engine = self._session.engine
            self._session.use(Engine(engine.source, replace(engine.options, threads=_threads(num_threads))))
            for subgraph in self._subgraphs.values():
                subgraph.rebuild()


class InterpreterWithCustomOps(Interpreter):
    """Takes no native registerers: custom operators are Python functions here."""

    def __init__(self, custom_op_registerers: Sequence[Any] | None = None, **kwargs: Any) -> None:
        if custom_op_registerers:
            raise ValueError("litejit cannot call native custom operators; use litejit.register_operator() instead")
        super().__init__(**kwargs)


class SignatureRunner:
    """Runs one signature by the names of its inputs, resizing and allocating as they need."""

    def __init__(self, interpreter: Interpreter | None = None, signature_key: str | None = None) -> None:
        if interpreter is None:
            raise ValueError("a SignatureRunner needs an interpreter; get one from its get_signature_runner()")
        signature = find_signature(interpreter._session.engine.source.module, signature_key)
        self._interpreter = interpreter
        self._subgraph = interpreter._subgraph(signature.graph)
        self._inputs, self._outputs = dict(sorted(signature.inputs.items())), dict(sorted(signature.outputs.items()))

    def __call__(self, /, **inputs: ArrayLike) -> dict[str, Any]:
        arrays = map(np.asarray, in_order(list(self._inputs), (), inputs))
        given, subgraph = dict(zip(self._inputs.values(), arrays, strict=True)), self._subgraph
        with self._interpreter._lock:
            for index, array in given.items():
                if array.shape != subgraph.shapes.get(index):
                    subgraph.resize(index, array.shape)
            subgraph.allocate()
            for index, array in given.items():
                subgraph.set(index, array)
            subgraph.invoke()
            return {name: subgraph.get(index) for name, index in self._outputs.items()}

    def get_input_details(self) -> dict[str, Details]:
        return self._details(self._inputs)

    def get_output_details(self) -> dict[str, Details]:
        return self._details(self._outputs)

    def _details(self, indices: dict[str, int]) -> dict[str, Details]:
        describe = self._interpreter._get_tensor_details
        return {name: describe(index, self._subgraph.index) for name, index in indices.items()}


class _Lease:
    """The base of a view and of all its slices. It keeps their memory valid, and is listed while any is alive."""

    def __init__(self, array: np.ndarray, leases: set[int]) -> None:
        self.__array_interface__ = array.__array_interface__
        self._array, self._leases = array, leases
        leases.add(id(self))

    def __del__(self) -> None:
        self._leases.discard(id(self))


def _threads(num_threads: int | None) -> int:
    """As TFLite documents it: None and 0 mean one thread, and -1 leaves the choice to us."""
    if num_threads is not None and not isinstance(num_threads, Integral):
        raise ValueError(f"num_threads must be an integer, not {num_threads!r}")
    return int(num_threads or 1)
