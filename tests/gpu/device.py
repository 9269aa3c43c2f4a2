"""The GPU that the tests run on: a real one if there is a driver, and otherwise the simulator."""

import ctypes
import importlib.util
import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

from tests.gpu.simulator import libcuda


def _has_driver():
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


def _find(package):
    try:
        return importlib.util.find_spec(package)
    except ModuleNotFoundError:
        return None


HAS_DRIVER = _has_driver()
REAL = HAS_DRIVER and not os.environ.get("LITEJIT_TEST_GPU_SIMULATED")
EVERYTHING = bool(os.environ.get("LITEJIT_TEST_GPU_ALL"))  # all cases, and whole models
MISSING = None
if not _find("cuda.bindings"):
    MISSING = "cuda-bindings is not installed"
elif not REAL and not (sys.platform == "linux" and shutil.which("gcc")):
    MISSING = "without a GPU, the stand-in for its driver needs Linux and gcc"

_NVCC = _find("nvidia.cuda_nvcc")
PTXAS = _NVCC and shutil.which("ptxas", path=Path(next(iter(_NVCC.submodule_search_locations)), "bin"))


def start():
    """The stand-in for the driver, or None on a real GPU."""
    return None if REAL else libcuda.install()


@cache
def assemble(ptx, architecture="sm_80"):
    """What ptxas says of a kernel that it accepts."""
    command = [PTXAS, "--verbose", "--gpu-name", architecture, "--output-file", os.devnull, "-"]
    done = subprocess.run(command, input=ptx, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr
