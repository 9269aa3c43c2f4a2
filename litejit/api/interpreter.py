"""`Interpreter` and `SignatureRunner`, with the arguments, results and exception types of TFLite's."""

from __future__ import annotations

import enum
import os
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

from litejit.api import details
from litejit.api.arguments import find_signature, in_order
from litejit.api.details import Details
from litejit.api.wrapper import Wrapper, thread_count
from litejit.runtime.engine import open_engine
from litejit.runtime.file import open_file
from litejit.runtime.options import Options


class OpResolverType(enum.Enum):
    """BUILTIN_REF runs the NumPy reference. The others all run the delegate."""

    AUTO = 0
    BUILTIN = 1
    BUILTIN_REF = 2
    BUILTIN_WITHOUT_DEFAULT_DELEGATES = 3


class Interpreter:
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
        device: str | None = None,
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
            raise ValueError('litejit has its own delegate, and takes no other; for a GPU, pass device="cuda"')
        # By value, so that the enum of an installed TFLite will do as well.
        resolver = OpResolverType(getattr(experimental_op_resolver_type, "value", None))
        options = Options(
            thread_count(num_threads), precision, isa, resolver is OpResolverType.BUILTIN_REF, strict, cache, device
        )
        self.experimental_compress_quantization_zero_points = experimental_compress_quantization_zero_points
        engine = open_engine(open_file(os.fsdecode(model_path) if model_path else model, cache), options)
        # The methods use only the mangled name, so that a subclass is free to use any other.
        self._interpreter = self.__core = Wrapper(engine, experimental_preserve_all_tensors)

    def allocate_tensors(self) -> None:
        """Compile the model for its inputs' present shapes. It costs nothing if they have not changed."""
        self.__core.AllocateTensors()

    def resize_tensor_input(self, input_index: int, tensor_size: Sequence[int], strict: bool = False) -> None:
        """With `strict`, only the dimensions that are -1 in the input's `shape_signature` may change."""
        self.__core.ResizeInputTensor(input_index, tensor_size, strict)

    # A tiny model takes less time than a few Python calls do, so the next three make as few as they can.

    def set_tensor(self, tensor_index: int, value: ArrayLike) -> None:
        """Copy in a value of exactly the tensor's type and shape."""
        small = self.__core.main.small_inputs.get(tensor_index)
        if small is not None and type(value) is ndarray and value.shape == small.shape and value.dtype == small.dtype:
            small[...] = value
        else:
            with self.__core.lock:
                self.__core.main.set(tensor_index, value)

    def invoke(self) -> None:
        core = self.__core
        if core.views:
            core.ensure_safe()
        with core.lock:
            core.main.invoke()

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> Any:
        """A copy of any tensor's value. For an intermediate, that is the value which the last invoke gave it."""
        core = self.__core
        if subgraph_index:
            return core.GetTensor(tensor_index, subgraph_index)
        with core.lock:
            return core.main.get(tensor_index)

    def tensor(self, tensor_index: int) -> Callable[[], np.ndarray]:
        """A function that gives a view of the tensor. No view may be alive during an invoke, resize or allocation."""

        def view() -> np.ndarray:
            with self.__core.lock:
                return np.asarray(_Lease(self.__core.main.view(tensor_index), self.__core.views))

        return view

    def reset_all_variables(self) -> None:
        self.__core.ResetVariableTensors()

    def get_input_details(self) -> list[Details]:
        return [details.tensor_details(self.__core.main, tensor) for tensor in self.__core.main.declared.inputs]

    def get_output_details(self) -> list[Details]:
        return [details.tensor_details(self.__core.main, tensor) for tensor in self.__core.main.declared.outputs]

    def get_tensor_details(self, subgraph_index: int = 0) -> list[Details]:
        subgraph = self.__core.subgraph(subgraph_index)
        return [details.tensor_details(subgraph, tensor) for tensor in subgraph.graph.tensors]

    def num_subgraphs(self) -> int:
        return self.__core.NumSubgraphs()

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        signatures = self.__core.GetSignatureDefs().items()
        return {key: {end: list(indices) for end, indices in signature.items()} for key, signature in signatures}

    def get_signature_runner(self, signature_key: str | None = None) -> SignatureRunner:
        return SignatureRunner(self, signature_key)

    # TFLite's private methods, which programs call all the same.

    def _get_full_signature_list(self) -> dict[str, dict[str, dict[str, int]]]:
        return self.__core.GetSignatureDefs()

    def _get_tensor_details(self, tensor_index: int, subgraph_index: int = 0) -> Details:
        return self.__core.tensor_details(tensor_index, subgraph_index)

    def _get_ops_details(self) -> list[Details]:
        return [details.operator_details(at, *entry) for at, entry in enumerate(details.operators(self.__core.main))]

    def _get_op_details(self, op_index: int) -> Details:
        return self.__core.node_details(op_index)

    def _safe_to_run(self) -> bool:
        return not self.__core.views

    def _ensure_safe(self) -> None:
        self.__core.ensure_safe()

    def _native_handle(self) -> NoReturn:
        raise RuntimeError("litejit has no C++ interpreter to hand out; use set_tensor(), invoke() and get_tensor()")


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
        self._core: Wrapper = vars(interpreter)["_Interpreter__core"]
        signature = find_signature(self._core.instance.engine.outline, signature_key)
        self._subgraph_index, self._subgraph = signature.graph, self._core.subgraph(signature.graph)
        self._inputs, self._outputs = dict(sorted(signature.inputs.items())), dict(sorted(signature.outputs.items()))

    def __call__(self, /, **inputs: ArrayLike) -> dict[str, Any]:
        given = dict(zip(self._inputs.values(), in_order(list(self._inputs), (), inputs), strict=True))
        with self._core.lock:
            return dict(zip(self._outputs, self._subgraph.call(given, self._outputs.values()), strict=True))

    def get_input_details(self) -> dict[str, Details]:
        return self._details(self._inputs)

    def get_output_details(self) -> dict[str, Details]:
        return self._details(self._outputs)

    def _details(self, indices: dict[str, int]) -> dict[str, Details]:
        return {name: self._core.tensor_details(index, self._subgraph_index) for name, index in indices.items()}


class _Lease:
    """The base of a view and of all its slices. It keeps their memory valid, and is listed while any is alive."""

    def __init__(self, array: np.ndarray, leases: set[int]) -> None:
        self.__array_interface__ = array.__array_interface__
        self._array, self._leases = array, leases
        leases.add(id(self))

    def __del__(self) -> None:
        self._leases.discard(id(self))
