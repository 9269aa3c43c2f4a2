import numpy as np
import pytest

from litejit import ops
from litejit.format import Builder
from litejit.graph import Quantization
from litejit.passes.quantizing import quantize_early
from tests.delegate import harness

BORDERS = np.int32([[0, 0], [1, 2], [2, 1], [0, 0]])


@pytest.mark.parametrize(
    ("tapped", "order"),
    [
        (False, ["DEQUANTIZE", "QUANTIZE", "RESIZE_NEAREST_NEIGHBOR", "MIRROR_PAD"]),
        (True, ["DEQUANTIZE", "RESIZE_NEAREST_NEIGHBOR", "QUANTIZE", "MIRROR_PAD"]),
    ],
    ids=["up to the dequantize", "up to a tensor that is an output"],
)
def test_quantize_moves_ahead_of_copies(tapped, order, isa):
    builder = Builder()
    real = builder.apply(ops.Dequantize(), builder.input((1, 5, 7, 3), "int8", Quantization.of(0.1, 4)), dtype="f4")
    resized = builder.apply(ops.ResizeNearestNeighbor(), real, np.int32([11, 13]))
    padded = builder.apply(ops.MirrorPad(), resized, BORDERS)
    y = builder.apply(ops.Quantize(), padded, dtype="int8", quantization=Quantization.of(0.07, -9))
    graph = builder.graph([y, resized] if tapped else y)
    assert [node.op.name for node in quantize_early(harness.specialize(graph)).nodes] == order
    harness.check(graph, isa, threads=1)
