"""LiteRT's `CompiledModel`, and the module that stands in for `ai_edge_litert.compiled_model`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from operator import attrgetter
from typing import Any, TypeVar

from litejit.api import compiled_model_options as litert
from litejit.api.compiled_model_options import *  # noqa: F403
from litejit.api.subgraph import Subgraph
from litejit.api.tensor_buffer import TensorBuffer
from litejit.delegate import aligned
from litejit.graph import STRING, Signature, Tensor
from litejit.runtime import options as runtime
from litejit.runtime.engine import open_engine
from litejit.runtime.file import ModelLike, open_file
from litejit.runtime.instance import Instance
from litejit.runtime.locks import Locked

__all__ = ["CompiledModel", "TensorBuffer", "AcceleratorDelegationMetrics", "DelegationMetrics", *litert.__all__]

Details = dict[str, Any]
AcceleratorDelegationMetrics = DelegationMetrics = Details
Item = TypeVar("Item")

_DESTROYED = attrgetter("destroyed")
_ENDS = ("inputs", "outputs")


class CompiledModel(Locked, AbstractContextManager):
    """It has LiteRT's methods and, as there, its errors are RuntimeErrors. Runs from several threads take turns."""

    def __init__(self, model: ModelLike, hardware_accel: Any = None, environment: Any = None, options: Any = None):
        if options is not None and hardware_accel is not None:
            raise ValueError("give either options or hardware_accel, not both")
        options = options or litert.Options(hardware_accel or litert.HardwareAccelerator.CPU)
        if not options.hardware_accelerators & litert.HardwareAccelerator.CPU:
            raise RuntimeError("add HardwareAccelerator.CPU to the accelerators; LITEJIT_DEVICE=cuda chooses a GPU")
        cpu, self.environment = options.cpu_options, environment or litert.Environment.create()
        settings = runtime.Options(cpu.num_threads or 1, reference=cpu.kernel_mode == litert.CpuKernelMode.REFERENCE)
        with _as_runtime_error():
            instance = Instance(open_engine(open_file(model, use_cache=True), settings))
        signatures = instance.engine.outline.signatures or {"<placeholder signature>": Signature(0, {}, {})}
        self._entries = {key: _EntryPoint(instance, signature) for key, signature in signatures.items()}
        self.renew_lock()

    @classmethod
    def from_file(cls, model_path: ModelLike, *options: Any, **named: Any) -> CompiledModel:
        return cls(model_path, *options, **named)

    @classmethod
    def from_buffer(cls, model_data: ModelLike, *options: Any, **named: Any) -> CompiledModel:
        return cls(model_data, *options, **named)

    def close(self, *_error: object) -> None:
        self._entries = {}

    __exit__ = close

    def get_signature_list(self) -> dict[str, Details]:
        return {key: {end: list(names) for end, names in entry.ends.items()} for key, entry in self._entries.items()}

    def get_signature_by_index(self, index: int) -> Details:
        key = _pick(dict(enumerate(self._entries)), index, "signature")
        return {"key": key, **self.get_signature_list()[key]}

    def get_num_signatures(self) -> int:
        return len(self._entries)

    def get_signature_index(self, key: str) -> int:
        return list(self._entries).index(key) if key in self._entries else -1 if key else 0

    def get_input_tensor_details(self, signature_key: str) -> dict[str, Details]:
        return self._entry(signature_key).details("inputs")

    def get_output_tensor_details(self, signature_key: str) -> dict[str, Details]:
        return self._entry(signature_key).details("outputs")

    def get_input_buffer_requirements(self, input_index: int, signature_index: int = 0) -> Details:
        return self._entry(signature_index).requirements("inputs", input_index)

    def get_output_buffer_requirements(self, output_index: int, signature_index: int = 0) -> Details:
        return self._entry(signature_index).requirements("outputs", output_index)

    def is_fully_accelerated(self) -> bool:
        """Whether no node of any signature runs on the reference."""
        return not any(entry.graph.allocate().plan.uncompiled for entry in self._entries.values())

    def is_non_cpu_fully_accelerated(self) -> bool:
        return False

    def get_delegation_metrics(self) -> Details:
        """A node counts as delegated unless it runs on the reference."""
        graphs = {entry.graph.index: entry.graph for entry in self._entries.values()}.values()
        plans = [graph.allocate().plan for graph in graphs]
        total = sum(len(graph.instance.engine.file.module.graphs[graph.index].nodes) for graph in graphs)
        left = sum(len({step.nodes[0] for step in plan.uncompiled}) for plan in plans)
        parts = sum(part.compiled for plan in plans for part in plan.partitions)
        cpu: Details = {"accelerator_name": "CpuAccelerator", "hardware_type": int(litert.HardwareAccelerator.CPU)}
        cpu |= {"delegated_node_count": total - left, "partition_count": parts}
        return {"total_node_count": total, "accelerators": [cpu]}

    def create_input_buffer_by_name(self, signature_key: str, input_name: str) -> TensorBuffer:
        return self._entry(signature_key).new_buffer("inputs", input_name)

    def create_output_buffer_by_name(self, signature_key: str, output_name: str) -> TensorBuffer:
        return self._entry(signature_key).new_buffer("outputs", output_name)

    def create_input_buffers(self, signature_index: int) -> list[TensorBuffer]:
        entry = self._entry(signature_index)
        return [entry.new_buffer("inputs", name) for name in entry.ends["inputs"]]

    def create_output_buffers(self, signature_index: int) -> list[TensorBuffer]:
        entry = self._entry(signature_index)
        return [entry.new_buffer("outputs", name) for name in entry.ends["outputs"]]

    def resize_input_tensor(self, input_index: int, dims: Any, signature_index: int = 0, strict: bool = True) -> None:
        entry = self._entry(signature_index)
        with self.lock, _as_runtime_error():
            entry.graph.resize(_pick(entry.ends["inputs"], input_index, "input").index, tuple(map(int, dims)), strict)

    def resize_input_tensor_by_name(self, signature_key: str, input_name: str, dims: Any, strict: bool = True) -> None:
        names = self.get_signature_list().get(signature_key, {}).get("inputs", [])
        if input_name not in names:
            raise ValueError(f"there is no signature {signature_key!r} with an input {input_name!r}")
        self.resize_input_tensor(names.index(input_name), dims, self.get_signature_index(signature_key), strict)

    def run_by_name(self, signature_key: str, input_map: Mapping[str, Any], output_map: Mapping[str, Any]) -> None:
        """An input that is left out keeps the buffer that it had in the last run."""
        entry = self._entry(signature_key)
        with self.lock:
            given = dict(zip(entry.ends["inputs"], entry.inputs, strict=False)) | dict(input_map)
            inputs = [_pick(given, name, "input buffer") for name in entry.ends["inputs"]]
            entry.run(inputs, [_pick(output_map, name, "output buffer") for name in entry.ends["outputs"]])

    def run_by_index(self, signature_index: int, input_buffers: Sequence[Any], output_buffers: Sequence[Any]) -> None:
        with self.lock:
            self._entry(signature_index).run(list(input_buffers), list(output_buffers))

    def _entry(self, key: int | str) -> _EntryPoint:
        if not self._entries:
            raise RuntimeError("the model has been closed")
        return _pick(self._entries, key, "signature") if key else next(iter(self._entries.values()))


