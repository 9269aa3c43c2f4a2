"""Strassen's method and the staged inner product, whose results equal the reference's for every input."""

from dataclasses import replace

import numpy as np
import pytest

from litejit import ops
from litejit.codegen.isa import arm, x86
from litejit.delegate.cpu.kernels.convolution.layer import ConvLayer
from litejit.delegate.cpu.kernels.matmul.inner_product import InnerProductDot
from litejit.delegate.cpu.kernels.matmul.strassen import choice
from litejit.format import Builder
from litejit.graph import Quantization
from tests.delegate import harness
from tests.delegate.methods.layers import labels
from tests.delegate.networks import Network
from tests.delegate.targets import TESTABLE

ZEN = replace(x86.AVX2, spare_adders=True)
NAMES = [name for name in ("avx2", "avx512", "portable") if name in TESTABLE]
# Levels, vectors, and whether the inputs have headers.
METHODS = [(0, 1, True), (1, 3, False), (1, 2, True), (2, 2, False), (2, 3, True)]


@pytest.fixture(params=range(len(METHODS)), ids=lambda number: str(METHODS[number]))
def target(request, monkeypatch):
    """An ISA on which each layer that can take the method does. The ISAs take turns."""
    cycles, wanted = choice.Method.cycles, METHODS[request.param]

    def rigged(method, layer, isa):
        return cycles(method, layer, isa) * ((method.levels, method.vectors, method.dot.header > 0) != wanted or 1e-9)

    monkeypatch.setattr(choice.Method, "cycles", rigged)
    monkeypatch.setattr(choice, "CHUNK_PIXELS", 12)
    return replace(TESTABLE[NAMES[request.param % len(NAMES)]], spare_adders=True), wanted


def test_ragged_sizes_in_chunks_and_batches_with_fused_nodes(target):
    isa, (levels, vectors, _) = target
    depth, channels = 8 * isa.lanes + 16, 4 * vectors * isa.lanes + 5
    net = Network((19, 3, 5, depth), "int8")
    net.conv(channels).apply(ops.HardSwish()).depthwise().conv(depth)
    graph = net.conv(channels).apply(ops.Add(), net.x).graph()
    assert (f"Strassen's {7**levels}" if levels else "stage") in labels(graph, isa)
    harness.check(graph, isa, threads=(1, 3))


def test_extreme_inputs_and_weights_of_nine_bits(target):
    isa, (levels, vectors, _) = target
    random, builder, side = np.random.default_rng(0), Builder(), 32 * isa.lanes
    # Whole parts are at one end or the other, so that the factors are as large as they can be.
    weights = random.choice(np.uint8([0, 255]), (4 * vectors * isa.lanes, 1, 1, 4)).repeat(side // 4, 3)
    x = builder.input((1, 40, 7, side), np.uint8, Quantization.of(1, 128))
    constants = builder.constant(weights, Quantization.of(1, 3)), np.zeros(len(weights), np.int32)
    graph = builder.graph(builder.apply(ops.Conv2D(), x, *constants, quantization=Quantization.of(side * 300, 128)))
    assert ("Strassen" in labels(graph, isa)) == bool(levels)
    harness.check(graph, isa, [random.choice(np.uint8([0, 255]), (1, 40, 7, 4)).repeat(side // 4, 3)], threads=1)


@pytest.mark.parametrize(
    ("isa", "side", "depth", "channels", "levels", "header"),
    [
        (ZEN, 14, 512, 512, 2, True),
        (x86.AVX2, 14, 512, 512, 2, False),
        (ZEN, 7, 1024, 1024, 1, True),  # two levels would wait for their weights
        (ZEN, 14, 96, 576, 0, True),
        (ZEN, 56, 16, 16, 0, False),
        (x86.AVX512_VNNI, 14, 512, 512, 0, False),
        (arm.NEON_DOTPROD, 14, 512, 512, 0, False),
    ],
    ids=str,
)
def test_the_cost_model_follows_shapes_and_the_isa(isa, side, depth, channels, levels, header):
    node = Network((1, side, side, depth), "int8").conv(channels).graph().nodes[0]
    dot = choice.choose(ConvLayer.of(node), isa.dot, isa)
    method = dot.method if isinstance(dot, choice.StrassenDot) else choice.Method(dot)
    assert (method.levels, isinstance(method.dot, InnerProductDot)) == (levels, header)
