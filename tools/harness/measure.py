"""The runtimes that are compared, and the one method by which anything is timed.

All run in one process, in alternating short bursts with a pause between, so that each meets the same machine and none
meets another's spinning threads. A call is timed from setting the inputs to having the outputs. Figures are medians.
"""

import math
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

import litejit
from litejit.format import read
from litejit.media.samples import random_input

Call = Callable[[], object]

OURS = "litejit"
APIS = ("load", "Interpreter", "CompiledModel")
# Ratios are to the faster of these: on the CPU the first two, both at float32, and on a GPU the others.
RIVALS = ("LiteRT", "OpenVINO", "PyTorch eager", "PyTorch compiled")


@dataclass(frozen=True)
class Pace:
    rounds: int = 9
    burst: float = 0.04  # seconds
    pause: float = 0.005


QUICK = Pace(rounds=3, burst=0.015)
_WORKERS_ASLEEP = 0.05  # seconds until the peers' idle threads have stopped spinning


@dataclass(frozen=True)
class Setup:
    threads: int = 1
    batch: int | None = None
    api: str = "load"
    precision: str = "float32"
    quick: bool = False
    reference: bool = False
    device: str = "cpu"
    compile: bool = True  # time PyTorch with torch.compile too
    without: tuple[str, ...] = ()  # peers to leave out

    @property
    def pace(self) -> Pace:
        pace = QUICK if self.quick else Pace()
        return pace if self.threads == 1 else Pace(pace.rounds, pace.burst, _WORKERS_ASLEEP)


def time_calls(calls: Mapping[str, Call], pace: Pace) -> dict[str, float]:
    """The median seconds that each call takes."""
    bursts = {name: [] for name in calls}
    for _ in range(pace.rounds):
        for name, call in calls.items():
            time.sleep(pace.pause)
            bursts[name].append(_burst(call, pace.burst))
    return {name: statistics.median(times) for name, times in bursts.items()}


def _burst(call: Call, seconds: float) -> float:
    times, end = [], time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        times.append(time_once(call))
    return statistics.median(times[1:] or times)  # the first call refills the caches and wakes the threads


def time_once(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def random_inputs(content: bytes, batch: int | None = None) -> list[np.ndarray]:
    return [
        random_input(tensor, (batch, *tensor.shape[1:]) if batch and tensor.shape else None)
        for tensor in read(content).main.inputs
    ]


def litejit_call(content: bytes, inputs: list[np.ndarray], setup: Setup) -> Call:
    if setup.api == "Interpreter":
        interpreter = litejit.Interpreter(model_content=content, num_threads=setup.threads, device=setup.device)
        return interpreter_call(interpreter, inputs)
    if setup.api == "CompiledModel":
        return compiled_model_call(content, inputs, setup.threads)
    if setup.device == "cpu":
        return numpy_call(content, inputs, setup)
    from . import pytorch

    return pytorch.waited(_load(content, setup), *pytorch.on_gpu(inputs, setup.device))


def numpy_call(content: bytes, inputs: list[np.ndarray], setup: Setup) -> Call:
    return partial(_load(content, setup), *inputs)


def _load(content: bytes, setup: Setup) -> litejit.Model:
    """On a GPU, a float16 file runs at half precision, as it does in PyTorch."""
    precision = "half" if setup.device != "cpu" and _has(content, "float16") else setup.precision
    return litejit.load(content, device=setup.device, threads=setup.threads, precision=precision)


def _has(content: bytes, *dtypes: str) -> bool:
    return any(tensor.dtype.name in dtypes for tensor in read(content).main.tensors)


def pytorch_call(content: bytes, inputs: list[np.ndarray], setup: Setup, compiled: bool = False) -> Call:
    from . import pytorch

    half = setup.precision == "half" or _has(content, "float16", "int8", "uint8")
    return pytorch.replayed(content, inputs, setup.device, half, compiled)


def compiled_model_call(content: bytes, inputs: list[np.ndarray], threads: int) -> Call:
    """write, run_by_index and read."""
    options = litejit.Options(cpu_options=litejit.CpuOptions(num_threads=threads))
    model = litejit.CompiledModel.from_buffer(content, options=options)
    for position, array in enumerate(inputs):
        model.resize_input_tensor(position, array.shape, strict=False)
    sources, targets = model.create_input_buffers(0), model.create_output_buffers(0)
    details = [target.get_tensor_details() for target in targets]
    forms = [(math.prod(one["shape"]), np.dtype(one["dtype"])) for one in details]

    def call() -> list[np.ndarray]:
        for source, array in zip(sources, inputs, strict=True):
            source.write(array)
        model.run_by_index(0, sources, targets)
        return [target.read(*form) for target, form in zip(targets, forms, strict=True)]

    return call


def reference_call(content: bytes, inputs: list[np.ndarray], _: Setup) -> Call:
    return partial(litejit.load(content, reference=True), *inputs)


def litert_call(content: bytes, inputs: list[np.ndarray], setup: Setup) -> Call:
    with _quiet():
        return interpreter_call(litert(content, setup.threads), inputs)


def litert(content: bytes, threads: int):
    from ai_edge_litert.interpreter import Interpreter

    return Interpreter(model_content=content, num_threads=threads)


def interpreter_call(interpreter, inputs: list[np.ndarray]) -> Call:
    """set_tensor, invoke and get_tensor, after a resize if the inputs need one."""
    feeds = []
    for details, array in zip(interpreter.get_input_details(), inputs, strict=True):
        if tuple(details["shape"]) != array.shape:
            interpreter.resize_tensor_input(details["index"], array.shape)
        feeds.append((details["index"], array))
    interpreter.allocate_tensors()
    outputs = [details["index"] for details in interpreter.get_output_details()]

    def call() -> list[np.ndarray]:
        for index, array in feeds:
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return call


def openvino_call(content: bytes, inputs: list[np.ndarray], setup: Setup, precision: str = "f32") -> Call:
    core = _import_openvino().Core()
    if precision == "bf16" and "BF16" not in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        raise RuntimeError("this CPU has no bfloat16")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.tflite")  # it tells formats apart by their suffix
        path.write_bytes(content)
        model = core.read_model(path)
    model.reshape({position: list(array.shape) for position, array in enumerate(inputs)})
    config = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": setup.threads,
        "ENABLE_HYPER_THREADING": True,  # otherwise it may use fewer threads than it is given
        "INFERENCE_PRECISION_HINT": precision,
    }
    request = core.compile_model(model, "CPU", config).create_infer_request()
    # Writing into its own buffers is its quickest way in: `infer(inputs)` spends tens of microseconds in Python.
    feeds = [(request.get_input_tensor(position).data, array) for position, array in enumerate(inputs)]

    def call() -> object:
        for buffer, array in feeds:
            buffer[...] = array
        return request.infer()

    return call


