"""Kernels that follow indices: EMBEDDING_LOOKUP, and MediaPipe's pools with places."""

import numpy as np
import pytest

from litejit import ops
from litejit.format import Builder
from litejit.graph import Quantization, Tensor
from litejit.ops.mediapipe import MaxPoolingWithArgmax2D, MaxUnpooling2D
from tests.delegate import harness

pytestmark = pytest.mark.two_isas


@pytest.mark.parametrize("index", [-1, 5])
def test_an_embedding_reports_a_row_that_its_table_lacks(index, isa):
    b = Builder()
    table = b.constant(np.arange(105, dtype="int8").reshape(5, 21), Quantization.of(0.5))
    graph = b.graph(b.apply(ops.EmbeddingLookup(), b.input((3,), "int32"), table, dtype="float32"))
    harness.check(graph, isa, [np.int32([4, 0, 4])], threads=1)
    with pytest.raises(IndexError):
        harness.run(graph, isa, [np.int32([4, 0, index])])


def test_overlapping_padded_windows_give_the_place_of_their_first_maximum(isa):
    b, like = Builder(), Tensor("", np.dtype("float32"), ())
    op = MaxPoolingWithArgmax2D(ops.Padding.SAME, 2, 1, 3, 4, ops.Activation.RELU6)
    graph = b.graph(b.node(op, [b.input((2, 7, 6, 19))], [like, like]))
    x = np.rint(harness.random_inputs(graph)[0] * 3)
    x[0, 3], x[1, :3] = np.nan, -np.inf
    harness.check(graph, isa, [x], tolerance=0)


@pytest.mark.parametrize("place", [-0.5, 6, np.nan])
def test_unpooling_reports_a_place_outside_its_window(place, isa):
    b = Builder()
    graph = b.graph(
        b.apply(MaxUnpooling2D(ops.Padding.VALID, 2, 3, 2, 3), b.input((1, 2, 2, 5)), b.input((1, 2, 2, 5)))
    )
    places = np.full((1, 2, 2, 5), 5.1, "float32")
    places[0, 1, 0, 3] = place
    with pytest.raises(IndexError):
        harness.run(graph, isa, [places, places])
