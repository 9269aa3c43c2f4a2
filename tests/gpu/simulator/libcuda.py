"""A stand-in for NVIDIA's driver library, which the real `cuda-bindings` loads and calls as it would the real one.

A stream does its work only when something waits for it, so a missing wait gives a wrong result. Whatever the real
driver would refuse, and whatever a kernel does wrong, is raised by `Driver.check`.
"""

import ctypes
import itertools
import subprocess
import tempfile
import threading
import time
from collections import Counter, deque
from ctypes import c_char_p, c_float, c_int, c_size_t, c_uint, c_uint64
from functools import cache, partial
from pathlib import Path

import numpy as np

from litejit.codegen.dsl import Function, Ptr, i64
from litejit.codegen.dsl.machine import Machine, host_triple
from tests.gpu.simulator.kernel import parse
from tests.gpu.simulator.memory import Fault, Global

OUT_OF_MEMORY, NO_DEVICE, FAILED = 2, 100, 999
_CONTEXT = 0x1000  # plus the device's ordinal
_ATTRIBUTES = {75: "major", 76: "minor", 16: "multiprocessors"}
P = c_uint64  # a pointer or a handle

_FUNCTIONS = {}


def _api(*types, gives=None, needs_context=True):
    """`types` are those of the C function's parameters, after the pointer to what it `gives`."""

    def register(method):
        _FUNCTIONS[method.__name__] = types, gives, needs_context
        return method

    return register


class Refusal(Exception):
    """A status that the driver returns in the ordinary course of things."""


class _NodeParameters(ctypes.Structure):
    _fields_ = (("function", P), ("sizes", c_uint * 7), ("parameters", P), ("extra", P), ("kernel", P), ("context", P))


def _host(address, size):
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


