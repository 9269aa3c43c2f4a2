"""The kernels of operators whose output sizes depend on values, at the values that the shared cases lack."""

import numpy as np
import pytest

from litejit import ops
from litejit.format import Builder
from litejit.graph import Tensor
from tests.delegate import harness

ODD_FLOATS = np.float32([np.nan, -0.0, 1e-45, 0, np.inf, np.nan, 1e-45, 2, np.inf])
# The multiples of this number all fall in the first slot of UNIQUE's hash table.
COLLIDING = (np.arange(200, dtype=np.uint64) * np.uint64(pow(0x9E3779B97F4A7C15, -1, 2**64))).view(np.int64)
SCORES = np.arange(120, dtype=np.float32).reshape(3, 40) * 7 % 23

# An operator, its inputs, and the types of its outputs.
CASES = {
    "denormals are not zero, and -0 is": (ops.Where(), [ODD_FLOATS], ["int64"]),
    "nothing is found": (ops.Where(), [np.zeros((2, 3), bool)], ["int64"]),
    "each NaN is distinct, and the zeros are not": (ops.Unique(), [ODD_FLOATS], ["float32", "int32"]),
    "values that collide": (ops.Unique(), [COLLIDING], ["int64", "int32"]),
    "more segments than rows": (ops.SegmentSum(), [SCORES, np.int32([0, 7, 7])], ["float32"]),
    "no segment": (ops.SegmentSum(), [SCORES, np.int32([-1, -1, -1])], ["float32"]),
    **{f"the top {k}": (ops.TopkV2(), [SCORES, np.array(k, np.int32)], ["float32", "int32"]) for k in (0, 5, 40)},
}


def graph_of(op, arrays, dtypes):
    builder = Builder()
    inputs = [builder.input(x.shape, x.dtype) for x in arrays]
    return builder.graph(builder.node(op, inputs, [Tensor("", np.dtype(dtype), (1,)) for dtype in dtypes]))


@pytest.mark.two_isas
@pytest.mark.parametrize(("op", "arrays", "dtypes"), CASES.values(), ids=CASES)
def test_odd_values(isa, op, arrays, dtypes):
    harness.check(graph_of(op, arrays, dtypes), isa, arrays, threads=1, tolerance=0)


@pytest.mark.two_isas
@pytest.mark.parametrize("k", [-1, 41])
def test_a_k_outside_the_row_is_refused(isa, k):
    arrays = [SCORES, np.array(k, np.int32)]
    with pytest.raises(ValueError, match=f"cannot take {k} of 40"):
        harness.run(graph_of(ops.TopkV2(), arrays, ["float32", "int32"]), isa, arrays)
