import numpy as np
import pytest

from litejit import ops
from litejit.format import Builder
from tests.delegate import harness, sandwich


@pytest.mark.parametrize(("shape", "length"), [((3, 1, 2), 2), ((5, 2, 40), 8), ((7, 1, 401), 512)])
def test_frames_are_cut_or_padded_to_the_length(shape, length, isa):
    sandwich.check(isa, ops.Rfft2D(), [shape], "float32", [1, length], output_type="complex64")


def test_magnitudes_hold_over_the_whole_range(isa):
    sides = np.float32([0, 3e-30, -4e-30, 1, -7, 2e30, 1e38, np.inf, np.nan])
    values = np.stack(np.meshgrid(sides, sides), -1).view(np.complex64)
    builder = Builder()
    graph = builder.graph(
        [builder.apply(ops.ComplexAbs(), builder.input(values.shape, np.complex64), dtype=np.float32)]
    )
    (result,) = harness.run(graph, isa, [values], threads=2)
    np.testing.assert_allclose(result, np.hypot(values.real, values.imag), rtol=1e-6)
