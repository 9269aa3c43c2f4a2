"""Run the GPU's tests and benchmarks, in under eight minutes. Each stage is stopped when its time is up.

It needs `pip install -e '.[test,cuda]'`, and for the benchmarks PyTorch with CUDA. Set LITEJIT_SHARED for the tests of
whole models. With no GPU, the tests run on the simulator, with no limit of time, and nothing is timed.
"""

import ctypes.util
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import click
from harness.arguments import MOBILENETS

ROOT = Path(__file__).parents[1]

_PYTEST = sys.executable, "-m", "pytest", "-q"
_PEERS = sys.executable, "tools/compare_peers.py", "--device", "cuda", "--quick"
_SUITE = sys.executable, "tools/suites.py", "convolution", "--device", "cuda", "--quick", "--no-compile"
_CONVOLUTIONS = "b32 bias relu fused|(56x56 .x. 64-64|14x14 3x3|11x11 1x1 4032).* b64 nhwc"


class Stage(NamedTuple):
    name: str
    seconds: int  # and whatever earlier stages have left
    command: tuple[str, ...]
    everything: bool = False


def _sanitizer(tool: str, *tests: str) -> tuple[str, ...]:
    # The bindings ask the driver for functions that it may lack, which is no fault of a kernel.
    quiet = ("--report-api-errors", "no") if tool == "memcheck" else ()
    return "compute-sanitizer", "--tool", tool, *quiet, "--error-exitcode", "1", *_PYTEST, *tests


TESTS = Stage(
    "tests", 150, (*_PYTEST, "-n", "auto", "--maxprocesses", "8", "--dist", "worksteal", "tests/gpu"), everything=True
)
STAGES = (  # 470 seconds in all
    TESTS,
    Stage(
        "memcheck", 40, _sanitizer("memcheck", "tests/gpu/test_kernels.py", "tests/gpu/test_cases.py", "--sample", "2")
    ),
    Stage("racecheck", 30, _sanitizer("racecheck", "tests/gpu/test_kernels.py", "-k", "tiles or expand or warps")),
    Stage("MobileNets, batch 256", 70, (*_PEERS, "--no-compile", "--batch", "256", *MOBILENETS)),
    Stage("MobileNets, batch 1", 30, (*_PEERS, "--no-compile", *MOBILENETS)),
    Stage("convolutions", 60, (*_SUITE, "--filter", _CONVOLUTIONS)),
    Stage("v2 beside torch.compile, batch 256", 50, (*_PEERS, "--batch", "256", "mobilenet_v2_qs8")),
    Stage("v2 beside torch.compile, batch 1", 40, (*_PEERS, "mobilenet_v2_qs8")),
)


def run(stage: Stage, seconds: float | None) -> str:
    if not shutil.which(stage.command[0]):
        return f"skipped, as {stage.command[0]} is not on the PATH"
    click.echo(f"\n== {stage.name}")
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "LITEJIT_TEST_GPU_ALL": "1" * stage.everything}
    environment.pop("LITEJIT_DEVICE", None)  # the tests compare with the CPU
    with subprocess.Popen(stage.command, cwd=ROOT, env=environment, start_new_session=True) as process:
        try:
            return "FAILED" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            return "STOPPED, as its time was up"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


@click.command(help=__doc__)
@click.option("--only", metavar="WORD", help="Run the stages whose names have this in them, with no limit of time.")
def main(only):
    has_gpu = ctypes.util.find_library("cuda") is not None
    if not has_gpu:
        click.echo("There is no NVIDIA driver here, so the tests run on the simulator, and nothing is timed.")
    stages = [stage for stage in (STAGES if has_gpu else [TESTS]) if (only or "") in stage.name]
    if not stages:
        raise click.UsageError(f"no stage that can run here has {only!r} in its name")
    deadline, verdicts = time.monotonic(), {}
    for stage in stages:
        deadline += stage.seconds
        verdicts[stage.name] = run(stage, deadline - time.monotonic() if has_gpu and not only else None)
    click.echo("".join(f"\n{name}: {verdict}" for name, verdict in verdicts.items()))
    sys.exit(any(verdict.startswith(("FAILED", "STOPPED")) for verdict in verdicts.values()))


if __name__ == "__main__":
    main()
