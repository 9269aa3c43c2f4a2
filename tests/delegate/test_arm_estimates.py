import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(not (shutil.which("llvm-mca-19") or shutil.which("llvm-mca")), reason="needs Debian's llvm-19")
def test_arm_inner_loops_have_no_spills_and_near_their_peak():
    tool = Path(__file__).parents[2] / "tools/arm_estimates.py"
    done = subprocess.run([sys.executable, tool, "--quick"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "| neon-dotprod | neoverse-n1 | pointwise |" in done.stdout
    assert "| neon-dotprod | neoverse-n1 | depthwise |" in done.stdout
