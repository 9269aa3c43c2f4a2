"""Pools, reductions and normalizations."""

import numpy as np

from litejit import ops
from litejit.graph import Tensor
from litejit.ops import Activation, Padding
from litejit.ops.pooling import L2Pool2D
from tests.cases.case import BYTES, MAIN_TYPES, QUANTIZED, REALS, levels

# The ranges of the pool's and the stride's sides. No stride stands for the pool's size, and no pool for the image's.
POOLS = {
    "unit pool": ((1, 1), (1, 1)),
    "pool equal to stride": ((2, 7), None),
    "large pool, small stride": ((4, 7), (2, 3)),
}


def pool(maker, kind, dtype, sides, strides, padding, activation=Activation.NONE, channels=None):
    size = [maker.between(10, 25) for _ in "hw"]
    window = [maker.between(*sides) for _ in "hw"] if sides else size
    stride = [maker.between(*strides) for _ in "hw"] if strides else window
    x = maker.input((maker.between(2, 4), *size, channels or maker.between(5, 16)), dtype, (-8, 8))
    return maker.node(kind(padding, *stride, *window, fused_activation_function=activation), [x], x)


def _pools():
    for family, kind in ("max_pool", ops.MaxPool2D), ("average_pool", ops.AveragePool2D), ("l2_pool", L2Pool2D):
        for dtype in ("float32",) if kind is L2Pool2D else REALS:
            prefix, recipe = f"{family}/{dtype}", (pool, kind, dtype)
            for name, ranges in POOLS.items():
                for padding in Padding:
                    yield f"{prefix}/{name}, {padding.name}", *recipe, *ranges, padding
            yield f"{prefix}/global", *recipe, None, (1, 1), Padding.VALID
            yield f"{prefix}/pool larger than the image", *recipe, (26, 30), (3, 5), Padding.SAME
            for activation in list(Activation)[1:4]:
                yield f"{prefix}/{activation.name}", *recipe, (3, 5), (2, 3), Padding.SAME, activation
            for channels in 1, 33, 64, 131:
                yield f"{prefix}/{channels} channels", *recipe, (2, 3), (1, 2), Padding.SAME, Activation.NONE, channels


AXES = {
    "height and width": ((2, 7, 7, 35), [1, 2], False),
    "height and width, kept": ((1, 14, 9, 72), [1, 2], True),
    "last": ((3, 5, 37), [-1], False),
    "first": ((6, 5, 4), [0], True),
    "apart and repeated": ((3, 4, 5, 6), [3, 1, -1], False),
    "all": ((4, 3, 5), [0, 1, 2], False),
}
REDUCTIONS = {
    ops.Mean: (*REALS, "int32"),
    ops.Sum: (*REALS, "int32"),
    ops.ReduceMax: (*MAIN_TYPES, "int32"),
    ops.ReduceMin: (*MAIN_TYPES, "int32"),
    ops.ReduceProd: ("float32",),
    ops.ReduceAny: ("bool",),
    ops.ReduceAll: ("bool",),
}


def reduce(maker, kind, dtype, shape, axes, keep):
    x = maker.input(shape, dtype, (0.5, 1.5) if kind is ops.ReduceProd else (-40, 40))
    spans = {ops.Mean: 5.3, ops.Sum: 211}
    output = maker.output(dtype, spans[kind] / levels(dtype)) if kind in spans else x
    return maker.node(kind(keep), [x, np.int32(axes)], output)


def product(maker, dtype, axes):
    x = maker.input((3, 50, 2), dtype, scale=4 / levels(dtype))
    return maker.node(ops.ReduceProd(), [x, np.int32(axes)], maker.output(dtype))


def along_axis(maker, op, dtype, axis, result):
    x = maker.input((3, 9, 21), dtype)
    return maker.node(op, [x, np.int32(axis)], maker.output(result))


def top(maker, dtype):
    x = maker.input((3, 200), dtype)
    return maker.node(ops.TopkV2(), [x, np.int32(17)], x, maker.output("int32"))


def normalize(maker, op, dtype, shape, span, result):
    """`result` is the output's type, and `span` the input's width in real numbers."""
    x = maker.input(shape, dtype, (-span / 2, span / 2), scale=span / levels(dtype))
    fixed = op.output_quantization(x.dtype, np.dtype(result)) if result in QUANTIZED else None
    return maker.node(op, [x], Tensor("", np.dtype(result), (), fixed))


def recipes():
    yield from _pools()
    for kind, types in REDUCTIONS.items():
        for dtype in types:
            for name, arguments in AXES.items():
                yield f"{kind.name.lower()}/{dtype}/{name}", reduce, kind, dtype, *arguments
    for dtype in "int8", "int16":
        yield f"reduce_prod/{dtype}/first", product, dtype, [0]
        yield f"reduce_prod/{dtype}/apart", product, dtype, [0, 2]
    for dtype in *MAIN_TYPES, "int32":
        yield f"arg_max/{dtype}/last", along_axis, ops.ArgMax(np.dtype("int64")), dtype, -1, "int64"
        yield f"arg_max/{dtype}/middle", along_axis, ops.ArgMax(), dtype, 1, "int32"
        yield f"arg_min/{dtype}/first", along_axis, ops.ArgMin(), dtype, 0, "int32"
        yield f"topk_v2/{dtype}/rows", top, dtype
    for dtype in "float32", "int32":
        yield f"cumsum/{dtype}/plain", along_axis, ops.Cumsum(), dtype, -1, dtype
        yield f"cumsum/{dtype}/exclusive, reversed", along_axis, ops.Cumsum(True, True), dtype, 1, dtype
    for dtype in REALS:
        for shape, span, beta in ((1, 1001), 30, 1), ((500, 10), 9, 1), ((2, 3, 40, 21), 3, 0.7), ((300, 2), 200, 2):
            yield f"softmax/{dtype}/rows of {shape[-1]}", normalize, ops.Softmax(beta), dtype, shape, span, dtype
    yield "softmax/int8/to int16", normalize, ops.Softmax(), "int8", (50, 30), 12, "int16"
    yield "log_softmax/float32/rows", normalize, ops.LogSoftmax(), "float32", (5, 33), 20, "float32"
    for dtype in BYTES:
        for shape, span in ((3, 1001), 12), ((2000, 10), 9), ((500, 3), 40), ((40, 21), 0.5), ((300, 2), 4000):
            yield f"log_softmax/{dtype}/rows of {shape[-1]}", normalize, ops.LogSoftmax(), dtype, shape, span, dtype
    for dtype in MAIN_TYPES:
        for shape in (200, 3), (2, 3, 5, 130):
            name = f"l2_normalization/{dtype}/rows of {shape[-1]}"
            yield name, normalize, ops.L2Normalization(), dtype, shape, 8, dtype
