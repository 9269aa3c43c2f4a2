import numpy as np
import pytest

from litejit import format, ops
from litejit.delegate.formulas import requantize_fma
from litejit.graph import Quantization
from litejit.ops.fixed_point import rescale, split
from tests import oracle
from tests.delegate import harness

CHANNELS = 96
RANGES = {"relu": (0, 0, 255), "relu6": (20, 20, 201), "both signs": (120, 0, 255), "negative only": (255, 0, 255)}


def fma(x, slope, addend):
    """A float64 holds the product exactly. The sum is rounded to odd, so that rounding it again is as good as once."""
    product, addend = x.astype(np.float64) * float(slope), float(addend)
    total = product + addend
    part = total - product
    lost = (product - (total - part)) + (addend - part)
    even = total.view(np.int64) % 2 == 0
    return np.where(even & (lost != 0), np.nextafter(total, np.copysign(np.inf, lost)), total).astype(np.float32)


def run(found, channel, sums):
    """What the kernels compute."""
    x = (sums + found.start[channel]).astype(np.int32).view(np.float32)
    for slope, addend in found.fmas[::-1, :, channel]:
        x = fma(x, slope, addend)
    assert (x < 0).all()
    return x.view(np.int32).astype(np.int16)


@pytest.mark.parametrize("exponent", [0, -2, -6, -9, -11, -12, -15, -24])
@pytest.mark.parametrize(("zero", "low", "high"), RANGES.values(), ids=RANGES)
def test_fmas_equal_the_rescale_on_every_sum(exponent, zero, low, high):
    random = np.random.default_rng(-exponent)
    multiplier = split(2.0**exponent * np.append([1, 0.75], random.uniform(0.5, 1, CHANNELS - 2)))
    reach = min(int(2.0**-exponent) * 300, 600_000)
    centre = random.integers(-reach // 3, reach // 3, CHANNELS)
    found = requantize_fma.prove(multiplier, centre - reach, centre + reach, zero, low, high)

    assert (found.count > 0).mean() > 0.9
    for count in set(found.count.tolist()) - {0}:
        for channel in np.flatnonzero(found.count == count)[:3]:
            sums = np.arange(-reach, reach + 1) + centre[channel]
            expected = rescale(sums, *(part[channel] for part in multiplier)) + zero
            np.testing.assert_array_equal(run(found, channel, sums).clip(low, high), expected.clip(low, high))


def test_nearly_all_channels_take_two_fmas_and_are_right_at_every_step():
    """A few of so many channels need each round of the search."""
    reals, reach = 2 ** np.random.default_rng(0).uniform(-12, -8, 3000), np.full(3000, 600_000)
    multiplier = split(reals)
    found = requantize_fma.prove(multiplier, -reach, reach, 120, 0, 255)
    assert found.count.all()
    assert (found.count > 2).mean() < 0.005
    for channel, real in enumerate(reals):
        sums = np.add.outer(np.rint((np.arange(-121, 137) + 0.5) / real).astype(np.int64), np.arange(-3, 4)).ravel()
        expected = rescale(sums, *(part[channel] for part in multiplier)) + 120
        assert (run(found, channel, sums).clip(0, 255) == expected.clip(0, 255)).all()


@pytest.mark.parametrize(
    ("real", "reach"), [(0.5, 100_000), (300.0, 10_000_000), (1e-3, 2**31)], ids=["past 16 bits", "wraps", "past int32"]
)
def test_a_range_that_fmas_cannot_hold_is_not_proved(real, reach):
    found = requantize_fma.prove(split([real]), np.array([-reach]), np.array([reach]), 0, 0, 255)
    assert found.count.tolist() == [0]


EXTREME_MULTIPLIERS = [0, 1e-20, 1e-10, 2.0**-32, 3e-10, 2.0**-31, 1e-9, 3e-8, 1e-7, 1e-6, 0.3, 1, 77, 1e6, 2.0**28]
EXTREME_SUMS = [0, 1, -1, 2**24, *(sign * size for sign in (1, -1) for size in (2**29, 2**30, 3 * 2**29, 2**31 - 300))]


@pytest.mark.parametrize("reach", [0, 290, 10**7, 2**29])
@pytest.mark.parametrize(("zero", "low", "high"), RANGES.values(), ids=RANGES)
def test_extreme_multipliers_and_sums(reach, zero, low, high):
    reals, centres = (part.ravel() for part in np.meshgrid([*EXTREME_MULTIPLIERS, 1e35], np.int64(EXTREME_SUMS)))
    multiplier = split(reals)
    found = requantize_fma.prove(multiplier, centres - reach, centres + reach, zero, low, high)
    assert found.count.any()
    offsets = np.concatenate([np.linspace(-reach, reach, 2001).astype(np.int64), np.arange(-9, 9).clip(-reach, reach)])
    for channel in np.flatnonzero(found.count):
        sums = centres[channel] + offsets
        expected = rescale(sums, *(part[channel] for part in multiplier)) + zero
        np.testing.assert_array_equal(run(found, channel, sums).clip(low, high), expected.clip(low, high))


@pytest.mark.every_isa
@pytest.mark.parametrize("op", [ops.Conv2D(), ops.DepthwiseConv2D()], ids=["dense", "depthwise"])
def test_nearly_dead_filters_with_extreme_biases(isa, op):
    """Each multiplier fills whole vectors, since one channel with no proof sends its vector to the fixed-point form."""
    biases, reals = (part.ravel() for part in np.meshgrid(np.resize(EXTREME_SUMS, 16), EXTREME_MULTIPLIERS))
    builder, count, depthwise = format.Builder(), len(reals), isinstance(op, ops.DepthwiseConv2D)
    x = builder.input((1, 2, 4, count if depthwise else 1), "int8", Quantization.of(1, 3))
    values = np.resize(np.int8([0, 0, 1, -1, 0]), (1, 1, 1, count) if depthwise else (count, 1, 1, 1))
    weights = builder.constant(values, Quantization.of(reals, 0, op.channel_axis))
    graph = builder.graph(builder.apply(op, x, weights, builder.constant(np.int32(biases), Quantization.of(reals))))
    inputs = harness.random_inputs(graph)
    harness.check(graph, isa, inputs, oracle.run(format.write(graph), *inputs), threads=1)


@pytest.mark.every_isa
@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_a_huge_multiplier_saturates_a_layer(isa, dtype):
    builder, reals = format.Builder(), np.resize([2.0**17, 2.0**30, 2.0**32, 1e35], 16)
    x = builder.input((1, 1, 9, 1), dtype, Quantization.of(1))
    weights = builder.constant(np.ones((16, 1, 1, 1), "int8"), Quantization.of(reals))
    bias = builder.constant(np.zeros(16, "int32" if dtype == "int8" else "int64"), Quantization.of(reals))
    values, limits = np.arange(-4, 5, dtype=dtype).reshape(x.shape), np.iinfo(dtype)
    expected = (values.repeat(16, 3) * 1e6).clip(limits.min, limits.max).astype(dtype)
    harness.check(builder.graph(builder.apply(ops.Conv2D(), x, weights, bias)), isa, [values], [expected], threads=1)
