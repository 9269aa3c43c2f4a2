import numpy as np
import pytest

import litejit
from litejit import ops
from litejit.runtime import verify
from litejit.runtime.verify import Verifier
from tests.runtime import graphs
from tests.runtime.graphs import inputs_for


def verifier(content, rows=None):
    model = litejit.load(content)
    return Verifier(model.engine, 0, inputs_for(model, rows))


@pytest.mark.parametrize("content", [graphs.classifier, graphs.accumulator, graphs.branching, graphs.calculator])
def test_sound_models_agree(content):
    checker = verifier(content())
    assert checker.first_parting(checker.reference()) is None


@pytest.mark.parametrize("rows", [1, 2])
def test_one_step_in_one_integer_is_found_at_its_first_node(rows):
    checker = verifier(graphs.classifier(), rows)
    expected = checker.reference()
    for tensor in checker.tensors[1::2]:
        expected[tensor.index].flat[-1] ^= 1
    assert str(checker.first_parting(expected)).startswith("node 1 (MAX_POOL_2D): 1 of the")


@pytest.mark.parametrize(("error", "parts"), [(1e-5, False), (1e-2, True), (np.nan, True), (np.inf, True)])
def test_floats_have_a_tolerance(error, parts):
    checker = verifier(graphs.calculator())
    expected = checker.reference()
    expected[2][0, 0] += error
    assert (checker.first_parting(expected) is not None) == parts


def test_a_fault_that_shows_only_when_fused_is_found(monkeypatch):
    checker = verifier(graphs.chain((1, 4), *[(ops.Add(), np.float32([1]))] * 7))
    expected, run, hidden = checker.reference(), Verifier._run, checker.tensors[3]

    def wrong_after_hidden(self, engine, tensors):
        values = run(self, engine, tensors)
        return {index: x + (hidden not in tensors and index > hidden.index) for index, x in values.items()}

    monkeypatch.setattr(verify.Verifier, "_run", wrong_after_hidden)
    assert str(checker.first_parting(expected)).startswith("node 4 (ADD), fused with the nodes before it")
