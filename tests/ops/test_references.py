"""Every reference against the oracle."""

import struct

import numpy as np
import pytest
import tflite

from litejit import format, ops
from litejit.graph import Module, Quantization
from tests import oracle
from tests.cases import CASES, gather, select
from tests.cases.case import assert_matches
from tests.reference import Reference


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_reference_matches_oracle(case):
    case.check(Reference(case.module)(*case.inputs))


def test_every_operator_has_a_case():
    tested_elsewhere = {"VAR_HANDLE", "CALL_ONCE", "READ_VARIABLE", "ASSIGN_VARIABLE", "IF", "WHILE"}
    only_in_corpus = {"DENSIFY", "Convolution2DTransposeBias"}
    graphs = [case.graph for case in CASES.values()]
    graphs += [graph for _, file in gather("seeds") for graph in format.read(file).graphs]
    covered = {node.op.name for graph in graphs for node in graph.nodes}
    assert set(ops.OPERATORS) - covered <= tested_elsewhere | only_in_corpus


@pytest.mark.parametrize("case", select("lstm/*").values(), ids=select("lstm/*"))
def test_state_carries_over(case):
    calls = [[np.roll(case.inputs[0], shift)] for shift in range(3)]
    reference = Reference(case.module)
    for inputs, expected in zip(calls, oracle.run_calls(case.model, calls), strict=True):
        assert_matches(reference(*inputs), expected)


NON_FINITE = select(
    *(f"{family}/float32/*" for family in ("arg_m*", "minimum", "maximum", "reduce_m*", "floor_div", "relu", "prelu")),
    *(f"{family}/float32/RELU6" for family in ("conv", "depthwise", "add", "max_pool", "average_pool")),
)


@pytest.mark.skipif(not oracle.HAS_TFLITE_RUNTIME, reason="LiteRT treats NaN differently")
@pytest.mark.parametrize("case", NON_FINITE.values(), ids=NON_FINITE)
def test_nan_and_infinities_behave_as_in_the_oracle(case):
    inputs, random = [x.copy() for x in case.inputs], np.random.default_rng(0)
    for x in (x for x in inputs if x.size):
        x.flat[random.integers(x.size, size=9)] = [np.nan, np.inf, -np.inf] * 3
    assert_matches(Reference(case.module)(*inputs), oracle.run(case.model, *inputs))


def pack_weights_as_int4(model):
    copy = bytearray(model)
    root = tflite.Model.GetRootAs(copy)
    weights = root.Subgraphs(0).Tensors(root.Subgraphs(0).Operators(0).Inputs(1))
    copy[weights._tab.Pos + weights._tab.Offset(6)] = tflite.TensorType.INT4
    buffer = root.Buffers(weights.Buffer())
    values = buffer.DataAsNumpy()
    packed = values[::2] & 15 | values[1::2] << 4
    start = buffer._tab.Vector(buffer._tab.Offset(4))
    copy[start - 4 : start + packed.size] = struct.pack("<I", packed.size) + packed.tobytes()
    return bytes(copy)


@pytest.mark.parametrize(
    ("op", "shape"),
    [(ops.Conv2D(), (8, 3, 3, 8)), (ops.DepthwiseConv2D(), (1, 3, 3, 8)), (ops.FullyConnected(), (8, 8))],
)
def test_int4_weights(op, shape):
    random, builder = np.random.default_rng(0), format.Builder()
    x = builder.input((1, 5, 6, 8), "int8", Quantization.of(0.1, 3))
    weights = builder.constant(random.integers(-7, 8, shape, "int8"), Quantization.of(0.03))
    bias = builder.constant(random.integers(-99, 99, 8, "int32"), Quantization.of(0.003))
    model = pack_weights_as_int4(format.write(builder.graph(builder.apply(op, x, weights, bias))))
    values = random.integers(-128, 128, x.shape, "int8")
    assert_matches(Reference(format.read(model))(values), oracle.run(model, values))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("op", "function"),
    [
        (ops.Div(), np.divide),
        (ops.Minimum(), np.minimum),
        (ops.Maximum(), np.maximum),
        (ops.SquaredDifference(), lambda a, b: (a - b) ** 2),
    ],
)
def test_rank_12_and_float16_which_the_oracle_lacks(op, function, dtype):
    random, builder = np.random.default_rng(0), format.Builder()
    a, b = (random.uniform(1, 4, shape).astype(dtype) for shape in ((2, 1) * 6, (1, 2) * 5))
    graph = builder.graph(builder.apply(op, builder.input(a.shape, dtype), builder.input(b.shape, dtype)))
    assert_matches(Reference(Module((graph,)))(a, b), [function(np.float32(a), np.float32(b)).astype(dtype)], 0)


@pytest.mark.parametrize("padding", ops.Padding)
@pytest.mark.parametrize("kernel", [2, 4])
def test_transpose_bias_matches_oracle(padding, kernel):
    random, builder = np.random.default_rng(0), format.Builder()
    x, weights, bias = (
        random.normal(size=shape).astype("float32") for shape in ((1, 6, 4, 3), (5, kernel, kernel, 3), 5)
    )
    op = ops.Convolution2DTransposeBias(padding, 2, 2)
    graph = builder.graph(builder.apply(op, builder.input(x.shape), weights, bias))
    assert_matches(Reference(Module((graph,)))(x), oracle.run(format.write(graph), x))
