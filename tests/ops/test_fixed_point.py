import numpy as np
import pytest

from litejit.ops import fixed_point


@pytest.mark.parametrize(
    ("real", "expected"),
    [
        (0.0, (0, 0)),
        (0.25, (2**30, -1)),
        (-1.5, (-3 * 2**29, 1)),
        (1 - 2.0**-33, (2**30, 1)),  # the mantissa rounds up to 2^31
        (2.0**-32, (2**30, -31)),
        (2.0**-33, (0, 0)),
    ],
)
def test_split(real, expected):
    assert fixed_point.split(real) == expected


def test_split_refuses_nan():
    with pytest.raises(ValueError, match="multiplier"):
        fixed_point.split(np.nan)


@pytest.mark.parametrize("real", [2.0**30, 2.0**32, 1e35, -1e35, np.inf])
@pytest.mark.parametrize("rescale", [fixed_point.rescale, fixed_point.rescale_int64])
def test_a_huge_multiplier_saturates(rescale, real):
    a = np.int64([-(2**31), -4, -1, 0, 1, 4, 2**31 - 1])
    np.testing.assert_array_equal(
        rescale(a, *fixed_point.split(real)).clip(-65535, 65535), np.sign(a) * np.sign(real) * 65535
    )


@pytest.mark.parametrize("real", [9000, 20000, 50000])
def test_int64_rescale_by_a_multiplier_of_15_bits_or_more(real):
    assert fixed_point.rescale_int64(np.int64([-1, 1]), *fixed_point.split(real)).tolist() == [-real, real]


@pytest.mark.parametrize(("real", "expected"), [(0.25, [-2, -1, 0, 1, 1, 2, 2]), (1.5, [-9, -3, -1, 2, 3, 8, 9])])
def test_rescale_rounds_twice(real, expected):
    assert fixed_point.rescale([-6, -2, -1, 1, 2, 5, 6], *fixed_point.split(real)).tolist() == expected


def test_round_away_is_exact_just_below_a_tie():
    values = np.float32([0.5, -0.5, 2.5, np.nextafter(np.float32(0.5), np.float32(0)), 2**23 + 1])
    assert fixed_point.round_away(values).tolist() == [1, -1, 3, 0, 2**23 + 1]
