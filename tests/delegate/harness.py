"""Running a graph on the delegate alone, with all its memory against guard pages, and checking what it gives.

def test_something(isa):  # the fixture deals the instruction sets
    harness.check(graph, isa)
"""

import ctypes
import dataclasses
import functools
import mmap
import re
import struct
import sys
from unittest import mock

import numpy as np
from llvmlite.binding import ObjectFileRef

from litejit.codegen.isa import runs_here
from litejit.delegate.cpu import chains, compiler, lowering, sharing
from litejit.delegate.cpu.executable import CpuExecutable, CpuFrame
from litejit.graph import Graph, Module, initial_value
from litejit.ops import run_graph
from litejit.passes import specialize as specializing
from litejit.passes.bounds import Crop, bound_sizes
from tests.cases.case import assert_matches
from tests.delegate import emulator, node
from tests.reference import Reference

_NOISE = np.random.default_rng(0).integers(0, 256, 65537, np.uint8)
_LIBC = None if sys.platform == "win32" else ctypes.CDLL(None)


def check(model, isa, inputs=None, expected=None, *, threads=(1, 4), precision="float32", tolerance=1e-5):
    """Assert that the delegate claims all of a graph or module and gives `expected`, or what the reference does.

    Integers must be equal. Floats may differ by `tolerance` times the largest magnitude of their tensor.
    """
    inputs = random_inputs(model) if inputs is None else inputs
    expected = Reference(_module(model))(*inputs) if expected is None else expected
    for count in np.atleast_1d(threads).tolist():
        assert_matches(run(model, isa, inputs, count, precision), expected, tolerance)


def random_inputs(model, seed=0):
    """Integers cover their type's range, and floats are standard normal."""
    generator = np.random.default_rng(seed)

    def draw(tensor):
        if tensor.dtype.kind in "iu":
            limits = np.iinfo(tensor.dtype)
            return generator.integers(limits.min, limits.max, tensor.shape, tensor.dtype, endpoint=True)
        values = generator.standard_normal(tensor.shape)
        return np.asarray(values > 0 if tensor.dtype.kind == "b" else values, tensor.dtype)

    return [draw(tensor) for tensor in _module(model).main.inputs]


def specialize(model, inputs=None):
    return specializing.specialize(_module(model), 0, inputs and tuple(x.shape for x in inputs))


def refusals(model, inputs=None):
    """The delegate's reason for each node that it leaves."""
    return [reason for node in specialize(model, inputs).nodes if (reason := lowering.refusal(node))]


def claims(model):
    """Whether all of it is compiled."""
    return _only_crops(bound_sizes(specialize(model), lowering.refusal).cut) and not refusals(model)


def _only_crops(cut):
    return not cut or (all(isinstance(node.op, Crop) for node in cut.sizing.nodes) and not cut.rest.nodes)


def run(model, isa, inputs, threads=1, precision="float32", state=None):
    """The outputs of one call. Pass the same dict as `state` to carry variables from call to call.

    A kernel that reports a bad run-time index raises IndexError. The code also runs on inputs that are noise, and so
    on indices and lengths far out of range, where it need only stay inside its buffers.
    """
    graph = bound_sizes(specialize(model, inputs), lowering.refusal)
    parts = compiler.split(graph)
    assert _only_crops(graph.cut)
    assert not (left := [f"{node}: {reason}" for node in graph.nodes if (reason := lowering.refusal(node))]), left
    state = {} if state is None else state
    values = dict(zip(graph.inputs, inputs, strict=True))
    for part in parts:
        for variable in (tensor for tensor in part.inputs if tensor.variable):
            values[variable] = state.get(variable, initial_value(variable))
        with eager_threads():
            program = compiler.compile_graph(part, isa, threads, precision)
        arrays = [values[t] for t in part.inputs]
        arrays += [_noise(t.nbytes).view(t.dtype).reshape(t.shape) for t in part.outputs]
        results, again = (execute(program, isa, arrays, at_end) for at_end in (True, False))
        if runs_here(isa) and program.block_count == 1:  # on noise, a loop might run to its limit
            _run_guarded(program, [_noise(x.nbytes).view(x.dtype) for x in arrays], at_end=True)
        for tensor, before, after, repeated in zip((*part.inputs, *part.outputs), arrays, results, again, strict=True):
            assert after.tobytes() == repeated.tobytes(), f"{tensor} depends on where it lies or on the arena's noise"
            if tensor in part.inputs and not tensor.variable:
                assert after.tobytes() == before.tobytes(), f"input {tensor} was written to"
            (state if tensor.variable else values)[tensor] = after
    outputs = [tensor.value if tensor.constant else (values | state)[tensor] for tensor in graph.outputs]
    return run_graph(graph.cut.sizing, outputs) if graph.cut else outputs


