"""Where TFLite's reference is broken, ours gives the right answer. docs/exactness.md lists these cases."""

from dataclasses import replace

import numpy as np
import pytest

from litejit import format, ops
from litejit.graph import Module
from tests import oracle
from tests.cases import CASES
from tests.cases.case import Maker
from tests.cases.elementwise import every_value
from tests.cases.weighted import Layer, weighted
from tests.reference import Reference


def run(maker, outputs):
    return Reference(Module((maker.builder.graph(outputs),)))(*maker.arrays)[0]


def assert_within_a_step(maker, op, inputs, output, function):
    (y,) = maker.node(op, inputs, output)
    with np.errstate(all="ignore"):
        real = function(*(ops.dequantize(x, tensor) for x, tensor in zip(maker.arrays, inputs, strict=True)))
        assert np.abs(run(maker, y).astype(int) - ops.quantize(real, y)).max() <= 1


@pytest.fixture
def maker():
    return Maker(0)


@pytest.mark.parametrize("length", [512, 1001, 20000])
def test_softmax_of_a_long_flat_row(maker, length):
    x = maker.feed(np.zeros((1, length), "uint8"))
    assert_within_a_step(maker, ops.Softmax(), [x], maker.output("uint8", 1 / 256, 0), lambda x: 0 * x + 1 / length)


def test_quantize_saturates(maker):
    x = maker.feed(np.float32([np.inf, 1e30, -1e30, -np.inf, np.nan]))
    assert run(maker, maker.node(ops.Quantize(), [x], maker.output("int8"))).tolist() == [127, 127, -128, -128, -128]


def test_cast_saturates(maker):
    x = maker.feed(np.float32([np.inf, 3e9, -3e9, -1.9, np.nan]))
    y = run(maker, maker.node(ops.Cast(), [x], maker.output("int32")))
    assert y.tolist() == [2**31 - 1, 2**31 - 1, -(2**31), -1, 0]


def test_table_of_a_function_that_leaves_int32(maker):
    assert_within_a_step(maker, ops.Exp(), [maker.feed(every_value("int8"), 0.25)], maker.output("int8"), np.exp)


@pytest.mark.parametrize(("op", "function"), [(ops.Add(), np.add), (ops.Sub(), np.subtract)])
def test_sum_with_a_tiny_output_scale(maker, op, function):
    inputs = [maker.feed(x, 1.0, 0) for x in np.meshgrid(every_value("int8"), every_value("int8"))]
    assert_within_a_step(maker, op, inputs, maker.output("int8", 1e-9), function)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_quotients_near_zero_and_division_by_zero(maker, dtype):
    inputs = [maker.feed(x) for x in np.meshgrid(every_value(dtype), every_value(dtype))]
    assert_within_a_step(maker, ops.Div(), inputs, maker.output(dtype), lambda a, b: np.where(a == 0, 0, a / b))


def test_per_channel_fully_connected_that_keeps_its_rank():
    kept, flat = Maker(0), Maker(0)
    y = run(kept, weighted(kept, "fully_connected", "int8", Layer(options=(("keep_num_dims", True),))))
    np.testing.assert_array_equal(y.reshape(-1, 20), run(flat, weighted(flat, "fully_connected", "int8", Layer())))


def test_integer_lstm_with_peepholes_and_a_narrowing_projection():
    """Its outputs must be those of a projection as wide as the cell whose further outputs feed nothing back."""
    case = CASES["lstm/int8/everything"]
    node, width = case.graph.nodes[0], 9

    def model_with(outputs):
        tensors = list(node.inputs)
        for position in 6, 7, 8:  # the recurrent weights
            weights = tensors[position].data * (np.arange(16) < width)
            tensors[position] = replace(tensors[position], shape=(16, outputs), data=weights[:, :outputs])
        for position in 16, 17:  # the projection and its bias
            rows = tensors[position].data[:outputs]
            tensors[position] = replace(tensors[position], shape=rows.shape, data=rows)
        tensors[18] = replace(tensors[18], shape=(2, outputs))
        return format.write(replace(case.graph, nodes=(replace(node, inputs=tuple(tensors)),), tensors=()))

    (narrow,) = Reference(format.read(model_with(width)))(*case.inputs)
    np.testing.assert_array_equal(narrow, oracle.run(model_with(16), *case.inputs)[0][..., :width])


