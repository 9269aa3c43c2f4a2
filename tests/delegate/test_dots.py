"""The quick dot products: where they are exact, and which layers take them."""

import numpy as np
import pytest

from litejit import ops
from litejit.codegen.isa import arm, x86
from litejit.delegate.cpu.kernels.convolution.layer import ConvLayer
from litejit.delegate.cpu.kernels.matmul import methods
from litejit.delegate.cpu.kernels.matmul.dots import integer_dot
from litejit.format import Builder
from litejit.graph import Quantization
from tests.delegate import harness
from tests.delegate.targets import TESTABLE


@pytest.mark.parametrize("dot", [x86.AVX2.quick_dot, arm.NEON.quick_dot], ids=["vpmaddubsw", "neon"])
def test_a_limit_cuts_exactly_the_pairs_that_could_leave_16_bits(dot):
    pairs = np.indices((256, 256)).reshape(2, -1).T - 128
    limits = np.iinfo(dot.inputs.dtype)

    def safe(weights):
        sums = weights @ np.array([[limits.min, limits.max] * 2, [limits.min] * 2 + [limits.max] * 2])
        return (sums == sums.astype(np.int16)).all(1)

    lanes, places = np.zeros((len(pairs), 4), int), [0, 1 if dot.together == 4 else 2]
    lanes[:, places] = pairs
    fitted = dot.fit(lanes)[:, places]
    assert safe(fitted).all()
    np.testing.assert_array_equal((fitted == pairs).all(1), safe(pairs))


def pointwise(weights, scale=0.1):
    builder = Builder()
    x = builder.input((1, 3, 5, weights.shape[1]), np.int8, Quantization.of(0.1, 3))
    constants = builder.constant(weights[:, None, None], Quantization.of(0.001)), np.zeros(len(weights), np.int32)
    return builder.graph(builder.apply(ops.Conv2D(), x, *constants, quantization=Quantization.of(scale, 3)))


def small_with_outliers():
    weights = np.random.default_rng(0).integers(-40, 40, (32, 128), np.int8)
    weights[3, 8:12], weights[20, 64:68] = 127, -128
    return weights


def test_avx2_takes_the_quick_dot_only_where_few_weights_need_extra_steps():
    *_, four, six = x86.AVX2.short_dots
    for value, dot in (20, six), (30, four), (64, x86.AVX2.quick_dot), (100, x86.AVX2.dot):
        assert integer_dot(ConvLayer.of(pointwise(np.full((32, 96), value, np.int8)).nodes[0]), x86.AVX2) is dot


@pytest.mark.parametrize("dot", x86.AVX2.short_dots, ids=lambda dot: dot.depth)
def test_short_sums_keep_exactly_the_halves_whose_range_fits_16_bits(dot):
    weights = np.random.default_rng(0).normal(0, 600 / dot.depth, (4000, dot.depth)).clip(-255, 255).astype(np.int16)

    def safe(weights):
        pairs = weights.astype(int).reshape(len(weights), -1, 2, 2)
        whole = (np.abs(pairs.sum(3)) <= 128).all((1, 2)) & (weights == weights.astype(np.int8)).all(1)
        return whole & (255 * np.abs(pairs).sum((1, 3)) < 2**16).all(1)

    assert 0.05 < safe(weights).mean() < 0.95
    assert safe(dot.fit(weights)).all()
    np.testing.assert_array_equal((dot.fit(weights) == weights).all(1), safe(weights))


@pytest.mark.parametrize("isa", [isa for isa in TESTABLE.values() if isa.short_dots], ids=str)
@pytest.mark.parametrize("choice", [0, 3])
def test_short_sums_reach_both_ends_of_16_bits(monkeypatch, isa, choice):
    """Each channel's halves total 257 or 258 in magnitude. Each pixel has one channel's largest or least sum."""
    dot, random = isa.short_dots[choice], np.random.default_rng(0)
    monkeypatch.setattr(methods, "integer_dot", lambda *_: dot)
    count = dot.depth // 2
    magnitudes = ((257 + np.arange(15) % 2)[:, None] + np.arange(count)) // count
    weights = np.tile(magnitudes.reshape(15, -1, 1, 2).repeat(2, 2).reshape(15, -1), 2)[:, :-1]
    weights[2:] *= np.where(np.arange(2, 15)[:, None] < 4, -1, random.choice([-1, 1], weights[2:].shape))
    for sign in 1, -1:
        x = np.where(sign * weights > 0, 127, -128).astype(np.int8).reshape(1, 3, 5, -1)
        harness.check(pointwise(weights.astype(np.int8), scale=0.5), isa, [x], threads=1)


@pytest.mark.every_isa
@pytest.mark.parametrize("value", [-128, 127])
def test_outliers_do_not_saturate(isa, value):
    harness.check(pointwise(small_with_outliers()), isa, [np.full((1, 3, 5, 128), value, np.int8)], threads=1)


@pytest.mark.every_isa
def test_depthwise_weights_and_inputs_of_minus_128(isa):
    builder, weights = Builder(), np.full((1, 3, 5, 12), -128, np.int8)
    weights[..., 1::3], weights[:, 1, ::2, 2::3] = 127, -127
    x = builder.input((1, 3, 7, 12), np.int8, Quantization.of(0.1, 3))
    constants = builder.constant(weights, Quantization.of(0.001)), np.zeros(12, np.int32)
    y = builder.apply(ops.DepthwiseConv2D(), x, *constants, quantization=Quantization.of(0.25, -9))
    harness.check(builder.graph(y), isa, [np.full(x.shape, -128, np.int8)], threads=1)
