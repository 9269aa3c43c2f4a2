"""Layers whose weights have a scale for each run along the depth, or only 4 bits."""

import numpy as np
import pytest

import litejit
from litejit import ops
from litejit.delegate.cpu import compiler
from litejit.delegate.cpu.kernels.matmul import packing
from litejit.format import Builder, write
from litejit.graph import Blocks, Quantization
from litejit.graph.packed import PackedArray
from tests.cases.weighted import Layer
from tests.delegate import harness
from tests.delegate.methods.layers import layer_case
from tests.delegate.targets import BEST

# The rows, the channels, the depth, the length of a run and the bits of a weight.
LAYERS = {
    "one row joins blocks": (1, 135, 512, 32, 4),
    "one row prefetches its own weights": (1, 135, 1024, 32, 4),
    "many rows widen once": (61, 50, 96, 32, 4),
    "runs longer than 16-bit sums hold": (5, 40, 128, 64, 4),
    "runs end inside a dot": (5, 19, 35, 7, 4),
    "less than a vector": (3, 3, 64, 32, 4),
    "bytes in one run": (30, 9, 20, 20, 8),
    "bytes in runs of one": (3, 20, 6, 1, 8),
}


def _values(shape, bits):
    """The first channels have the extremes, whose sums are the largest."""
    least = -(2 ** (bits - 1))
    values = np.random.default_rng(0).integers(least, -least, shape, np.int8)
    values[0], values[1] = least, -least - 1
    return values


def _dense(rows, channels, depth, run, bits):
    random, builder = np.random.default_rng(0), Builder()
    scales = builder.constant(np.float16(random.normal(0, 0.01, (channels, depth // run))))
    quantization = Quantization.in_blocks(Blocks(scales, size=run))
    weights = builder.constant(_values((channels, depth), bits), quantization, bits=bits if bits < 8 else None)
    y = builder.apply(ops.FullyConnected(), builder.input((rows, depth)), weights, random.random(channels, np.float32))
    return builder.graph(builder.apply(ops.HardSwish(), y))


@pytest.mark.parametrize("sizes", LAYERS.values(), ids=LAYERS)
def test_blocks_match_the_reference(isa, sizes, monkeypatch):
    monkeypatch.setattr(packing, "PIECE", 500)  # so that pieces end inside runs
    graph = _dense(*sizes)
    (x,) = harness.random_inputs(graph)
    x[1:2] = 1  # which is stored as the greatest byte
    harness.check(graph, isa, [x], tolerance=3e-5)


def test_a_row_of_zeros_gives_exactly_the_bias():
    harness.check(_dense(2, 24, 512, 32, 4), BEST, [np.zeros((2, 512), np.float32)], tolerance=2e-7)


@pytest.mark.parametrize(
    ("dtype", "rows", "depth"), [(np.int8, 40, 96), (np.int8, 2, 43), (np.int16, 3, 40), (np.float32, 7, 64)]
)
def test_4_bits_with_a_scale_for_each_channel_are_exact(isa, dtype, rows, depth):
    builder, scaled = Builder(), dtype != np.float32
    x = builder.input((rows, depth), dtype, Quantization.of(0.1) if scaled else None)
    weights = builder.constant(_values((37, depth), 4), Quantization.of(np.linspace(0.01, 0.02, 37)), bits=4)
    y = builder.apply(ops.FullyConnected(), x, weights, quantization=Quantization.of(1) if scaled else None)
    (values,) = harness.random_inputs(graph := builder.graph(y))
    values[0] = values.max()
    harness.check(graph, isa, [values], tolerance=0)


@pytest.mark.parametrize("bits", [4, 8])
def test_packed_weights_keep_their_bits(bits):
    (part,) = compiler.split(harness.specialize(_dense(1, 512, 512, 32, bits)))
    assert compiler.compile_graph(part, BEST).weights.segments[0].size < (bits + 1.5) / 8 * 512 * 512


NARROW = {
    "a window, widened once": ("conv", "int8", Layer(size=(9, 17), depth=32, channels=29, kernel=(2, 3), bits=4)),
    "a window of one vector": ("conv", "hybrid", Layer(size=(3, 5), depth=7, channels=3, stride=(2, 2), bits=4)),
    "odd vectors": ("conv", "int16", Layer(size=(8, 19), depth=6, channels=34, kernel=(2, 1), bits=4)),
    "depthwise": ("depthwise", "int8", Layer(depth=19, kernel=(3, 5), bits=4)),
}


@pytest.mark.parametrize("case", NARROW.values(), ids=NARROW)
def test_4_bits_are_exact_and_stay_packed_in_any_layer(isa, case):
    case = layer_case(*case)
    harness.check(case.graph, isa, case.inputs, tolerance=0, threads=1)
    (part,) = compiler.split(harness.specialize(case.graph))
    dots = [kernel.dot for kernel in compiler.plan(part, isa, 1, "float32")[1].kernels if hasattr(kernel, "dot")]
    assert {bool(dot.nibbles) for dot in dots} == {True}


def test_a_deep_3x3_layer_keeps_its_4_bits():
    case = layer_case("conv", "int8", Layer(size=(32, 32), depth=64, channels=64, bits=4))
    (part,) = compiler.split(harness.specialize(case.graph))
    assert compiler.plan(part, BEST, 1, "float32")[1].weights.segments[0].size < 0.6 * 9 * 64 * 64


def test_the_weights_of_a_file_are_never_unpacked_whole(monkeypatch):
    graph = _dense(3, 48, 64, 32, 4)
    inputs, content = harness.random_inputs(graph), write(graph)
    monkeypatch.delattr(PackedArray, "unpacked")
    np.testing.assert_array_equal(litejit.load(content, isa=BEST.name)(*inputs), harness.run(graph, BEST, inputs)[0])
