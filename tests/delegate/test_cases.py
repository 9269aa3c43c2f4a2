"""The shared one-operator cases, on the delegate."""

import pytest

from tests import oracle
from tests.cases import CASES, gather, select
from tests.cases.case import TOLERANCE
from tests.delegate import harness

# The delegate must claim every case but these.
MAY_BE_LEFT = select("cumsum/float16/*", *gather("not_compiled"))
CLAIMED = {name: case for name, case in CASES.items() if name not in MAY_BE_LEFT or harness.claims(case.graph)}


@pytest.mark.two_isas
@pytest.mark.parametrize("case", CLAIMED.values(), ids=CLAIMED)
def test_case(isa, case):
    # Where the oracle is missing, the reference stands in; the operators' own tests hold the two equal.
    expected = case.expected if oracle.HAS_TFLITE_RUNTIME else None
    harness.check(case.graph, isa, case.inputs, expected, tolerance=TOLERANCE)
