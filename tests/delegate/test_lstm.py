import pytest

from tests.cases import select
from tests.cases.case import assert_matches
from tests.delegate import harness
from tests.reference import Reference

CASES = select("lstm/float32/projection", "lstm/int8/projection", "lstm/int8/time major")


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_state_carries_over_to_the_next_call(case, isa):
    reference, state = Reference(case.module), {}
    for seed in range(3):
        inputs = harness.random_inputs(case.module, seed)
        assert_matches(harness.run(case.module, isa, inputs, threads=2, state=state), reference(*inputs))