def eager_threads():
    """Threads would not pay on graphs as small as the tests', unless meeting and waking them is made free."""
    return mock.patch.multiple(chains, BARRIER=0, WAKING=0)


def general_kernels():
    """Otherwise only programs of many kernels get those with symbolic sizes."""
    return mock.patch.multiple(sharing, MANY_KERNELS=0, HEAVY=np.inf)


def execute(program, isa, arrays, at_end=True):
    """Copies of the arrays as one call leaves them."""
    in_node = isa.name in node.ISAS
    assert in_node or not any(map(undefined_symbols, program.objects)), "the code calls a library"  # Node checks that
    if runs_here(isa):
        status, arrays = _run_guarded(program, arrays, at_end)
    else:
        status, arrays = (node if in_node else emulator).execute(program, arrays, _arena(program, at_end), at_end)
    if status:
        raise IndexError(f"step {status - 1} met a bad index")
    return arrays


def _run_guarded(program, arrays, at_end, rows=1):
    arrays = [guarded(array, at_end) for array in arrays]
    segments = tuple(guarded(segment, at_end, writable=False) for segment in program.weights.segments)
    program = dataclasses.replace(program, weights=program.weights._replace(segments=segments))
    frame = CpuFrame(CpuExecutable(program), guarded(_arena(program, at_end), at_end))
    frame.bind(arrays, rows)
    return frame.run(), arrays


def _arena(program, at_end):
    """It holds the threads' scratch too."""
    return np.roll(_noise(program.arena_size), at_end)


class GuardedFrame:
    """Stands in for a `CpuFrame`, and runs on guarded copies of its arrays, with new noise in the arena each time."""

    def __init__(self, executable, at_end):
        self._program, self._at_end = executable.program, at_end

    def bind(self, arrays, rows=1):
        self._arrays, self._rows = list(arrays), rows

    def unbind(self):
        self._arrays = None

    def run(self):
        status, results = _run_guarded(self._program, self._arrays, self._at_end, self._rows)
        for array, result in zip(self._arrays, results, strict=True):
            if array.tobytes() != result.tobytes():
                array[...] = result
        return status


def guarded_frames(at_end):
    """A context in which the models that are loaded and called get `GuardedFrame`s."""
    return mock.patch.object(CpuExecutable, "allocate", lambda executable, _: GuardedFrame(executable, at_end))


def bound_frame(executable, arrays):
    frame = executable.allocate()
    frame.bind(arrays)
    return frame


@functools.lru_cache(maxsize=16)
def undefined_symbols(code):
    """What an ELF object needs from elsewhere, besides Windows' stack probe and 32-bit Arm's arithmetic routines."""
    elf = ObjectFileRef.from_data(code)
    tables = {part.name(): part.data() for part in elf.sections() if part.name() in (b".symtab", b".strtab")}
    symbols = struct.iter_unpack("<I10xH" if code[4] == 1 else "<I2xH16x", tables.get(b".symtab", b""))
    names = [tables[b".strtab"][at:].partition(b"\0")[0].decode() for at, section in symbols if at and not section]
    supplied = "__chkstk" if sys.platform == "win32" else "__aeabi_(u?[il]div(mod)?|u?l2[fd]|[fd]2u?lz)"
    return [name for name in names if not re.fullmatch(supplied, name)]


def guarded(array, at_end=True, writable=True):
    """A copy with a page that faults right after its last byte, or else right before its first."""
    page = mmap.PAGESIZE
    size = array.nbytes + -array.nbytes % page
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    copy = np.ndarray(array.shape, array.dtype, memory, page + (size - array.nbytes) * at_end)
    copy[...] = array
    _protect(memory, "")
    _protect(memory[page : page + size], "rw" if writable else "r")
    return copy


def _protect(pages, access):
    span = ctypes.c_void_p(pages.ctypes.data), ctypes.c_size_t(pages.size)
    if not pages.size:
        return
    if sys.platform == "win32":
        assert ctypes.windll.kernel32.VirtualProtect(*span, 1 << len(access), ctypes.byref(ctypes.c_ulong()))
    else:
        assert _LIBC.mprotect(*span, mmap.PROT_READ * ("r" in access) | mmap.PROT_WRITE * ("w" in access)) == 0


def _noise(size):
    return np.resize(_NOISE, size)


def _module(model):
    return Module((model,)) if isinstance(model, Graph) else model
