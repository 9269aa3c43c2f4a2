"""One inference on an emulated Arm core, by litejit and by LiteRT's own arm64 wheel, as counts of what it executes."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import platformdirs
import xxhash

from litejit.codegen import isa
from litejit.codegen.dsl import Function, Ptr
from litejit.codegen.dsl.machine import Constant
from litejit.delegate.aligned import LINE
from litejit.delegate.cpu import compiler, driver, objects
from litejit.delegate.cpu.schedule import Schedule
from litejit.delegate.cpu.steps import Step
from litejit.format import read
from litejit.graph import Tensor
from litejit.passes.specialize import specialize

from .counting import MARK, Block, Counts, call, trace

LITERT = "ai-edge-litert==2.5.1"
_LIBRARIES = Path("/usr/aarch64-linux-gnu")
_HOME = platformdirs.user_cache_path("litejit-arm-counts")


class Core(NamedTuple):
    isa: str
    part: int  # its number in /proc/cpuinfo
    features: str  # and its features there
    models: tuple[str, ...]  # llvm-mca's, of cores that run the same code


_BASE = "fp asimd cpuid"
_DOTPROD = f"{_BASE} atomics fphp asimdhp asimdrdm asimddp"
CORES = {
    "cortex-a76": Core("neon-dotprod", 0xD0B, _DOTPROD, ("neoverse-n1", "cortex-a55")),
    "cortex-a72": Core("neon", 0xD08, _BASE, ("cortex-a72", "cortex-a53")),
    "max": Core("neon-i8mm", 0xD49, f"{_DOTPROD} i8mm", ("neoverse-n2",)),
}


class Profile(NamedTuple):
    steps: dict[Step, Counts]  # each with the driver's work for its calls
    kernels: dict[str, Counts]  # by symbol

    @property
    def whole(self) -> Counts:
        return sum(self.kernels.values(), Counter())


def run_litejit(content: bytes, core: str) -> Profile:
    """The JIT's driver, kernels and schedule are linked into a program, so that no Python is emulated."""
    part, target = compiler.whole(specialize(read(content)), "count"), isa.named(CORES[core].isa)
    steps, schedule = compiler.plan(part, target, 1, "float32")
    kernels = [objects.generate(kernel, target) for kernel in schedule.kernels]
    words, markers = _marked(schedule, kernels)
    tables = [Constant("schedule", words.tobytes()), Constant("weights", schedule.weights.segments[0].tobytes())]
    model = Constant("model", [item.name for item in (*tables, *markers)])
    inputs = [Constant(f"input_{number}", _noise(tensor).tobytes()) for number, tensor in enumerate(part.inputs)]
    counted = [*kernels, *driver.functions(target)]
    code = target.machine().object([_main(schedule, inputs), *counted], [*tables, *markers, model, *inputs])

    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "program")
        program.with_suffix(".o").write_bytes(code)
        subprocess.run(["aarch64-linux-gnu-gcc", "-no-pie", "program.o", "-o", program], cwd=folder, check=True)
        spans, places = trace([program], core, _LIBRARIES, dict(os.environ)), _places(program)
    owners = {address: function.name for function in counted for address in places[function.name]}
    profile = Profile({}, {function.name: Counter() for function in counted})
    for number, step in enumerate(steps):
        ours = Counter({block: runs for block, runs in spans.get(number, {}).items() if block.address in owners})
        profile.steps[step] = ours
        for block, runs in ours.items():
            profile.kernels[owners[block.address]][block] += runs
    return profile


def _marked(schedule: Schedule, kernels: list[Function]) -> tuple[np.ndarray, list[Function]]:
    """The schedule's words, with each call sent through a function that then ends a span for its step."""
    words, numbers = schedule.words.copy(), {}
    at = words[words[driver.Header.TASKS]]
    while at < len(words):
        kernel, step, arguments = words[at : at + 3].tolist()
        words[at] = numbers.setdefault((kernel, step), len(numbers))
        at += 3 + arguments
    markers = [Function(f"marker_{number}") for number in numbers.values()]
    for k, (kernel, step) in zip(markers, numbers, strict=True):
        status = k.call(kernels[kernel].name, k.parameters[0])
        call(k, "syscall", MARK, step)
        k.leave(status)
    return words, markers


