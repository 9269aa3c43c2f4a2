"""Calls on PyTorch's and CuPy's arrays, which stay on the GPU.

The library allocates the outputs, and the kernels go into its current stream. So a call is ordered like one of the
library's own operations, and returns without waiting.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from litejit.delegate import aligned
from litejit.delegate.cuda.dlpack import CUDA, Borrowed, borrow
from litejit.delegate.cuda.driver import Device, call, download, upload
from litejit.delegate.cuda.executable import CudaExecutable
from litejit.graph import Shape, Tensor
from litejit.graph.sizes import batched

_ALIGNMENT = 16  # of the kernels' widest accesses


class Model(Protocol):
    inputs: tuple[Tensor, ...]
    feedback: Any

    def plan_for(self, shapes: Sequence[Shape]) -> tuple[Any, Any]: ...

    def run(self, inputs: Sequence[Any]) -> list[np.ndarray]: ...


class Library(NamedTuple):
    stream: int
    empty: Callable[[Shape, np.dtype], Any]
    copy: Callable[[Any], Any]  # to a contiguous array


def _torch(torch: Any, ordinal: int) -> Library:
    return Library(
        torch.cuda.current_stream(ordinal).cuda_stream,
        lambda shape, dtype: torch.empty(shape, dtype=getattr(torch, dtype.name), device=f"cuda:{ordinal}"),
        lambda array: array.clone(memory_format=torch.contiguous_format),
    )


def _cupy(cupy: Any, ordinal: int) -> Library:
    return Library(cupy.cuda.get_current_stream().ptr, cupy.empty, lambda array: array.copy(order="C"))


# The name of the class of its arrays, that of the context which selects a device, and how to use it there.
_LIBRARIES = {"torch": ("Tensor", "device", _torch), "cupy": ("ndarray", "Device", _cupy)}


def _home(value: Any) -> str | None:
    """The library of an array that is on a GPU."""
    for name, (kind, _, _) in _LIBRARIES.items():
        arrays: Any = getattr(sys.modules.get(name), kind, ())
        if isinstance(value, arrays) and value.__dlpack_device__()[0] == CUDA:
            return name
    return None


def call_on_device(model: Model, inputs: Sequence[Any], device: Device) -> list[Any] | None:
    """The outputs as arrays of the inputs' library, or None if no input is on a GPU."""
    homes = [None if type(value) is np.ndarray else _home(value) for value in inputs]
    if not (names := list(set(filter(None, homes)))):
        return None
    if len(names) > 1:
        raise ValueError("the inputs mix PyTorch's arrays and CuPy's, which have different streams; use one of them")
    device.check_process()
    for value, home in zip(inputs, homes, strict=True):
        if home and (ordinal := value.__dlpack_device__()[1]) != device.ordinal:
            raise ValueError(f"an input is on cuda:{ordinal}, but the model is on cuda:{device.ordinal}")
    module, (_, selecting, use) = sys.modules[names[0]], _LIBRARIES[names[0]]
    with getattr(module.cuda, selecting)(device.ordinal):  # PyTorch exports arrays only from its current device
        return _call(model, inputs, homes, use(module, device.ordinal), device)


def _call(
    model: Model, inputs: Sequence[Any], homes: Sequence[str | None], library: Library, device: Device
) -> list[Any]:
    copies: list[Any] = []  # which must live until their readers are queued

    def usable(value: Any) -> Borrowed:
        if not (view := borrow(value)).contiguous or view.address % _ALIGNMENT:
            copies.append(library.copy(value))
            return borrow(copies[-1])
        return view

    views = [usable(value) if home else None for value, home in zip(inputs, homes, strict=True)]
    if (outputs := _in_place(model, views, library)) is not None:
        return outputs
    return _through_host(model, inputs, views, library, device)


def _in_place(model: Model, views: Sequence[Borrowed | None], library: Library) -> list[Any] | None:
    """None unless the inputs are just what the model takes, and it runs wholly on the GPU."""
    given, forms = list(filter(None, views)), [(x.dtype, len(x.shape)) for x in model.inputs if not x.bits]
    if model.feedback is not None or len(given) != len(views) or [(x.dtype, len(x.shape)) for x in given] != forms:
        return None
    plan, route = model.plan_for([view.shape for view in given])
    if plan.cut or len(plan.partitions) != 1 or not isinstance((part := plan.partitions[0]).executable, CudaExecutable):
        return None
    if not route.rows or set(part.outputs) != set(plan.outputs) or len(part.outputs) != len(plan.outputs):
        return None
    outputs = [library.empty(batched(y.shape, route.rows), y.dtype) for y in plan.outputs]
    addresses = dict(
        zip((*plan.inputs, *plan.outputs), (x.address for x in (*given, *map(borrow, outputs))), strict=True)
    )
    part.executable.run_on_device([addresses[x] for x in (*part.inputs, *part.outputs)], route.rows, library.stream)
    return outputs


def _through_host(
    model: Model, inputs: Sequence[Any], views: Sequence[Borrowed | None], library: Library, device: Device
) -> list[Any]:
    arrays = [
        aligned.empty(view.shape, view.dtype) if view else value for value, view in zip(inputs, views, strict=True)
    ]
    with device:
        for array, view in zip(arrays, views, strict=True):
            if view:
                download(array, view.address, library.stream)
        call("cuStreamSynchronize", library.stream)
    results = model.run(arrays)
    outputs = [y if y.dtype.hasobject else library.empty(y.shape, y.dtype) for y in results]
    with device:
        for output, result in zip(outputs, results, strict=True):
            if output is not result:
                upload(borrow(output).address, result, library.stream)
        call("cuStreamSynchronize", library.stream)
    return outputs
