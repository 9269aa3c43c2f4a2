import pytest

from litejit import ops
from tests.cases import select
from tests.cases.case import Case, assert_matches
from tests.cases.recurrent import bidirectional_lstm, bidirectional_rnn, lstm
from tests.delegate import harness
from tests.reference import Reference

# Forms on which TFLite goes wrong, and which therefore are not shared cases.
WITHOUT_ORACLE = {
    "merged, batch major": (
        bidirectional_lstm,
        ops.BidirectionalSequenceLstm(time_major=False, merge_outputs=True),
        "float32",
        "auxiliary",
        ("projection",),
        5,
    ),
    "hybrid, time major": (bidirectional_rnn, ops.BidirectionalSequenceRnn(time_major=True), "hybrid", "backward"),
    "coarse cell": (lstm, ops.UnidirectionalSequenceLstm(), "int8", (), 2**-7),
}
CASES = select(
    "lstm/float32/projection", "lstm/int8/projection", "lstm/int8/time major", "svdf/*/rank 3*", "svdf/int8/long*"
)
CASES |= {name: Case(name, *recipe) for name, recipe in WITHOUT_ORACLE.items()}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_state_carries_over_to_the_next_call(case, isa):
    reference, state = Reference(case.module), {}
    for seed in range(5):
        inputs = harness.random_inputs(case.module, seed)
        assert_matches(harness.run(case.module, isa, inputs, threads=2, state=state), reference(*inputs))
