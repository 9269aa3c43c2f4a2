"""Running Arm code under qemu.

The emulated process does one thing: it calls the function whose address and arguments it is sent. All the rest, such
as loading code and setting guard pages, is done from here through its C library, on memory that both processes map.
"""

import mmap
import os
import shutil
import struct
import subprocess
import sys
from contextlib import suppress
from functools import cache

import numpy as np

from litejit.codegen import isa as isas
from litejit.codegen.dsl import Function, Ptr, i32, i64, u32, u64
from litejit.codegen.dsl.machine import pointer_size
from litejit.delegate.cpu.driver import Io, io_header
from tests.delegate.scratch import scratch_folder

# The oldest core that has each instruction set, so that a newer instruction is caught.
CPUS = {
    "neon": "cortex-a53",
    "neon-dotprod": "cortex-a76",
    "neon-i8mm": "max",
    "neon32": "cortex-a8",
    "neon32-vfp4": "cortex-a7",
}
_SYSTEMS = {"aarch64": "aarch64-linux-gnu", "arm": "arm-linux-gnueabihf"}
_TOOLS = [tool for architecture, system in _SYSTEMS.items() for tool in (f"qemu-{architecture}", f"{system}-gcc")]
AVAILABLE = sys.platform == "linux" and all(map(shutil.which, _TOOLS))
MISSING = "emulation needs Debian's qemu-user, gcc-aarch64-linux-gnu and gcc-arm-linux-gnueabihf"

_ARGUMENTS = 6
_REQUEST = struct.Struct(f"q{_ARGUMENTS}q456s")  # a function, its arguments and a text; a pipe keeps 512 bytes whole
_TEXT = -(1 << 62)  # as an argument, the address of that text
_RTLD_NOW, _RTLD_GLOBAL = 2, 0x100


def command(isa_name):
    """What goes before a program to run it."""
    architecture = isas.named(isa_name).architecture
    return [f"qemu-{architecture}", "-L", f"/usr/{_SYSTEMS[architecture]}", "-cpu", CPUS[isa_name]]


def tool(name, isa_name):
    """Such as the cross compiler, "gcc"."""
    return f"{_SYSTEMS[isas.named(isa_name).architecture]}-{name}"


def execute(program, arrays, arena, at_end):
    """Run a program on one thread with each buffer against a guard page. Gives its status and the arrays after it."""
    process = _process(program.isa)
    run, _, *kernels = process.load(program.objects, program.symbols)
    tables = [np.zeros(2 + len(kernels), np.int64), np.zeros(Io.TENSORS + len(arrays), np.int64)]
    buffers = [*tables, program.schedule, *program.weights.segments, arena, *arrays]
    page, spans = mmap.PAGESIZE, [buffer.nbytes + -buffer.nbytes % mmap.PAGESIZE for buffer in buffers]
    guards = np.cumsum([0, *(span + page for span in spans)]).tolist()
    size = guards[-1] + page
    offsets = [
        guard + page + (span - buffer.nbytes) * at_end
        for guard, span, buffer in zip(guards, spans, buffers, strict=False)
    ]

    os.ftruncate(process.memory, size)
    base = process.libc("mmap", 0, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, process.memory, 0)
    model, io, schedule, weights, arena_address, *addresses = (base + offset for offset in offsets)
    tables[0][:], tables[1][:] = [schedule, weights, *kernels], [*io_header(1), *addresses]
    for buffer, offset in zip(buffers, offsets, strict=True):
        os.pwrite(process.memory, buffer.tobytes(), offset)
    protections = [(process.symbol(0, "mprotect"), base + guard, page, 0) for guard in guards]
    *failures, status, _ = process.calls(
        *protections, (run, model, arena_address, io, 0), (process.symbol(0, "munmap"), base, size)
    )
    assert not any(failures)
    return status & 0xFFFFFFFF, [
        np.frombuffer(os.pread(process.memory, array.nbytes, address - base), array.dtype).reshape(array.shape).copy()
        for array, address in zip(arrays, addresses, strict=True)
    ]


@cache
def _server(isa_name):
    """The program. It answers requests until its input ends; one for address 0 calls `dlsym`."""
    k, machine = Function("main", 0), isas.named(isa_name).machine()
    word = u32 if pointer_size(machine.triple) == 4 else u64
    request = k.stack(_REQUEST.size)
    k.declarations["dlsym"] = "declare ptr @dlsym(ptr, ptr)"
    with k.forever() as leave_if:
        leave_if(k.intrinsic("read", i32, None, k.constant(i32, 0), request, k.constant(word, _REQUEST.size)) <= 0)
        function, *words = ((request + 8 * n).load(i64) for n in range(1 + _ARGUMENTS))
        text = (request + 8 * (1 + _ARGUMENTS)).address
        target = Ptr.at(function.equals(0).select(Ptr(k, "@dlsym").address, function))
        arguments = ", ".join(str(given.equals(_TEXT).select(text, given).to(word)) for given in words)
        request.store(k.value(word, None, f"call {word.llvm} {target.base}({arguments})").to(i64))
        k.intrinsic("write", i32, None, k.constant(i32, 1), request, k.constant(word, 8))
    (scratch_folder() / "server.o").write_bytes(machine.object([k]))
    subprocess.run([tool("gcc", isa_name), "server.o", "-o", isa_name], cwd=scratch_folder(), check=True)
    return scratch_folder() / isa_name


@cache
def _shared_library(code, isa_name):
    stem = scratch_folder() / str(_shared_library.cache_info().misses)
    stem.with_suffix(".o").write_bytes(code)
    subprocess.run([tool("ld", isa_name), "-shared", f"{stem}.o", "-o", f"{stem}.so"], check=True)
    return f"{stem}.so"


_processes = {}


def _process(isa_name):
    if isa_name not in _processes or _processes[isa_name].child.poll() is not None:
        _processes[isa_name] = _Process(isa_name)
    return _processes[isa_name]


class _Process:
    def __init__(self, isa_name):
        self.memory, pipe = os.memfd_create("buffers"), subprocess.PIPE
        self.child = subprocess.Popen(
            [*command(isa_name), _server(isa_name)],
            stdin=pipe,
            stdout=pipe,
            pass_fds=[self.memory],
            cwd=scratch_folder(),
        )
        self.symbol = cache(lambda library, name: self.calls((0, library, name))[0])
        assert self.libc("dlopen", "libgcc_s.so.1", _RTLD_NOW | _RTLD_GLOBAL)  # the compiler's helpers
        self._open = cache(lambda code: self.libc("dlopen", _shared_library(code, isa_name), _RTLD_NOW))

    def load(self, objects, symbols):
        libraries = [self._open(code) for code in objects]
        return [next(filter(None, (self.symbol(library, name) for library in libraries))) for name in symbols]

    def libc(self, name, *arguments):
        return self.calls((self.symbol(0, name), *arguments))[0]

    def calls(self, *calls):
        """The result of each call, which is a function and its arguments. One argument may be a string."""
        with suppress(BrokenPipeError):  # it can die on one call while later ones are still being sent
            for call in calls:
                text = "".join(item for item in call if isinstance(item, str))
                words = [_TEXT if isinstance(item, str) else item for item in call]
                self.child.stdin.write(_REQUEST.pack(*words, *[0] * (1 + _ARGUMENTS - len(words)), text.encode()))
            self.child.stdin.flush()
        answers = self.child.stdout.read(8 * len(calls))
        assert len(answers) == 8 * len(calls), f"the emulated process died with status {self.child.wait()}"
        return struct.unpack(f"{len(calls)}q", answers)
