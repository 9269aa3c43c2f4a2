"""Small random graphs: whatever is fused, and however it is tiled, the GPU equals the reference."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.delegate.test_random_graphs import graphs
from tests.gpu import harness
from tests.gpu.device import EVERYTHING


@pytest.mark.parametrize("kind", ["uint8", "int8", "float32", "half"])
@settings(
    max_examples=40 if EVERYTHING else 3,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(data=st.data(), tiled_for=st.sampled_from([1, 64, 4096]))
def test_the_gpu_equals_the_reference(kind, data, tiled_for):
    half = kind == "half"
    graph = data.draw(graphs("float32" if half else kind))
    harness.check(graph, precision="half" if half else "float32", tolerance=2e-2 if half else 1e-4, tiled_for=tiled_for)
