"""Layers with int16 activations."""

from dataclasses import replace

import numpy as np
import pytest

from litejit import ops
from litejit.delegate.cpu.kernels.matmul import int16
from litejit.format import Builder
from litejit.graph import Quantization
from tests.cases.weighted import Layer
from tests.delegate import harness
from tests.delegate.methods.layers import check, labels, layer_case
from tests.delegate.targets import BEST

LAYERS = {
    "odd depth": ("conv", Layer(depth=1, channels=17, kernel=(10, 3), stride=(2, 2))),
    "the largest sum of whole inputs": ("conv", Layer(depth=511, kernel=(1, 1), extremes=("min", "min"))),
    "a sum just past 32 bits": ("conv", Layer(depth=512, kernel=(1, 1), extremes=("min", "min"))),
    "negative sums that wrap": ("conv", Layer(depth=200, extremes=("min", "max"), batch=2)),
    "groups": ("conv", Layer(size=(5, 4), depth=246, channels=6, groups=2, stride=(2, 1), batch=2)),
    "deep": ("fully_connected", Layer(size=(1, 3), depth=5001, per_channel=False)),
}


@pytest.mark.parametrize(("family", "layer"), LAYERS.values(), ids=LAYERS)
def test_is_exact(isa, family, layer):
    check(layer_case(family, "int16", layer), isa)


def _dense(depth, bias_type):
    builder = Builder()
    x = builder.input((3, depth), "int16", Quantization.of(0.001))
    weights = builder.constant(np.full((5, depth), -128, np.int8), Quantization.of(0.01))
    bias = builder.constant(np.arange(5, dtype=bias_type) * 9999, Quantization.of(1e-5))
    return builder.graph(builder.apply(ops.FullyConnected(), x, weights, bias, quantization=Quantization.of(0.1)))


def test_a_32_bit_bias_takes_the_usual_rescale_on_whole_inputs(isa):
    graph = _dense(700, np.int32)
    assert "high bytes" not in labels(graph, isa)
    harness.check(graph, isa)


@pytest.mark.parametrize(
    ("bias", "scale"),
    [(2**31 - 2**22 - 1, 2**16 * 1.5), (2**31 - 2**22, 2**16 * 1.5), (-77, 1.001), (-77, 0.999), (5, 2**17 * 1.01)],
    ids=["the largest sum of 32 bits", "one more", "a multiplier under 1", "over 1", "too small for 31 bits"],
)
def test_is_exact_on_both_sides_of_the_limits_of_one_product(isa, bias, scale):
    builder = Builder()
    x = builder.input((2**16, 1), "int16", Quantization.of(1))
    weights = builder.constant(np.int8([[-128], [1], [77]]), Quantization.of(1))
    biases = builder.constant(np.int64([bias, -bias, 0]), Quantization.of(1))
    graph = builder.graph(builder.apply(ops.FullyConnected(), x, weights, biases, quantization=Quantization.of(scale)))
    harness.check(graph, isa, [np.arange(-(2**15), 2**15, dtype=np.int16)[:, None]], threads=1)


def test_sums_past_38_bits_take_more_parts_if_they_are_rounded_once(isa):
    harness.check(
        _dense(2**16 + 1, np.int64), isa, [np.full((3, 2**16 + 1), [[-32768], [32767], [-1]], np.int16)], threads=1
    )


@pytest.mark.parametrize("scale", [0.07, 0.002])
def test_sums_without_a_bias_do_not_wrap(isa, scale):
    builder, random = Builder(), np.random.default_rng(0)
    x = builder.input((40, 900), "int16", Quantization.of(1e-4))
    values = random.integers(90, 128, (9, 900), np.int8) * np.int8([[1], [-1], [1]] * 3)
    weights = builder.constant(values, Quantization.of(1e-3 * random.uniform(1, 9, 9)))
    graph = builder.graph(builder.apply(ops.FullyConnected(), x, weights, quantization=Quantization.of(scale)))
    assert "high bytes" in labels(graph, isa)
    harness.check(graph, isa, [np.int16(random.random((40, 900)) ** 0.1 * np.geomspace(-1, -32768, 40)[:, None])])


@pytest.mark.two_isas
def test_wide_sums_reach_their_place_in_a_concatenation(isa):
    builder, scale = Builder(), Quantization.of(0.1)
    x = builder.input((3, 600), "int16", Quantization.of(0.001))
    weights = [builder.constant(np.full((8, 600), value, np.int8), Quantization.of(0.01)) for value in (-128, 127)]
    halves = [builder.apply(ops.FullyConnected(), x, w, quantization=scale) for w in weights]
    harness.check(builder.graph(builder.apply(ops.Concatenation(axis=1), *halves, quantization=scale)), isa)


@pytest.mark.skipif(BEST.name != "avx512-vnni", reason="only AVX-512 with VNNI takes it")
@pytest.mark.parametrize("least", [-32768, -32513, -32512], ids=["the least", "just unsafe", "just safe"])
def test_the_inner_product_is_exact_at_the_ends_of_the_range(monkeypatch, least):
    monkeypatch.setattr(int16, "_spares_the_least", lambda x, graph: True)
    isa, builder, random = replace(BEST, spare_adders=True), Builder(), np.random.default_rng(0)
    x = builder.input((33, 136), "int16", Quantization.of(0.001))
    weights = builder.constant(random.choice(np.int8([-128, -3, 127]), (130, 136)), Quantization.of(0.01))
    bias = builder.constant(np.arange(130) * 9999, Quantization.of(1e-5))
    graph = builder.graph(builder.apply(ops.FullyConnected(), x, weights, bias, quantization=Quantization.of(0.1)))
    assert "stage" in labels(graph, isa)
    values = random.choice(np.int16([-32512, 5, 32767]), x.shape)
    values[::11, ::3] = least
    harness.check(graph, isa, [values], threads=1)