@pytest.mark.parametrize("op", [ops.Add(), ops.Mul()])
def test_infinity_stays_infinite(maker, op):
    x = maker.feed(np.float32([np.inf, -np.inf, 3e38]))
    assert run(maker, maker.node(op, [x, np.float32(3e38)], x)).tolist() == [np.inf, -np.inf, np.inf]


def test_an_int16_product_past_32_bits_saturates():
    maker = Maker(0)
    x = maker.feed(np.full((1, 1, 3), 30000, np.int16), scale=1)
    graph = maker.builder.graph(maker.node(ops.BatchMatmul(adj_y=True), [x, x], maker.output("int16", 1)))
    assert Reference(Module((graph,)))(*maker.arrays)[0].item() == 32767


@pytest.mark.parametrize(
    ("op", "function"),
    [
        (ops.Add(), np.add),
        (ops.Mul(), np.multiply),
        (ops.Div(), np.divide),
        (ops.Prelu(), lambda a, b: np.where(a < 0, a * b, a)),
    ],
    ids=lambda op: getattr(op, "name", ""),
)
def test_int16_pairs_with_zero_points(maker, op, function):
    values = np.meshgrid(*[every_value("int16")[::257]] * 2)
    inputs = [maker.feed(x, 2**-15 * 0.9, zero) for x, zero in zip(values, (32000, -31000), strict=True)]
    assert_within_a_step(maker, op, inputs, maker.output("int16", 2**-13 * 1.1, 900), function)


def test_int16_table_with_zero_points(maker):
    x = maker.feed(every_value("int16"), 1e-5, -20000)
    assert_within_a_step(maker, ops.Exp(), [x], maker.output("int16", 1e-4, -9000), np.exp)


@pytest.mark.parametrize("op", [ops.Mul(), ops.Div(), ops.SquaredDifference(), ops.Prelu()], ids=lambda op: op.name)
def test_a_broken_calibration_saturates(maker, op):
    inputs = [maker.feed(x, 0.02, 0) for x in np.meshgrid(every_value("int8"), every_value("int8")[129:])]
    assert_within_a_step(maker, op, inputs, maker.output("int8", 3e-37), op.real)


def test_log_softmax_of_a_long_flat_row(maker):
    x, output = maker.feed(np.zeros((1, 20000), "int8")), maker.output("int8", 1 / 16, 127)
    assert_within_a_step(maker, ops.LogSoftmax(), [x], output, lambda x: 0 * x - np.log(20000))


def test_quantized_product_of_no_values(maker):
    x = maker.input((2, 0), "int8")
    y = maker.node(ops.ReduceProd(), [x, np.int32([1])], maker.output("int8", 0.1, 3))
    assert run(maker, y).tolist() == [13, 13]


@pytest.mark.parametrize(
    ("op", "second", "expected"),
    [
        (ops.Relu6(), None, [0, 2, 6]),
        (ops.Sub(), np.int16([1, 2, 3]), [-8, 0, 6]),
        (ops.Div(), np.int16(2), [-3, 1, 4]),
        (ops.Sum(), np.int32([0]), 4),
        (ops.Mean(), np.int32([0]), 1),
    ],
    ids=lambda op: getattr(op, "name", ""),
)
def test_narrow_integers_with_no_scale_are_plain_integers(op, second, expected):
    builder = format.Builder()
    graph = builder.graph(builder.apply(op, builder.input((3,), "int16"), *[second] * (second is not None)))
    assert Reference(Module((graph,)))(np.int16([-7, 2, 9]))[0].tolist() == expected