def _import_openvino():
    # Importing its converter reports to Intel. A None entry makes that import fail, which OpenVINO allows for.
    sys.modules["openvino.tools.ovc"] = sys.modules["openvino_telemetry"] = None
    if held_to_avx2():
        os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"
    import openvino

    return openvino


def held_to_avx2() -> bool:
    return os.environ.get("LITEJIT_ISA") == "avx2"


def others(setup: Setup) -> dict[str, Callable[[bytes, list[np.ndarray], Setup], Call]]:
    """What litejit is timed beside."""
    if setup.device != "cpu":
        compiled = {"PyTorch compiled": partial(pytorch_call, compiled=True)} if setup.compile else {}
        return {"PyTorch eager": pytorch_call, **compiled, "litejit from NumPy": numpy_call}
    chosen = {"LiteRT": litert_call, "OpenVINO": openvino_call}
    if held_to_avx2():
        del chosen["LiteRT"]  # it has no such switch
    if setup.precision == "half":
        chosen["OpenVINO bf16"] = partial(openvino_call, precision="bf16")
    if setup.reference:
        chosen["reference"] = reference_call
    return {name: prepare for name, prepare in chosen.items() if name not in setup.without}


@dataclass(frozen=True)
class Comparison:
    """One model's times in seconds, by runtime, and the reason for each runtime that has none."""

    name: str
    times: dict[str, float]
    failures: dict[str, str] = field(default_factory=dict)

    @property
    def rival(self) -> float | None:
        return min((self.times[peer] for peer in RIVALS if peer in self.times), default=None)

    @property
    def ratio(self) -> float | None:
        """How many times as fast as the faster peer litejit is."""
        return self.rival / self.times[OURS] if self.rival and OURS in self.times else None


def compare(name: str, content: bytes, setup: Setup, inputs: list[np.ndarray] | None = None) -> Comparison:
    try:
        inputs = random_inputs(content, setup.batch) if inputs is None or setup.batch else inputs
    except ValueError as error:
        return Comparison(name, {}, {OURS: str(error)})
    calls, failures = {}, {}
    for runtime, prepare in {OURS: litejit_call, **others(setup)}.items():
        try:
            call = prepare(content, inputs, setup)
            call()
            calls[runtime] = call
        except (ImportError, RuntimeError, ValueError) as error:
            failures[runtime] = str(error).strip().rpartition("\n")[2]  # OpenVINO puts the cause last
    return Comparison(name, time_calls(calls, setup.pace), failures)


@contextmanager
def _quiet():
    """Drop what LiteRT's native code prints while it loads a model."""
    saved = os.dup(2)
    with open(os.devnull, "wb") as sink:
        os.dup2(sink.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
