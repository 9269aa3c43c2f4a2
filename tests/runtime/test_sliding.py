import numpy as np
import pytest
from numpy.testing import assert_array_equal

import litejit
from litejit import ops
from litejit.format import Builder, read, write
from litejit.passes.sliding import find_sliding
from litejit.runtime import engine
from tests.runtime import graphs

SAME, VALID = ops.Padding.SAME, ops.Padding.VALID
CHANNELS = 2


def whole_numbers(*shape, seed=0):
    """Floats whose sums are exact in any order."""
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(np.float32)


def conv(kernel, stride=1, dilation=1, padding=SAME):
    op = ops.Conv2D(stride_h=1, stride_w=stride, dilation_w_factor=dilation, padding=padding)
    return lambda builder, x: builder.apply(op, x, whole_numbers(CHANNELS, 1, kernel, x.shape[-1], seed=kernel) + 0.5)


def pool(size, stride, padding=SAME):
    return step(ops.MaxPool2D(stride_h=1, stride_w=stride, filter_height=1, filter_width=size, padding=padding))


def step(op, *constants):
    return lambda builder, x: builder.apply(op, x, *constants)


def beside(op, *steps):
    """`op` of x and of what the steps make of x."""
    return lambda builder, x: builder.apply(op, x, through(builder, x, steps))


def through(builder, x, steps):
    for each in steps:
        x = each(builder, x)
    return x


def model(steps):
    builder = Builder()
    return write(builder.graph(through(builder, builder.input((1, 1, 48, CHANNELS)), steps)))


LOCAL = {
    "valid": [conv(5, padding=VALID), conv(3, dilation=4, padding=VALID)],
    "same, with even windows": [conv(4), conv(2, dilation=3)],
    "strided": [conv(5, 2), conv(4, 2, padding=VALID), pool(3, 2)],
    "stride 3, wider than its window": [conv(2, 3), pool(4, 1)],
    "causal": [step(ops.Pad(), np.int32([[0, 0], [0, 0], [6, 0], [0, 0]])), conv(3, dilation=3, padding=VALID)],
    "padded past its window": [conv(3), step(ops.Pad(), np.int32([[0, 0], [0, 0], [1, 9], [0, 1]])), conv(3, 2)],
    "residual": [beside(ops.Add(), conv(7), step(ops.Relu())), beside(ops.Concatenation(axis=-1), conv(3))],
    "a dense layer for each frame": [
        conv(3),
        step(ops.Reshape(), np.int32([1, -1, CHANNELS])),
        step(ops.FullyConnected(keep_num_dims=True), whole_numbers(3, CHANNELS)),
    ],
}
GLOBAL = {
    "a mean over time": [beside(ops.Sub(), step(ops.Mean(keep_dims=True), np.int32([2])))],
    "joined in time": [beside(ops.Concatenation(axis=2), conv(3))],
    "reversed": [step(ops.ReverseV2(), np.int32([2]))],
    "a softmax over time": [step(ops.Reshape(), np.int32([1, -1])), step(ops.Softmax(beta=1.0))],
    "a long stride": [conv(3, 4), conv(3, 4)],
}


@pytest.fixture(autouse=True)
def every_length_is_passing(monkeypatch):
    monkeypatch.setattr(engine, "_PLANS_STORED", 0)


@pytest.mark.parametrize("steps", LOCAL.values(), ids=LOCAL)
def test_pieces_equal_the_whole(steps, monkeypatch):
    content = model(steps)
    inner = [tensor.index for tensor in read(content).main.producers]
    expected = litejit.load(content, outputs=inner, reference=True)
    # On the reference too, so that the many lengths compile nothing.
    monkeypatch.setattr("litejit.delegate.cpu.lowering.refusal", lambda node: "left for the test")
    pieces = litejit.load(content, outputs=inner, cache=False)
    for length in *range(700, 709), 1500, 2049:
        x = whole_numbers(1, 1, length, CHANNELS)
        for found, whole in zip(pieces.run([x]), expected.run([x]), strict=True):
            assert_array_equal(found, whole, strict=True)
        assert len(pieces.plan_for([x.shape])[1].pieces) > 1


@pytest.mark.parametrize("steps", GLOBAL.values(), ids=GLOBAL)
def test_what_reads_far_is_not_cut(steps):
    assert not find_sliding(read(model([conv(3), *steps])), 0, 2, (1, 1, 700, CHANNELS)).timelines


def test_a_head_that_pools_over_time_follows_the_pieces(allocated):
    dense = step(ops.FullyConnected(), whole_numbers(3, CHANNELS))
    content = model([conv(3), conv(3, 2), step(ops.Sum(), np.int32([1, 2])), dense])
    interpreter, pooled = allocated(content), read(content).main.nodes[2].output.index
    (output,) = interpreter._interpreter.OutputIndices()
    expected = litejit.load(content, outputs=[output, pooled], reference=True)
    for length in 300, 777:
        x = whole_numbers(1, 1, length, CHANNELS)
        interpreter.resize_tensor_input(0, x.shape)
        interpreter.allocate_tensors()
        interpreter.set_tensor(0, x)
        interpreter.invoke()
        assert interpreter._interpreter.main.workspace.route.sliding.head
        assert_array_equal(interpreter.get_tensor(output), expected(x)[0], strict=True)
    assert_array_equal(interpreter.get_tensor(pooled), expected(x)[1], strict=True)


def test_an_output_that_is_a_shape_follows_the_length():
    builder = Builder()
    y = conv(3)(builder, builder.input((1, 1, 48, CHANNELS)))
    outputs = builder.apply(ops.Mean(), y, np.int32([1, 2])), builder.apply(ops.ShapeOf(), y, dtype=np.int32)
    measure = litejit.load(builder.graph(outputs))
    for length in 300, 301:
        assert measure(whole_numbers(1, 1, length, CHANNELS))[1].tolist() == [1, 1, length, CHANNELS]


def test_a_hundred_lengths_take_two_plans(compiles):
    interpreter, expected = (
        litejit.Interpreter(model_content=graphs.audio()),
        litejit.load(graphs.audio(), reference=True),
    )
    for length in range(600, 2000, 14):
        x = np.random.default_rng(length).integers(-128, 128, (1, 1, length, 4), np.int8)
        interpreter.resize_tensor_input(0, x.shape)
        interpreter.allocate_tensors()
        interpreter.set_tensor(0, x)
        interpreter.invoke()
        assert interpreter.get_output_details()[0]["shape"].tolist() == [1, 1, length - 4, 16]
        assert_array_equal(interpreter.get_tensor(3), expected(x))
    assert len(compiles) == 2
