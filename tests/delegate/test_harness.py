"""The harness must notice what it is there to notice."""

import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from litejit.codegen.dsl import f64, u8
from litejit.codegen.isa import PORTABLE, named
from tests.delegate import emulator, snippets


@pytest.mark.parametrize("offset", ["array.nbytes", "-1"])
def test_a_byte_outside_a_guarded_array_faults(offset):
    script = f"""
import ctypes, numpy, resource
from tests.delegate.harness import guarded
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
array = guarded(numpy.zeros(5), at_end={offset != "-1"})
ctypes.string_at(array.ctypes.data + {offset}, 1)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], capture_output=True)
    assert -done.returncode in (signal.SIGSEGV, signal.SIGBUS)


@pytest.mark.skipif(not emulator.AVAILABLE, reason=emulator.MISSING)
def test_emulated_code_meets_guard_pages_too():
    with pytest.raises(AssertionError, match="died"):
        snippets.run(named("neon"), lambda k, a: a.store((a + 5).load(u8)), np.zeros(5, np.uint8))


@pytest.mark.skipif(sys.platform != "linux", reason="only ELF objects are inspected")
def test_a_call_of_the_c_library_is_caught():
    with pytest.raises(AssertionError, match="calls a library"):
        snippets.run(PORTABLE, lambda k, a: a.store(a.load(f64).apply("sin")), np.zeros(1))