class Driver:
    def __init__(self):
        self.devices, self.major, self.minor, self.multiprocessors = 2, 8, 0, 1
        self.free = lambda: 1 << 32  # bytes
        self.memory, self.calls, self.errors = Global(), Counter(), []
        self.objects = {0: deque()}  # by handle; 0 is the default stream
        self.entry = ctypes.CFUNCTYPE(c_int, c_char_p, P, c_int, c_uint64, P)(self.find)
        self._pinned, self._callbacks = {}, {"cuGetProcAddress": self.entry}
        self._handles, self._lock, self._local = itertools.count(0x10000, 16), threading.RLock(), threading.local()

    def check(self):
        errors, self.errors = self.errors, []
        if errors:
            raise errors[0]
        assert not self._contexts, "a context was left current"

    def find(self, name, result, *_):
        """cuGetProcAddress."""
        name = name.decode()
        if name in _FUNCTIONS and name not in self._callbacks:
            types, gives, _ = _FUNCTIONS[name]
            self._callbacks[name] = ctypes.CFUNCTYPE(c_int, *[P] * bool(gives), *types)(partial(self._enter, name))
        P.from_address(result).value = ctypes.cast(self._callbacks.get(name), ctypes.c_void_p).value or 0
        return 0

    def _enter(self, name, *arguments):
        _, gives, needs_context = _FUNCTIONS[name]
        with self._lock:
            self.calls[name] += 1
            try:
                assert self._contexts or not needs_context, f"{name} was called with no context"
                result = getattr(self, name)(*arguments[bool(gives) :])
                if gives:
                    gives.from_address(arguments[0]).value = result
            except Refusal as refusal:
                return refusal.args[0]
            except Exception as error:
                self.errors.append(error)
                return FAILED
        return 0

    @property
    def _contexts(self):
        return vars(self._local).setdefault("contexts", [])

    def _new(self, value):
        self.objects[handle := next(self._handles)] = value
        return handle

    def _destroy(self, handle):
        del self.objects[handle]

    def _drain(self, queue, until=None):
        while queue and not (until and until["done"]):
            queue.popleft()()

    @_api(c_uint, needs_context=False)
    def cuInit(self, flags):
        if not self.devices:
            raise Refusal(NO_DEVICE)

    @_api(gives=c_int, needs_context=False)
    def cuDeviceGetCount(self):
        return self.devices

    @_api(c_int, gives=c_int, needs_context=False)
    def cuDeviceGet(self, ordinal):
        return range(self.devices)[ordinal]

    @_api(c_int, c_int, gives=c_int, needs_context=False)
    def cuDeviceGetAttribute(self, attribute, device):
        return getattr(self, _ATTRIBUTES[attribute])

    @_api(P, c_int, c_int, needs_context=False)
    def cuDeviceGetName(self, target, length, device):
        ctypes.memmove(target, b"Simulated\0", 10)

    @_api(c_int, gives=P, needs_context=False)
    def cuDevicePrimaryCtxRetain(self, device):
        return _CONTEXT + device

    @_api(P, needs_context=False)
    def cuCtxPushCurrent(self, context):
        assert 0 <= context - _CONTEXT < self.devices
        self._contexts.append(context)

    @_api(gives=P)
    def cuCtxPopCurrent(self):
        return self._contexts.pop()

    @_api(c_size_t, gives=P)
    def cuMemAlloc(self, size):
        assert size
        if size > self.free():
            raise Refusal(OUT_OF_MEMORY)
        return self.memory.allocate(size)

    @_api(P)
    def cuMemFree(self, address):
        self.memory.free(address)

    @_api(c_size_t, c_uint, gives=P)
    def cuMemHostAlloc(self, size, flags):
        array = np.full(size, 0x5A, np.uint8)
        self._pinned[array.ctypes.data] = array
        return array.ctypes.data

    @_api(P)
    def cuMemFreeHost(self, address):
        del self._pinned[address]

    def _is_pinned(self, address, size):
        return any(start <= address and address + size <= start + x.size for start, x in list(self._pinned.items()))

    @_api(P, P, c_size_t, P)
    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        """Pageable memory is read at once, and pinned memory when the stream gets there."""
        pinned = self._is_pinned(source, size)
        data = _host(source, size) if pinned else _host(source, size).copy()

        def copy():
            assert self._is_pinned(source, size) == pinned, "pinned memory was freed during a copy"
            self.memory.bytes(target, size)[:] = data

        self.objects[stream].append(copy)

    @_api(P, P, c_size_t, P)
    def cuMemcpyDtoHAsync(self, target, source, size, stream):
        self.objects[stream].append(lambda: np.copyto(_host(target, size), self.memory.bytes(source, size)))

    @_api(c_uint, gives=P)
    def cuStreamCreate(self, flags):
        return self._new(deque())

    @_api(P)
    def cuStreamSynchronize(self, stream):
        self._drain(self.objects[stream])

    @_api(P, P, c_uint)
    def cuStreamWaitEvent(self, stream, event, flags):
        if record := self.objects[event]["record"]:
            self.objects[stream].append(partial(self._drain, record["queue"], record))

    @_api(c_uint, gives=P)
    def cuEventCreate(self, flags):
        return self._new({"timed": not flags & 2, "record": None})

    @_api(P, P)
    def cuEventRecord(self, event, stream):
        self.objects[event]["record"] = record = {"queue": self.objects[stream], "done": False}
        record["queue"].append(lambda: record.update(done=time.perf_counter()))

    @_api(P)
    def cuEventSynchronize(self, event):
        if record := self.objects[event]["record"]:
            self._drain(record["queue"], record)

    @_api(P, P, gives=c_float)
    def cuEventElapsedTime(self, *events):
        start, end = (self.objects[event]["timed"] and self.objects[event]["record"]["done"] for event in events)
        assert start and end
        return (end - start) * 1000

    @_api(c_char_p, gives=P)
    def cuModuleLoadData(self, ptx):
        return self._new(ptx.decode())

    @_api(P, c_char_p, gives=P)
    def cuModuleGetFunction(self, module, name):
        assert f".entry {name.decode()}(" in self.objects[module]
        return module

    def _kernel(self, function, sizes, parameters):
        """The arguments are read now."""
        kernel, (blocks, *flat, threads, y, z, dynamic) = parse(self.objects[function]), sizes
        assert (*flat, y, z, dynamic) == (1, 1, 1, 1, 0)
        places = (P * len(kernel.parameters)).from_address(parameters)
        pairs = zip(kernel.parameters.items(), places, strict=True)
        arguments = {name: _host(place, dtype.itemsize).view(dtype)[0] for (name, dtype), place in pairs}

        def run():
            if function not in self.objects:
                raise Fault("a module was unloaded before its kernel ran")
            self.calls["kernels"] += 1
            kernel.run(self.memory, blocks, threads, arguments)

        return lambda stream: self.objects[stream].append(run)

    @_api(P, *[c_uint] * 7, P, P, P)
    def cuLaunchKernel(self, function, *rest):
        *sizes, stream, parameters, extra = rest
        assert not extra
        self._kernel(function, sizes, parameters)(stream)

    @_api(c_uint, gives=P)
    def cuGraphCreate(self, flags):
        return self._new({})

    def _add_node(self, graph, dependencies, count, action):
        nodes = self.objects[graph]
        assert (list((P * count).from_address(dependencies)) if count else []) == list(nodes)[-1:], "not a chain"
        nodes[handle := next(self._handles)] = action
        return handle

    @_api(P, P, c_size_t, P, gives=P)
    def cuGraphAddKernelNode(self, graph, dependencies, count, address):
        node = _NodeParameters.from_address(address)
        assert not (node.extra or node.kernel or node.context)
        return self._add_node(graph, dependencies, count, self._kernel(node.function, node.sizes, node.parameters))

    @_api(P, P, c_size_t, P, gives=P)
    def cuGraphAddEventRecordNode(self, graph, dependencies, count, event):
        return self._add_node(graph, dependencies, count, partial(self.cuEventRecord, event))

    @_api(P, c_uint64, gives=P)
    def cuGraphInstantiateWithFlags(self, graph, flags):
        return self._new(list(self.objects[graph].values()))

    @_api(P, P)
    def cuGraphLaunch(self, graph, stream):
        for enqueue in self.objects[graph]:
            enqueue(stream)


for _name in "cuStreamDestroy", "cuEventDestroy", "cuModuleUnload", "cuGraphDestroy", "cuGraphExecDestroy":
    setattr(Driver, _name, Driver._destroy)
    _FUNCTIONS[_name] = (P,), None, True


@cache
def install():
    """Load a libcuda.so.1 whose only function, from which the bindings get all others, leads to a new `Driver`."""
    driver = Driver()
    k = Function("cuGetProcAddress_v2", parameters=5)
    k.leave(k.call(Ptr.at(k.constant(i64, ctypes.cast(driver.entry, ctypes.c_void_p).value)), *k.parameters))
    with tempfile.TemporaryDirectory() as folder:
        code, library = Path(folder, "entry.o"), Path(folder, "libcuda.so.1")
        code.write_bytes(Machine(host_triple()).object([k]))
        subprocess.run(["gcc", "-shared", "-nostdlib", "-Wl,-soname,libcuda.so.1", code, "-o", library], check=True)
        driver.library = ctypes.CDLL(str(library))
    return driver
