import numpy as np
import pytest

from litejit import ops
from litejit.format import Builder, write
from litejit.graph import Quantization, Tensor
from litejit.ops.pooling import L2Pool2D
from tests import oracle
from tests.delegate import harness, sandwich

SAME, VALID = ops.Padding.SAME, ops.Padding.VALID
RELU6 = {"fused_activation_function": ops.Activation.RELU6}

# The operator, the shape of its input, its type, and its constants.
REDUCTIONS = {
    "blocks of channels overlap": (ops.Mean(), (1, 7, 7, 333), "int8", [1, 2]),
    "few channels in several chunks": (ops.Mean(), (2, 23, 25, 3), "uint8", [1, 2]),
    "one value each": (ops.Mean(), (3, 1, 20), "int8", [1]),
    "one result": (ops.Sum(keep_dims=True), (1,), "float32", [0]),
    "alternating axes": (ops.Sum(), (2, 3, 4, 5, 37), "int8", [0, 2, 4]),
    "halves": (ops.Mean(), (3, 40, 21), "float16", [1]),
    "a run of whole vectors": (ops.Sum(), (5, 64), "int16", [1]),
    "least of a short run": (ops.ReduceMin(), (9, 5), "int8", [1]),
    "padded average": (ops.AveragePool2D(SAME, 1, 2, 3, 4, **RELU6), (2, 7, 9, 37), "int8"),
    "unrolled average": (ops.AveragePool2D(VALID, 2, 2, 2, 2), (2, 7, 9, 5), "int8"),
    "average of a corner": (ops.AveragePool2D(VALID, 9, 9, 5, 4), (2, 7, 9, 40), "uint8"),
    "window past the image": (ops.AveragePool2D(SAME, 1, 1, 1000, 1000), (1, 4, 5, 3), "float32"),
    "padded maximum": (ops.MaxPool2D(SAME, 2, 2, 3, 3, **RELU6), (2, 9, 8, 150), "int8"),
    "rows between windows": (ops.MaxPool2D(VALID, 4, 3, 2, 1), (2, 11, 8, 7), "float16"),
    "wide maximum": (ops.MaxPool2D(SAME, 1, 1, 9, 9), (1, 10, 10, 24), "uint8"),
    "huge average": (ops.AveragePool2D(SAME, 1, 1, 40, 40), (1, 41, 42, 1), "int8"),
    "wide windows far apart": (ops.MaxPool2D(SAME, 3, 3, 4, 7), (2, 9, 20, 70), "float32"),
    "unrolled root mean square": (L2Pool2D(VALID, 2, 2, 2, 2), (2, 7, 9, 5), "float16"),
    "padded root mean square": (L2Pool2D(SAME, 1, 2, 3, 4, **RELU6), (2, 7, 9, 37), "float32"),
    "log softmax of a long row": (ops.LogSoftmax(), (2, 200_000), "uint8"),
    "log softmax of one class": (ops.LogSoftmax(), (3, 1), "int8"),
    "softmax of a flat, long row": (ops.Softmax(1e-4), (2, 5000), "int8"),
    "softmax of short rows": (ops.Softmax(), (40, 2), "uint8"),
    "softmax of many pairs": (ops.Softmax(), (4500, 2), "uint8"),
    "softmax of many short rows": (ops.Softmax(0.3), (3, 190, 13), "int8"),
    "softmax of one class": (ops.Softmax(), (3, 1), "int8"),
    "softmax of halves": (ops.Softmax(0.7), (3, 37), "float16"),
    "length of a long row": (ops.L2Normalization(), (2, 40_000), "uint8"),
    "length of short rows": (ops.L2Normalization(), (300, 2), "int8"),
}


@pytest.mark.parametrize("case", REDUCTIONS.values(), ids=REDUCTIONS)
def test_reductions_match_the_reference(case, isa):
    op, shape, *rest = case
    sandwich.check(isa, op, [shape], *rest)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(("dtype", "value"), [("uint8", 255), ("int8", -128)])