class _EntryPoint:
    """A signature, and the buffers that its workspace is bound to."""

    def __init__(self, instance: Instance, signature: Signature) -> None:
        self.graph = Subgraph(instance, signature.graph)
        self.ends = {end: _named(getattr(self.graph.declared, end), getattr(signature, end)) for end in _ENDS}
        self.inputs: list[TensorBuffer] = []
        self._bound: tuple[object, ...] = (None,)  # the workspace's own list of inputs, and the buffers
        self._direct = False  # whether the workspace writes to the output buffers themselves

    def details(self, end: str) -> dict[str, Details]:
        return {
            name: {"name": x.name, "index": x.index, "dtype": x.dtype.name, "shape": self._shape(end, x)}
            for name, x in self.ends[end].items()
        }

    def requirements(self, end: str, position: int) -> Details:
        tensor = _pick(self.ends[end], position, end[:-1])
        return {"buffer_size": math.prod(self._shape(end, tensor)) * tensor.dtype.itemsize, "supported_types": [1]}

    def new_buffer(self, end: str, name: str) -> TensorBuffer:
        if (tensor := _pick(self.ends[end], name, end[:-1])).dtype == STRING:
            raise RuntimeError(f"a buffer cannot hold the strings of {tensor.name!r}; use Interpreter")
        return TensorBuffer(aligned.zeros(tuple(self._shape(end, tensor)), tensor.dtype))

    def run(self, inputs: list[TensorBuffer], outputs: list[TensorBuffer]) -> None:
        workspace = self.graph.workspace  # which another signature of the same graph may have bound since
        stale = self._bound[1:] != (inputs, outputs) or any(map(_DESTROYED, inputs + outputs))
        if stale or workspace is None or workspace.inputs is not self._bound[0]:
            self._bind(inputs, outputs)
            workspace = self.graph.allocate()
        workspace.run()
        if not self._direct:
            for buffer, result in zip(outputs, workspace.outputs, strict=True):
                buffer.write(result)

    def _bind(self, inputs: list[TensorBuffer], outputs: list[TensorBuffer]) -> None:
        tensors, counts = self.graph.declared.inputs, [len(self.ends[end]) for end in _ENDS]
        if [len(inputs), len(outputs)] != counts:
            raise RuntimeError(f"the signature takes {counts[0]} input and {counts[1]} output buffers")
        for tensor, buffer in zip(tensors, inputs, strict=True):
            if len(buffer.shape) == len(tensor.shape):  # host memory of another rank need only have the right size
                self.graph.resize(tensor.index, buffer.shape, strict=True)
            if (buffer.dtype, math.prod(buffer.shape)) != (tensor.dtype, math.prod(self.graph.shapes[tensor.index])):
                raise RuntimeError(f"input {tensor!r} was given a buffer of {buffer.dtype}{list(buffer.shape)}")
        workspace = self.graph.allocate()
        arrays = [buffer.view(x.shape, x.dtype) for buffer, x in zip(inputs, workspace.inputs, strict=True)]
        pairs = () if workspace.dynamic else zip(outputs, workspace.outputs, strict=True)
        targets = [buffer.view(y.shape, y.dtype) for buffer, y in pairs]
        self._direct = not workspace.dynamic and aligned.can_write(targets, arrays, workspace.in_place)
        workspace.bind(arrays, targets if self._direct else [aligned.empty(y.shape, y.dtype) for y in targets])
        self.inputs, self._bound = inputs, (workspace.inputs, inputs, outputs)

    def _shape(self, end: str, tensor: Tensor) -> list[int]:
        if end == "inputs":
            return list(self.graph.shapes[tensor.index])
        return list(self.graph.allocate().outputs[self.graph.declared.outputs.index(tensor)].shape)


def _named(tensors: Sequence[Tensor], indices: Mapping[str, int]) -> dict[str, Tensor]:
    """A name that is met again, as in a file whose names were stripped, gets the tensor's position after it."""
    names, found = {index: name for name, index in indices.items()}, dict[str, Tensor]()
    for position, tensor in enumerate(tensors):
        name = names.get(tensor.index, tensor.name)
        found[f"{name}#{position}" if name in found else name] = tensor
    return found


def _pick(items: Mapping[Any, Item], key: int | str, what: str) -> Item:
    """By name or by position."""
    table: Mapping[Any, Item] = items if isinstance(key, str) else dict(enumerate(items.values()))
    if (item := table.get(key)) is None:
        raise RuntimeError(f"there is no {what} {key!r} among {list(items)}")
    return item


@contextmanager
def _as_runtime_error() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise RuntimeError(str(error)) from error
