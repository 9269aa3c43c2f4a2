"""The weighted operators where no oracle is right, and the memory of their references."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import litejit
from litejit import ops
from litejit.format import Builder, read, write
from litejit.graph import Module, Quantization
from litejit.ops import weighted
from litejit.passes import dequantizing
from litejit.passes.specialize import specialize
from tests.cases import CASES, select
from tests.cases.case import Maker
from tests.cases.packed import in_blocks
from tests.reference import Reference

ONE = Quantization.of(1)


def pointwise(op, x, weights, output):
    """The results of one layer without a bias, compiled and on the reference, for a row of inputs."""
    builder, dense = Builder(), isinstance(op, ops.FullyConnected)
    x, weights = (values.reshape(len(values), *(1, 1)[: 2 * (not dense)], -1) for values in (x, weights))
    inputs = [builder.input(x.shape, x.dtype, ONE), builder.constant(weights, ONE)]
    if isinstance(op, ops.TransposeConv):
        inputs = [np.int32([len(x), 1, 1, len(weights)]), *inputs[::-1]]
    content = write(builder.graph(builder.apply(op, *inputs, dtype=x.dtype, quantization=Quantization.of(output))))
    return [y.reshape(len(x), -1) for y in (litejit.load(content)(x), *Reference(read(content))(x))]


@pytest.mark.parametrize("kind", [ops.FullyConnected, ops.Conv2D, ops.TransposeConv], ids=lambda kind: kind.name)
@pytest.mark.parametrize(("stated", "expected"), [("float32", 15360), ("int64", 15360), ("int32", -6115)])
def test_int16_sums_without_a_bias_wrap_only_if_the_options_say_so(kind, stated, expected):
    x, weights = np.full((2, 1024), [[30000], [-30000]], np.int16), np.full((1, 1024), 100, np.int8)
    for y in pointwise(kind(quantized_bias_type=np.dtype(stated)), x, weights, 2e5):
        assert y.tolist() == [[expected], [-expected]]


@pytest.mark.parametrize("dtype", ["int8", "int16"])
@pytest.mark.parametrize("op", [ops.FullyConnected(), ops.Conv2D()], ids=lambda op: op.name)
def test_a_huge_multiplier_saturates(op, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    for y in pointwise(op, np.array([[4], [0], [-100]], dtype), np.int8([[1], [64]]), 1e-35):
        assert y.tolist() == [[high, high], [0, 0], [low, low]]


def test_a_dense_layer_of_no_depth_gives_its_bias():
    builder = Builder()
    y = builder.apply(ops.FullyConnected(), builder.input((2, 0)), np.zeros((2, 0), np.float32), np.float32([1, 2]))
    assert litejit.load(write(builder.graph(y)))(np.zeros((2, 0), np.float32)).tolist() == [[1, 2], [1, 2]]


BANDED = select("*/batch", "*/hybrid/pointwise", "batch_matmul/*by channel*", "fully_connected/*/blocks*overhang")
BANDED = {name: case for name, case in BANDED.items() if isinstance(case.graph.nodes[0].op, weighted.Product)}


@pytest.mark.parametrize("case", BANDED.values(), ids=BANDED)
def test_channels_may_be_taken_a_few_at_a_time(monkeypatch, case):
    for module in "weighted", "matmul":
        monkeypatch.setattr(f"litejit.ops.{module}.WEIGHTS_AT_ONCE", 100)
    monkeypatch.setattr(dequantizing, "MAX_BLOCKWISE_BYTES", 0)
    case.check(Reference(case.module)(*case.inputs))


@pytest.mark.parametrize("form", ["int8", "hybrid", "blocks"])
def test_the_reference_of_a_large_layer_takes_less_memory_than_its_weights(monkeypatch, form):
    monkeypatch.setattr(weighted, "WEIGHTS_AT_ONCE", 2**14)
    maker, shape, dtype = Maker(0), (1024, 512), "int8" if form == "int8" else "float32"
    weights = (
        in_blocks(maker, shape, "int4", 32)[0] if form == "blocks" else maker.constant(np.ones(shape, "int8"), 1, 0)
    )
    outputs = maker.node(ops.FullyConnected(), [maker.input((1, 512), dtype), weights], maker.output(dtype))
    tracemalloc.start()
    try:
        ops.evaluate(maker.builder.graph(outputs).nodes[0], [*maker.arrays, weights.value])
        assert tracemalloc.get_traced_memory()[1] < weights.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("room", "dtypes"), [(0, ["int8"] * 2), (5000, ["float32", "int8"]), (7000, ["float32"] * 2)])
def test_blockwise_weights_become_floats_only_while_there_is_room(monkeypatch, room, dtypes):
    monkeypatch.setattr(dequantizing, "MAX_BLOCKWISE_BYTES", room)
    module = Module((CASES["fully_connected/hybrid/blocks of int2 with fractional zero points"].graph,) * 2)
    assert [specialize(module, index).nodes[-1].input(1).dtype for index in (0, 1)] == dtypes


def test_weights_that_are_labelled_uint8_are_read_as_signed():
    case = CASES["depthwise/hybrid/batch"]
    (node,) = case.graph.nodes
    x, weights, bias = node.inputs
    labelled = Quantization.of(weights.quant.scales, 7, weights.quant.axis)
    weights = replace(weights, dtype=np.dtype("uint8"), quantization=labelled, data=weights.value.view("uint8"))
    graph = replace(case.graph, nodes=(replace(node, inputs=(x, weights, bias)),), tensors=())
    assert_array_equal(Reference(read(write(graph)))(*case.inputs), Reference(case.module)(*case.inputs))
