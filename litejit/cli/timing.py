"""The measurements behind `litejit benchmark`."""

from __future__ import annotations

import ctypes
import os
import re
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from litejit.api.model import Model, load
from litejit.cli.isolated import in_new_process
from litejit.delegate.profile import Profile


@dataclass(frozen=True)
class RunLimits:
    """benchmark_model's flags of the same names."""

    num_runs: int
    warmup_runs: int
    min_secs: float
    warmup_min_secs: float
    max_secs: float
    run_delay: float
    run_frequency: float


@dataclass(frozen=True)
class Timing:
    """Times are in microseconds."""

    runs: int
    median: float
    mean: float
    deviation: float
    fastest: float
    p5: float
    p95: float
    slowest: float
    cpu: float  # of all threads, for each run
    warmup_mean: float
    init: float  # with the compiled model in the cache, as is the next
    first_inference: float
    macs: int
    isa: str
    threads: int
    peak_memory: int | None  # bytes
    cold_start: float = 0.0  # from `load` to the first result, with an empty cache

    @property
    def warm_start(self) -> float:
        return self.init + self.first_inference


def measure(
    source: str | bytes, options: dict[str, Any], inputs: Sequence[np.ndarray], limits: RunLimits, profile: bool
) -> tuple[Timing, Profile | None]:
    """Each start is timed in a new process, with a cache of its own that the first leaves for the second."""
    with tempfile.TemporaryDirectory() as cache:
        cold = in_new_process(_cold_start, cache, source, options, inputs)
        timing, steps = in_new_process(_steady, cache, source, options, inputs, limits, profile)
    return replace(timing, cold_start=cold), steps


def _start(
    cache: str, source: str | bytes, options: dict[str, Any], inputs: Sequence[np.ndarray]
) -> tuple[Model, float, float]:
    os.environ["LITEJIT_CACHE_DIR"] = cache
    start = time.perf_counter()
    model = load(source, **options)
    loaded = time.perf_counter()
    model.run(inputs)
    return model, (loaded - start) * 1e6, (time.perf_counter() - loaded) * 1e6


def _cold_start(cache: str, source: str | bytes, options: dict[str, Any], inputs: Sequence[np.ndarray]) -> float:
    _, init, first = _start(cache, source, options, inputs)
    return init + first


def _steady(
    cache: str,
    source: str | bytes,
    options: dict[str, Any],
    inputs: Sequence[np.ndarray],
    limits: RunLimits,
    profile: bool,
) -> tuple[Timing, Profile | None]:
    model, init, first = _start(cache, source, options, inputs)
    pace = limits.max_secs, limits.run_delay, limits.run_frequency
    warmup = _time_runs(model, inputs, limits.warmup_runs, limits.warmup_min_secs, *pace)
    cpu = time.process_time()
    times = np.array(_time_runs(model, inputs, max(limits.num_runs, 1), limits.min_secs, *pace))
    cpu = time.process_time() - cpu
    plan, route = model.plan_for([array.shape for array in inputs])
    macs = route.rows * sum(step.macs for step in plan.steps)
    if plan.cut:  # only a run shows the steps that follow a shape that depends on values
        macs = sum(step.macs for step in model.profile(*inputs, runs=1).steps)
    backend = model.engine.backend
    p5, median, p95 = np.percentile(times, (5, 50, 95)).tolist()
    timing = Timing(
        runs=len(times),
        median=median,
        mean=float(times.mean()),
        deviation=float(times.std()),
        fastest=float(times.min()),
        p5=p5,
        p95=p95,
        slowest=float(times.max()),
        cpu=cpu * 1e6 / len(times),
        warmup_mean=float(np.mean(warmup or 0)),
        init=init,
        first_inference=first,
        macs=macs,
        isa=backend.isa if backend else "reference",
        threads=backend.threads if backend else 1,
        peak_memory=_peak_memory(),
    )
    return timing, model.profile(*inputs, runs=min(len(times), 200)) if profile else None


def _time_runs(
    model: Model, inputs: Sequence[np.ndarray], runs: int, least: float, most: float, delay: float, frequency: float
) -> list[float]:
    """At least `runs` runs and `least` seconds, but no new run after `most` seconds."""
    times: list[float] = []
    begin = now = time.perf_counter()
    while (len(times) < runs or now - begin < least) and not (times and now - begin > most):
        start = time.perf_counter()
        model.run(inputs)
        now = time.perf_counter()
        times.append((now - start) * 1e6)
        if (pause := begin + len(times) / frequency - now if frequency > 0 else delay) > 0:
            time.sleep(pause)
            now = time.perf_counter()
    return times


def _peak_memory() -> int | None:
    if sys.platform == "win32":
        counters = (ctypes.c_size_t * 9)()  # PROCESS_MEMORY_COUNTERS, whose second word is the peak working set
        own_process = ctypes.c_void_p(-1)
        known = ctypes.windll.kernel32.K32GetProcessMemoryInfo(own_process, counters, ctypes.sizeof(counters))
        return counters[1] if known else None
    if sys.platform == "linux":  # where getrusage would count the peak of the process that started this one
        found = re.search(rb"VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes())
        return int(found[1]) * 1024 if found else None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
