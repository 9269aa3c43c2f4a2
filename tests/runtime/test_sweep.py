import pytest

from tools.harness import checking, untuned


@pytest.mark.parametrize("kind", ["tiny", "loop", "decoder-block", "operator"])
def test_a_drawn_model_gives_its_reference_results_through_each_interface(kind):
    number = next(number for number in range(137, 200) if untuned.kind_of(number) == kind)
    _, content, inputs = untuned.model(2, number)
    assert not list(checking.faults(content, inputs))
