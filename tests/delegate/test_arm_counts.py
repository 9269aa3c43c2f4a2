"""The Arm kernels' instruction counts, which are the same on every run, and the tool that takes them."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from litejit import ops
from litejit.format import Builder, write
from litejit.graph import Module, Quantization
from tests.delegate import emulator

PIXELS, DEPTH, CHANNELS = 16 * 16, 128, 48


def pointwise_then_depthwise():
    builder, generator, activations = Builder(), np.random.default_rng(0), Quantization.of(0.1, -128)
    x = builder.input((1, 16, 16, DEPTH), np.int8, activations)
    for op, shape in (ops.Conv2D(), (CHANNELS, 1, 1, DEPTH)), (ops.DepthwiseConv2D(), (1, 3, 3, CHANNELS)):
        weights = builder.constant(generator.integers(-127, 128, shape, np.int8), Quantization.of(0.003))
        x = builder.apply(op, x, weights, np.zeros(CHANNELS, np.int32), quantization=activations)
    return write(Module((builder.graph(x),)))


@pytest.mark.skipif(not emulator.AVAILABLE, reason=emulator.MISSING)
@pytest.mark.skipif(not (shutil.which("llvm-mca-19") or shutil.which("llvm-mca")), reason="needs Debian's llvm-19")
@pytest.mark.parametrize(
    ("core", "instruction", "peak", "depthwise"),
    [("cortex-a76", "sdot", 16, 2.7), ("cortex-a72", "sadalp", 16 / 3, 1.7)],
)
def test_kernels_execute_little_but_their_multiplications(tmp_path, core, instruction, peak, depthwise):
    (model := tmp_path / "model.tflite").write_bytes(pointwise_then_depthwise())
    tool = Path(__file__).parents[2] / "tools/arm_counts.py"
    options = "--alone", "--cycles", "--core", core, "--by", "kind", "--by", "instruction"
    done = subprocess.run([sys.executable, tool, model, *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    cells = (line.strip("| ").split(" | ") for line in done.stdout.splitlines())
    rows = {name: values for name, *values in cells}

    assert float(rows[instruction][0]) == pytest.approx(PIXELS * CHANNELS * (DEPTH + 12) / 16e6, abs=0.01)
    assert 0.68 * peak < float(rows["1x1 gemm"][1]) < peak
    assert float(rows["3x3 depthwise"][1]) > depthwise
    count, cycles, _ = map(float, rows["model"])
    assert sum(float(row[0]) for name, row in rows.items() if "stack" in name) < 0.02 * count
    assert count / 4 < cycles < count
