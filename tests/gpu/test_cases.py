"""The shared one-operator cases, on the GPU."""

import zlib

import pytest

from tests import oracle
from tests.cases import CASES, select
from tests.cases.case import MAIN_TYPES, TOLERANCE
from tests.gpu import harness
from tests.gpu.device import EVERYTHING

FAMILIES = (
    *(
        "conv",
        "depthwise",
        "transpose_conv",
        "fully_connected",
        "batch_matmul",
        "max_pool",
        "average_pool",
        "mean",
        "sum",
        "reduce_max",
    ),
    *("arg_max", "softmax", "resize_bilinear", "resize_nearest_neighbor", "add", "mul", "hard_swish", "logistic"),
    *("concatenation", "transpose", "pad", "strided_slice"),
)
REQUIRED = select(*(f"{family}/{dtype}/*" for family in FAMILIES for dtype in MAIN_TYPES))
LEFT = select("*/blocks*", "*/shuffled*", "*/to int16", "*/to int32")
SAMPLE = {name: case for name, case in CASES.items() if EVERYTHING or zlib.crc32(name.encode()) % 20 == 0}
CLAIMED = {name: case for name, case in SAMPLE.items() if not harness.refusals(case.graph, case.inputs)}


@pytest.mark.parametrize("case", CLAIMED.values(), ids=CLAIMED)
def test_case(case):
    # Where the oracle is missing, the reference stands in; the operators' own tests hold the two equal.
    expected = case.expected if oracle.HAS_TFLITE_RUNTIME else None
    harness.check(case.graph, case.inputs, expected, tolerance=TOLERANCE, tiled_for=(1, 4096)[len(case.name) % 2])


def test_the_main_operators_are_claimed():
    reasons = {
        reason
        for name, case in REQUIRED.items()
        if name not in LEFT
        for reason in harness.refusals(case.graph, case.inputs)
    }
    assert reasons <= {"it has an empty tensor"}