def test_sums_of_extremes_do_not_overflow_16_bits(dtype, value, axis, isa):
    shape = (9000, 2) if axis == 0 else (2, 9000)
    sandwich.check(isa, ops.Mean(), [shape], dtype, [axis], values=[np.full(shape, value, dtype)])


@pytest.mark.parametrize("op", [ops.ArgMax(), ops.ArgMin()], ids=["ARG_MAX", "ARG_MIN"])
@pytest.mark.parametrize(("shape", "axis"), [((30, 21), 1), ((3, 700), 1), ((2, 300, 17), 1)])
def test_ties_go_to_the_first_index(op, shape, axis, isa):
    values = np.random.default_rng(0).choice(np.int8([-128, -1, 0, 127]), shape)
    sandwich.check(isa, op, [shape], "int8", axis, output_type="int32", values=[values])


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("count", [2, 49, 1022, 1024, 1026])
def test_averages_round_at_and_beside_ties(count, dtype, isa):
    levels = np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max)
    raised = np.arange(count)[:, None, None] < count // 2 + np.array([-1, 0, 1])[:, None]
    values = (levels + raised).astype(dtype).reshape(1, 1, count, -1)
    sandwich.check(isa, ops.AveragePool2D(VALID, 1, 1, 1, count), [values.shape], dtype, values=[values])


def unusual_floats(shape):
    return np.random.default_rng(0).choice(np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 1, -2]), shape)


@pytest.mark.parametrize(
    ("op", "constants", "output_type"),
    [
        (ops.ArgMax(), [3], "int32"),
        (ops.ArgMin(), [3], "int32"),
        (ops.ReduceMax(), [[3]], None),
        (ops.ReduceMin(), [[3]], None),
        (ops.MaxPool2D(SAME, 1, 1, 2, 1), [], None),
        (ops.Softmax(), [], None),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_nan_and_infinities_follow_the_reference(op, constants, output_type, isa):
    values = unusual_floats((1, 9, 20, 3))
    sandwich.check(isa, op, [values.shape], "float32", *constants, output_type=output_type, values=[values])


@pytest.mark.skipif(not oracle.HAS_TFLITE_RUNTIME, reason="LiteRT treats NaN differently")
@pytest.mark.parametrize("op", [ops.ReduceMax(), ops.ReduceMin()], ids=["REDUCE_MAX", "REDUCE_MIN"])
@pytest.mark.parametrize("axes", [[0, 1], [1]], ids=["whole", "partial"])
def test_nan_and_infinities_in_an_extreme(op, axes, isa):
    builder = Builder()
    graph = builder.graph(builder.apply(op, builder.input((1, 37)), np.int32(axes)))
    for pattern in [np.nan, 1, 2], [1, np.nan, 2], [np.nan], [np.inf], [-np.inf]:
        x = np.resize(np.float32(pattern), (1, 37))
        expected = oracle.run(write(graph), x)
        np.testing.assert_array_equal(ops.evaluate(graph.nodes[0], [x, np.int32(axes)]), expected)
        harness.check(graph, isa, [x], expected, threads=1, tolerance=0)


@pytest.mark.parametrize("count", [1, 6, 301])
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_top_values_come_in_order(dtype, count, isa):
    values = (
        unusual_floats((3, 301)) if dtype == "float32" else np.random.default_rng(0).integers(-5, 5, (3, 301), dtype)
    )
    builder = Builder()
    x = builder.apply(ops.ReverseV2(), builder.input(values.shape, dtype, Quantization.of(1)), [0])
    outputs = builder.node(ops.TopkV2(), [x, count], [x, Tensor("", np.dtype(np.int32), ())])
    harness.check(builder.graph(outputs), isa, [values])


def test_an_average_whose_sum_could_overflow_is_left_to_the_reference():
    builder = Builder()
    x = builder.input((1, 256, 256, 1), np.int16, Quantization.of(1))
    graph = builder.graph([builder.apply(ops.AveragePool2D(VALID, 1, 1, 256, 256), x)])
    assert harness.refusals(graph) == ["its sums may not fit in 32 bits"]
