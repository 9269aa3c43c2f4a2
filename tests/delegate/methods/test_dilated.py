"""Float layers that leave out the taps in their padding."""

import pytest

from tests.cases.kernels import dilated
from tests.delegate import harness


@pytest.mark.two_isas
@pytest.mark.parametrize("shape", [(2, 13, 15, 17), (1, 5, 5, 9)], ids=["nine boxes", "both sides in the padding"])
@pytest.mark.parametrize("depthwise", [False, True], ids=["dense", "depthwise"])
def test_each_box_sums_its_own_taps(isa, depthwise, shape):
    harness.check(dilated(depthwise, shape), isa, threads=3)
