"""Layers that leave out the taps in their padding."""

import pytest

from tests.cases.kernels import dilated
from tests.delegate import harness
from tests.delegate.networks import Network


@pytest.mark.two_isas
@pytest.mark.parametrize("shape", [(2, 13, 15, 17), (1, 5, 5, 9)], ids=["nine boxes", "both sides in the padding"])
@pytest.mark.parametrize("depthwise", [False, True], ids=["dense", "depthwise"])
def test_each_box_sums_its_own_taps(isa, depthwise, shape):
    harness.check(dilated(depthwise, shape), isa, threads=3)


@pytest.mark.two_isas
def test_a_tall_window_on_a_small_image(isa):
    harness.check(Network((2, 6, 7, 5), "float32").conv(7, (5, 5)).graph(), isa, threads=3)


@pytest.mark.two_isas
@pytest.mark.parametrize(
    ("dtype", "shape", "dilation"),
    [("uint8", (2, 14, 19, 21), (4, 6)), ("int8", (1, 3, 26, 7), (1, 1))],
    ids=["nine boxes with extra steps", "three rows"],
)
def test_integers_sum_their_padding_once_for_a_box(isa, dtype, shape, dilation):
    harness.check(Network(shape, dtype).conv(19, (3, 3), dilation=dilation).graph(), isa, threads=3)
