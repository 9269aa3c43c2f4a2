"""Dense layers whose weights have a scale for each run along the depth."""

import numpy as np
import pytest

from litejit import ops
from litejit.delegate.cpu import compiler
from litejit.delegate.cpu.kernels.matmul import packing
from litejit.format import Builder
from litejit.graph import Blocks, Quantization
from tests.delegate import harness
from tests.delegate.targets import BEST

# The rows, the channels, the depth and the length of a run.
LAYERS = {
    "one row joins blocks": (1, 135, 512, 32),
    "many rows dequantize once": (61, 50, 96, 32),
    "runs end inside a round of the loop": (5, 11, 35, 7),
    "one run": (30, 9, 20, 20),
    "runs of one": (3, 20, 6, 1),
}


def _graphs(rows, channels, depth, run):
    """With blockwise weights, and with the floats that they stand for."""
    random = np.random.default_rng(0)
    values = random.integers(-128, 128, (channels, depth), np.int8)
    scales, bias = np.float16(random.normal(0, 0.01, (channels, depth // run))), random.random(channels, np.float32)
    for in_blocks in True, False:
        builder = Builder()
        if in_blocks:
            weights = builder.constant(values, Quantization.in_blocks(Blocks(builder.constant(scales), size=run)))
        else:
            weights = values * np.float32(scales).repeat(run, 1)
        y = builder.apply(ops.FullyConnected(), builder.input((rows, depth)), weights, bias)
        yield builder.graph(builder.apply(ops.HardSwish(), y))


@pytest.mark.parametrize("sizes", LAYERS.values(), ids=LAYERS)
def test_results_are_those_of_the_float_layer(isa, sizes, monkeypatch):
    monkeypatch.setattr(packing, "PIECE", 500)  # so that pieces end inside runs
    blockwise, floats = _graphs(*sizes)
    inputs = harness.random_inputs(floats)
    harness.check(blockwise, isa, inputs, harness.run(floats, isa, inputs))


def test_the_weights_stay_bytes():
    (part,) = compiler.split(harness.specialize(next(_graphs(1, 192, 512, 32))))
    assert compiler.compile_graph(part, BEST).weights.segments[0].size < 1.25 * 192 * 512