def _main(schedule: Schedule, inputs: list[Constant]) -> Function:
    k = Function("main", 0)
    sizes = schedule.arena_size, *schedule.io_sizes
    arena, *tensors = (Ptr.at(call(k, "memalign", LINE, size)) for size in sizes)
    for tensor, source in zip(tensors, inputs, strict=False):
        call(k, "memcpy", tensor, Ptr(k, f"@{source.name}"), len(source.content))
    driver.write_io(io := k.stack(8 * (driver.Io.TENSORS + len(tensors))), 1, tensors)
    k.leave(k.call(driver.RUN, Ptr(k, "@model"), arena, io, Ptr.at(k.index(0))))
    return k


def _noise(tensor: Tensor) -> np.ndarray:
    """Wider integers may be indices, so they are zero."""
    noisy = tensor.dtype.kind == "f" or tensor.quantization
    return np.random.default_rng(0).integers(0, 256 if noisy else 1, tensor.shape).astype(tensor.dtype)


def _places(program: Path) -> dict[str, range]:
    """The addresses of each function's instructions."""
    symbols = subprocess.run(["aarch64-linux-gnu-nm", "-S", program], capture_output=True, text=True, check=True)
    rows = (line.split() for line in symbols.stdout.splitlines())
    spans = {row[3]: (int(row[0], 16), int(row[1], 16)) for row in rows if len(row) == 4}
    return {name: range(start, start + size, 4) for name, (start, size) in spans.items()}


# Only the second `invoke` is in the span of tag 1, because the first packs weights.
_INVOKE = f"""
import ctypes, sys
import numpy as np
from ai_edge_litert.interpreter import Interpreter
interpreter, syscall = Interpreter(model_path=sys.argv[1], num_threads=1), ctypes.CDLL(None).syscall
interpreter.allocate_tensors()
for tag in 0, 1:
    for x in interpreter.get_input_details():
        top = 256 if np.dtype(x["dtype"]).kind == "f" or x["quantization"][0] else 1
        interpreter.set_tensor(x["index"], np.random.default_rng(0).integers(0, top, x["shape"]).astype(x["dtype"]))
    syscall({MARK}, 0)
    interpreter.invoke()
    syscall({MARK}, tag)
"""


def run_litert(content: bytes, core: str) -> Counts:
    """It runs in an emulated Python, which is slow, so the answer is kept in the user's cache folder."""
    kept = _HOME / f"{LITERT}-{core}-{xxhash.xxh3_128_hexdigest(content)}.pickle"
    if not kept.exists():
        python, packages = _install()
        with tempfile.TemporaryDirectory() as folder:
            root = Path(folder)
            _describe_core(root, CORES[core])
            (root / "model.tflite").write_bytes(content)
            environment = {"PATH": os.environ["PATH"], "PYTHONPATH": str(packages), "OPENBLAS_NUM_THREADS": "1"}
            counts = trace([python, "-c", _INVOKE, root / "model.tflite"], core, root, environment)[1]
        kept.write_bytes(pickle.dumps([(*block, runs) for block, runs in counts.items()]))
    return Counter({Block(address, code): runs for address, code, runs in pickle.loads(kept.read_bytes())})


def _install() -> tuple[Path, Path]:
    """An arm64 Python, and the folder that has LiteRT for it."""
    python, packages = _HOME / "python/bin/python3.12", _HOME / LITERT
    if not python.exists():
        create = ["micromamba", "create", "-qy", "-r", _HOME / "mamba", "-p", _HOME / "python", "-c", "conda-forge"]
        environment = os.environ | {"CONDA_OVERRIDE_GLIBC": "2.36"}
        subprocess.run([*create, "--platform", "linux-aarch64", "python=3.12"], env=environment, check=True)
    if not packages.exists():
        platforms = [f"--platform=manylinux{glibc}_aarch64" for glibc in ("2014", "_2_27", "_2_28")]
        install = [sys.executable, "-m", "pip", "install", "-q", "--only-binary=:all:", "--python-version=3.12"]
        subprocess.run([*install, *platforms, "--no-compile", "--target", packages, LITERT], check=True)
    return python, packages


def _describe_core(root: Path, core: Core) -> None:
    """LiteRT chooses its kernels by /proc and /sys, which would otherwise describe the host."""
    (root / "lib").symlink_to(_LIBRARIES / "lib")
    cpus = root / "sys/devices/system/cpu"
    for folder in root / "proc", cpus / "cpu0/topology":
        folder.mkdir(parents=True)
    for name in "possible", "present", "online":
        (cpus / name).write_text("0\n")
    fields = {"processor": 0, "Features": core.features, "CPU implementer": "0x41", "CPU architecture": 8}
    fields |= {"CPU variant": "0x1", "CPU part": hex(core.part), "CPU revision": 1}
    (root / "proc/cpuinfo").write_text("".join(f"{name}\t: {value}\n" for name, value in fields.items()) + "\n")
