"""A dynamic-range model is at least as close to its float model as LiteRT's default is. The cases check each layer."""

import numpy as np
import pytest

import litejit
from litejit import ops
from litejit.format import Builder, write
from litejit.graph import Blocks, Quantization
from tests import oracle
from tests.delegate import harness
from tests.delegate.targets import BEST


def weights(builder, op, shape, quantized):
    values = np.random.default_rng(shape).integers(-127, 128, shape, np.int8)
    axis = getattr(op, "channel_axis", 1)
    scales = np.full(shape[axis], (shape[axis] / values.size) ** 0.5 / 64, np.float32)
    return builder.constant(values, Quantization.of(scales, axis=axis)) if quantized else values * scales[0]


def layer(builder, op, x, shape, quantized=True):
    bias = [np.zeros(shape[op.channel_axis], np.float32)] if isinstance(op, ops.Weighted) else []
    if isinstance(op, ops.TransposeConv):
        size = np.int32([*x.shape[:3], shape[0]])
        return builder.apply(op, size, weights(builder, op, shape, quantized), x, *bias, dtype=np.float32)
    return builder.apply(op, x, weights(builder, op, shape, quantized), *bias)


def uneven(shape):
    """Mostly positive, and with pixels of very different sizes: what a symmetric or a shared scale serves badly."""
    random = np.random.default_rng(0)
    return np.float32(np.maximum(random.normal(size=shape), -0.2) * np.exp(random.normal(size=(*shape[:-1], 1))))


LAYERS = {
    "3x3": (ops.Conv2D(), (24, 3, 3, 24)),
    "1x1": (ops.Conv2D(), (24, 1, 1, 24)),
    "depthwise": (ops.DepthwiseConv2D(), (1, 3, 3, 24)),
    "transposed": (ops.TransposeConv(), (24, 2, 2, 24)),
    "dense": (ops.FullyConnected(keep_num_dims=True), (24, 24)),
    "matmul": (ops.BatchMatmul(), (24, 24)),
}


@pytest.mark.parametrize("names", [*([name] for name in LAYERS), list(LAYERS)], ids=", ".join)
def test_no_further_from_the_float_model_than_litert(names):
    def model(quantized):
        builder = Builder()
        y = builder.input((2, 8, 8, 24))
        for op, shape in map(LAYERS.get, names):
            y = layer(builder, op, y, shape, quantized)
        return write(builder.graph(y))

    x = uneven((2, 8, 8, 24))
    (exact,), ((theirs,),) = oracle.run(model(False), x), oracle.ask(oracle.DEFAULT, model(True), [[x]])
    ours = litejit.load(model(True))(x)
    # Where the method is the same, the two differ only by the rounding of float32.
    assert np.linalg.norm(ours - exact) <= 1.001 * np.linalg.norm(theirs - exact)


def test_blocks_are_no_further_from_the_float_model_than_on_litert():
    random, builder, x = np.random.default_rng(0), Builder(), uneven((40, 128))
    values, scales = random.integers(-8, 8, (32, 128), np.int8), np.float16(random.uniform(0.01, 0.02, (32, 4)))
    blocks = Quantization.in_blocks(Blocks(builder.constant(scales), size=32))
    y = builder.apply(ops.FullyConnected(), builder.input(x.shape), builder.constant(values, blocks, bits=4))
    model, exact = write(builder.graph(y)), x @ (values * np.float64(scales).repeat(32, 1)).T
    ((theirs,),) = oracle.ask(oracle.DEFAULT, model, [[x]])
    assert np.linalg.norm(litejit.load(model)(x) - exact) <= 1.001 * np.linalg.norm(theirs - exact)


@pytest.mark.parametrize("rows", [1, 7, 8, 17])
def test_a_row_keeps_its_own_scale_among_others(isa, rows):
    builder = Builder()
    graph = builder.graph(layer(builder, ops.FullyConnected(), builder.input((rows, 43)), (5, 43)))
    x = uneven((rows, 43))
    x[rows // 2, 42] = np.inf
    harness.check(graph, isa, [x], tolerance=0)


@pytest.mark.parametrize(("padding", "kernel"), [(1, 1), (0, 3)], ids=["PAD before 1x1", "3x1 on one row"])
def test_rewrites_keep_which_pixels_share_a_scale(padding, kernel):
    builder = Builder()
    x = builder.input((1, 1, 9, 24))
    if padding:
        x = builder.apply(ops.Pad(), x, np.int32([[0, 0], [1, 1], [1, 1], [0, 0]]))
    graph = builder.graph(layer(builder, ops.Conv2D(), x, (8, kernel, 1, 24)))
    harness.check(graph, BEST, [uneven((1, 1, 9, 24))], tolerance=0)
