import numpy as np
import pytest

from litejit.delegate.cpu.kernels import requantize_fma
from litejit.ops.fixed_point import rescale, split

CHANNELS = 96
RANGES = {"relu": (0, 0, 255), "relu6": (20, 20, 201), "both signs": (120, 0, 255), "negative only": (255, 0, 255)}


def run(found, channel, sums):
    """What the kernels compute. A float64 holds each product exactly, and the sum to far more than 24 bits."""
    x = (sums + found.start[channel]).astype(np.int32).view(np.float32)
    for slope, sum_ in found.lines[::-1, :, channel]:
        x = (x.astype(np.float64) * float(slope) + float(sum_)).astype(np.float32)
    assert (x < 0).all()
    return x.view(np.int32).astype(np.int16)


@pytest.mark.parametrize("exponent", [0, -2, -6, -9, -11, -12, -15, -24])
@pytest.mark.parametrize(("zero", "low", "high"), RANGES.values(), ids=RANGES)
def test_lines_equal_the_rescale_on_every_sum(exponent, zero, low, high):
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


@pytest.mark.parametrize(
    ("real", "reach"), [(0.5, 100_000), (300.0, 10_000_000), (1e-3, 2**31)], ids=["past 16 bits", "wraps", "past int32"]
)
def test_a_range_that_lines_cannot_hold_is_not_proved(real, reach):
    found = requantize_fma.prove(split([real]), np.array([-reach]), np.array([reach]), 0, 0, 255)
    assert found.count.tolist() == [0]
