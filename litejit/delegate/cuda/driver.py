"""NVIDIA's driver, through `cuda-bindings`: devices, and the ownership of what is made on them."""

from __future__ import annotations

import contextlib
import ctypes
import os
import weakref
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

LEAST_CAPABILITY = (8, 0)
_NON_BLOCKING, _UNTIMED = 1, 2  # flags of a stream and of an event
_FORKED = (
    "CUDA does not work in a process that was forked after it had started; "
    'use multiprocessing\'s "spawn" start method, or load the model after the fork'
)
_ADVICE = {"CUDA_ERROR_NO_DEVICE": "the driver finds no GPU", "CUDA_ERROR_NOT_INITIALIZED": _FORKED}


class DeviceError(RuntimeError):
    """The GPU cannot be used, or its driver reports a failure."""


class OutOfMemory(DeviceError):
    """What was allocated before stays usable."""


@cache
def api() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise DeviceError("running on a GPU needs NVIDIA's cuda-bindings: pip install 'litejit[cuda]'") from error
    return driver


def call(name: str, *arguments: Any) -> Any:
    """A driver function's result, if it has one. The bindings give a tuple that starts with the status."""
    status, *results = getattr(api(), name)(*arguments)
    if status:
        kind = OutOfMemory if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else DeviceError
        advice = "there is too little memory free for the GPU" if kind is OutOfMemory else _ADVICE.get(status.name)
        raise kind(f"{advice} ({name} gave {status.name})" if advice else f"{name} failed with {status.name}")
    return results[0] if results else None


@cache
def _start() -> int:
    """The id of the process in which the driver started."""
    api()
    try:
        call("cuInit", 0)
    except DeviceError:
        raise
    except RuntimeError as error:  # the bindings found no library to load
        raise DeviceError(f"no NVIDIA driver is installed, so there is no GPU to run on ({error})") from error
    return os.getpid()


class Device:
    """Inside `with device`, driver calls go to its primary context, which PyTorch and CuPy use too."""

    def __init__(self, ordinal: int) -> None:
        self.check_process()
        if ordinal >= (count := call("cuDeviceGetCount")):
            raise DeviceError(f"there is no device cuda:{ordinal}; the driver finds {count}")
        handle, attributes = call("cuDeviceGet", ordinal), api().CUdevice_attribute
        major, minor, self.multiprocessors = (
            call("cuDeviceGetAttribute", getattr(attributes, f"CU_DEVICE_ATTRIBUTE_{name}"), handle)
            for name in ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT")
        )
        self.ordinal, self.name = ordinal, call("cuDeviceGetName", 256, handle).partition(b"\0")[0].decode()
        if (major, minor) < LEAST_CAPABILITY:
            raise DeviceError(
                f"cuda:{ordinal} ({self.name}) has compute capability {major}.{minor}; "
                "litejit needs {}.{} or newer".format(*LEAST_CAPABILITY)
            )
        self._context = call("cuDevicePrimaryCtxRetain", handle)

    @staticmethod
    def check_process() -> None:
        if _start() != os.getpid():
            raise DeviceError(_FORKED)

    def __enter__(self) -> Device:
        self.check_process()
        call("cuCtxPushCurrent", self._context)
        return self

    def __exit__(self, *_: object) -> None:
        api().cuCtxPopCurrent()


open_device = cache(Device)


class KernelCall(NamedTuple):
    function: Any
    blocks: int
    threads: int
    arguments: tuple[int, ...]  # a uint32, and then addresses

    @property
    def parameters(self) -> tuple[tuple[int, ...], tuple[type, ...]]:
        return self.arguments, (ctypes.c_uint32, *[ctypes.c_void_p] * (len(self.arguments) - 1))

    def launch(self, stream: Any) -> None:
        call("cuLaunchKernel", self.function, self.blocks, 1, 1, self.threads, 1, 1, 0, stream, self.parameters, 0)


class Owner:
    """Makes things on the current device, which last as long as it does. Its streams' work may also use `needs`."""

    def __init__(self, device: Device, needs: object = None) -> None:
        self._waits: list[tuple[str, Any]] = []
        self._releases: list[tuple[str, Any]] = []
        weakref.finalize(self, _release, device, self._waits, self._releases, needs).atexit = False

    def _make(self, name: str, *arguments: Any, release: str, wait: str = "") -> Any:
        self._releases.append((release, handle := call(name, *arguments)))
        if wait:
            self._waits.append((wait, handle))
        return handle

    def memory(self, size: int) -> int:
        return int(self._make("cuMemAlloc", max(size, 1), release="cuMemFree"))

    def pinned(self, size: int) -> np.ndarray:
        """Bytes of the host's memory that the GPU copies to and from at full speed, and without blocking."""
        return np.asarray(
            _Bytes(self, int(self._make("cuMemHostAlloc", max(size, 1), 0, release="cuMemFreeHost")), size)
        )

    def stream(self) -> Any:
        return self._make("cuStreamCreate", _NON_BLOCKING, release="cuStreamDestroy", wait="cuStreamSynchronize")

    def event(self, timed: bool = False) -> Any:
        return self._make(
            "cuEventCreate", 0 if timed else _UNTIMED, release="cuEventDestroy", wait="cuEventSynchronize"
        )

    def function(self, ptx: str, symbol: str) -> Any:
        module = self._make("cuModuleLoadData", ptx.encode() + b"\0", release="cuModuleUnload")
        return call("cuModuleGetFunction", module, symbol.encode())

    def graph(self, nodes: Iterable[KernelCall | Any]) -> Any:
        """Kernels, and events to record, in order. It is built, because a capture would restrict other threads."""
        graph, last = call("cuGraphCreate", 0), list[Any]()
        try:
            for node in nodes:
                if isinstance(node, KernelCall):
                    last = [call("cuGraphAddKernelNode", graph, last, len(last), _node_parameters(node))]
                else:
                    last = [call("cuGraphAddEventRecordNode", graph, last, len(last), node)]
            return self._make("cuGraphInstantiate", graph, 0, release="cuGraphExecDestroy")
        finally:
            api().cuGraphDestroy(graph)


def _node_parameters(kernel: KernelCall) -> Any:
    node = api().CUDA_KERNEL_NODE_PARAMS()
    node.func, node.kernelParams = kernel.function, kernel.parameters
    node.gridDimX, node.gridDimY, node.gridDimZ = kernel.blocks, 1, 1
    node.blockDimX, node.blockDimY, node.blockDimZ = kernel.threads, 1, 1
    return node


class _Bytes:
    """The base of an array, which keeps the memory's owner."""

    def __init__(self, owner: Owner, address: int, size: int) -> None:
        self._owner = owner
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (address, False)}


def _release(
    device: Device, waits: Sequence[tuple[str, Any]], releases: Sequence[tuple[str, Any]], needs: object
) -> None:
    """It may run in any thread, and nobody can be told of a failure."""
    with contextlib.suppress(DeviceError), device:
        for name, handle in (*waits, *reversed(releases)):
            getattr(api(), name)(handle)


def upload(target: int, source: np.ndarray, stream: Any) -> None:
    """A contiguous array, in stream order."""
    if source.nbytes:
        call("cuMemcpyHtoDAsync", target, source.ctypes.data, source.nbytes, stream)


def download(target: np.ndarray, source: int, stream: Any) -> None:
    if target.nbytes:
        call("cuMemcpyDtoHAsync", target.ctypes.data, source, target.nbytes, stream)
