"""Convolutions, FULLY_CONNECTED and BATCH_MATMUL."""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from litejit import format, ops
from litejit.graph import Quantization, Tensor
from litejit.ops import Activation, Padding
from litejit.ops.matmul import WeightsFormat
from tests import oracle
from tests.cases.case import BYTES, MAIN_TYPES, QUANTIZED, levels

WIDTHS = (1, 3, 4, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 129)  # around every vector width


@dataclass(frozen=True)
class Layer:
    size: tuple = (7, 9)
    depth: int = 12  # input channels
    channels: int = 20  # output channels; a depthwise layer has depth * multiplier
    kernel: tuple = (3, 3)
    stride: tuple = (1, 1)
    dilation: tuple = (1, 1)
    padding: Padding = Padding.SAME
    activation: Activation = Activation.NONE
    batch: int = 1
    groups: int = 1
    multiplier: int = 1
    bias: bool = True
    per_channel: bool = True
    narrow_bias: bool = False  # int32 rather than int64, for int16 activations
    bits: int | None = None  # of the weights, if fewer than 8
    extremes: tuple = ()  # for inputs and weights, "min" or "max": every value at that end of its type
    options: tuple = ()  # more of the operator's, as pairs


WINDOWS = {
    "3x3": Layer(),
    "1x1": Layer(kernel=(1, 1)),
    "1x1 with stride 2": Layer(kernel=(1, 1), stride=(2, 2)),
    "5x5": Layer(kernel=(5, 5)),
    "even kernel": Layer(kernel=(2, 4)),
    "valid": Layer(padding=Padding.VALID),
    "stride 2 on odd sides": Layer(stride=(2, 2)),
    "stride 2 on even sides": Layer(size=(8, 10), stride=(2, 2)),
    "5x5 with stride 2, valid": Layer(size=(12, 11), kernel=(5, 5), stride=(2, 2), padding=Padding.VALID),
    "unequal strides": Layer(stride=(3, 2), batch=2),
    "kernel larger than the image": Layer(size=(3, 2), kernel=(7, 7)),
    "single pixel": Layer(size=(1, 1)),
    "single row": Layer(size=(1, 41), kernel=(1, 5)),
    "single column": Layer(size=(41, 1), kernel=(5, 1), stride=(2, 1)),
    "first layer": Layer(size=(17, 22), depth=3, channels=32, stride=(2, 2), activation=Activation.RELU6),
}
DILATED = {
    "dilated": Layer(dilation=(2, 3)),
    "dilated, strided and valid": Layer(size=(13, 14), dilation=(3, 2), stride=(2, 3), padding=Padding.VALID),
    "dilated past the image": Layer(dilation=(12, 12)),
}
COMMON = {
    **{activation.name: Layer(activation=activation) for activation in list(Activation)[1:4]},
    "batch": Layer(batch=3),
    "one scale": Layer(per_channel=False),
}
EXTREMES = {
    f"{x} inputs, {w} weights": Layer(depth=64, extremes=(x, w)) for x in ("min", "max") for w in ("min", "max")
}
FAMILIES = {
    "conv": {
        **WINDOWS,
        **DILATED,
        "two groups": Layer(groups=2),
        "a group for each input channel": Layer(groups=12, channels=24, stride=(2, 1)),
        **{
            f"1x1 from {d} to {c}": Layer(kernel=(1, 1), depth=d, channels=c)
            for d, c in zip(WIDTHS, WIDTHS[::-1], strict=True)
        },
        **{f"3x3 with {width} channels": Layer(size=(4, 5), depth=width, channels=width) for width in WIDTHS[::3]},
    },
    "depthwise": {
        **WINDOWS,
        **DILATED,
        "multiplier 2": Layer(multiplier=2),
        "multiplier 8 of one channel": Layer(depth=1, multiplier=8, stride=(2, 2)),
        "multiplier 3": Layer(depth=7, multiplier=3, padding=Padding.VALID),
        **{f"{width} channels": Layer(depth=width, stride=(1 + width % 2,) * 2) for width in WIDTHS},
    },
    "transpose_conv": {**WINDOWS, "no bias": Layer(bias=False, stride=(2, 2))},
    "fully_connected": {
        "no bias": Layer(bias=False),
        "keeps its rank": Layer(per_channel=False, options=(("keep_num_dims", True),)),
        "one deep row": Layer(size=(1, 1), depth=1031, channels=37),
        **{
            f"from {d} to {c}": Layer(size=(1, 2), depth=d, channels=c)
            for d, c in zip(WIDTHS, WIDTHS[::-1], strict=True)
        },
    },
}


def hybrid_weights(values):
    """Converters write no -128, and TFLite's hybrid kernels for x86 get it wrong."""
    return np.maximum(values, -127)


def with_weights(maker, outputs, weights):
    """The file of the case's one node with other weights, of which `weights` makes the tensor from the present one."""
    graph = maker.builder.graph(outputs)
    (node,) = graph.nodes
    node = replace(node, inputs=(node.inputs[0], weights(node.input(1)), *node.inputs[2:]))
    return format.write(replace(graph, nodes=(node,), tensors=()))


def in_floats(weights):
    shape = [-1 if axis == weights.quant.axis else 1 for axis in range(len(weights.shape))]
    values = weights.value * weights.quant.scales.reshape(shape)
    return Tensor(weights.name, values.dtype, values.shape, data=values)


def hold_to_the_rule(maker, outputs, exact):
    """A dynamic-range node equals its float form if it is `exact`, and otherwise what LiteRT's default gives."""

    def expected():
        if exact:
            return oracle.run(with_weights(maker, outputs, in_floats), *maker.arrays)
        return oracle.ask(oracle.DEFAULT, with_weights(maker, outputs, as_bytes), [maker.arrays])[0]

    maker.oracle = expected


def as_bytes(weights):
    return replace(weights, bits=None)


def _operator(family, layer):
    options = dict(layer.options, fused_activation_function=layer.activation)
    if family == "fully_connected":
        return ops.FullyConnected(**options), (layer.channels, layer.depth)
    window = (layer.padding, *layer.stride)
    if family == "transpose_conv":
        return ops.TransposeConv(*window, **options), (layer.channels, *layer.kernel, layer.depth)
    if family == "conv":
        shape = (layer.channels, *layer.kernel, layer.depth // layer.groups)
        return ops.Conv2D(*window, *layer.dilation, **options), shape
    shape = (1, *layer.kernel, layer.depth * layer.multiplier)
    return ops.DepthwiseConv2D(*window, *layer.dilation, layer.multiplier, **options), shape


def _node(maker, op, x, weights, bias, output):
    if not isinstance(op, ops.TransposeConv):
        return maker.node(op, [x, weights, bias], output)
    sides = zip(x.shape[1:3], (op.stride_h, op.stride_w), weights.shape[1:3], strict=True)
    size = [n * stride if op.padding == Padding.SAME else (n - 1) * stride + kernel for n, stride, kernel in sides]
    shape = np.int32([x.shape[0], *size, weights.shape[0]])
    return maker.node(op, [shape, weights, x, *([bias] if bias else [])], output)


def weighted(maker, family, kind, layer):
    """`kind` is the activations' type, or "hybrid"."""
    op, shape = _operator(family, layer)
    dtype = "float32" if kind == "hybrid" else kind
    weight_type = kind if kind in MAIN_TYPES else "int8"
    channels = shape[op.channel_axis]
    depth = np.prod(shape) // channels
    inputs, values = maker.values((layer.batch, *layer.size, layer.depth), dtype), maker.values(shape, weight_type)
    for array, end in zip((inputs, values), layer.extremes, strict=False):
        array[...] = getattr(np.iinfo(array.dtype), end)
    values = values >> 8 - layer.bits if layer.bits else hybrid_weights(values) if kind == "hybrid" else values
    x = maker.feed(inputs)

    scales = maker.random.uniform(0.5, 1.5, channels if layer.per_channel and kind != "uint8" else 1)
    scales /= 64 * (depth if layer.extremes else np.sqrt(depth))  # so that outputs are about as large as inputs
    scales *= 2 ** (8 - (layer.bits or 8))
    quantization = Quantization.of(scales, maker.between(96, 160) if kind == "uint8" else 0, op.channel_axis)
    if kind == "float32":
        weights = maker.builder.constant((values / (2 * np.sqrt(depth))).astype(dtype))
    else:
        weights = maker.builder.constant(values, quantization, bits=layer.bits)

    bias = maker.values((channels,), "float32", (-1, 1))
    if dtype == "float32":
        bias = maker.constant(bias)
    else:
        steps = quantization.scales * x.quant.scale
        bias = (bias / steps).astype("int64" if kind == "int16" and not layer.narrow_bias else "int32")
        bias = maker.builder.constant(bias, Quantization.of(steps))
    outputs = _node(maker, op, x, weights, bias if layer.bias else None, maker.output(dtype))
    if kind == "hybrid":
        hold_to_the_rule(maker, outputs, exact=family in ("depthwise", "transpose_conv"))
    elif layer.bits:
        maker.oracle = lambda: oracle.run(with_weights(maker, outputs, as_bytes), inputs)
    return outputs


def boundaries(maker, family, dtype, multiplier, activation):
    """A ramp of sums through the points at which the output steps, for an exact or else a very small multiplier."""
    layer = Layer(depth=64, channels=64, kernel=(1, 1), activation=activation)
    op, shape = _operator(family, layer)
    middle = 128 * (dtype == "uint8")
    ramp = np.broadcast_to((np.arange(256) - 128 + middle).reshape(1, 16, 16, 1), (1, 16, 16, 64))
    scales = (0.5, 0.25) if multiplier else maker.random.uniform(0.01, 0.02, 2)
    x = maker.feed(ramp.astype(dtype), scales[0], middle)
    ones = np.ones(shape) if family == "depthwise" else np.eye(64).reshape(shape)
    weights = maker.constant((ones + middle).astype(dtype), scales[1], middle)
    step = x.quant.scale * weights.quant.scale
    output = maker.output(dtype, step / (multiplier or 2**-21 * maker.random.uniform(1, 2)), middle)
    sums = (np.arange(-96, 96, 3) + 0.5) * float(output.quant.scale) / float(step)
    return _node(
        maker, op, x, weights, maker.builder.constant(sums.round().astype("int32"), Quantization.of(step)), output
    )


def batch_matmul(maker, kind, first, second, options):
    dtype = "float32" if kind == "hybrid" else kind
    a = maker.input(first, dtype)
    b = maker.constant(maker.values(second, "int8"), zero_point=0) if kind == "hybrid" else maker.input(second, dtype)
    outputs = maker.node(ops.BatchMatmul(**options), [a, b], maker.output(dtype, 128 / levels(dtype)))
    if kind == "hybrid":
        hold_to_the_rule(maker, outputs, exact=len(second) > 2)
    return outputs


def matmul_by_weights(maker, kind, per_channel, adj_y):
    """With a scale for each column TFLite's integer kernel gives only zero points, so a dense layer stands in."""
    dtype, values = "float32" if kind == "hybrid" else kind, hybrid_weights(maker.values((21, 40), "int8"))
    scales = maker.random.uniform(1, 3, 21 if per_channel else 1) / 1000
    a = maker.input((10, 40), dtype)
    b = maker.builder.constant(values if adj_y else values.T, Quantization.of(scales, axis=int(not adj_y)))
    outputs = maker.node(ops.BatchMatmul(adj_y=adj_y), [a, b], maker.output(dtype))

    def as_a_dense_layer():
        builder = format.Builder()
        x, weights = builder.input(a.shape, dtype, a.quantization), builder.constant(values, Quantization.of(scales))
        bias = np.zeros(21, "int64" if kind == "int16" else "int32")
        y = builder.apply(ops.FullyConnected(), x, weights, bias, quantization=outputs[0].quantization)
        return oracle.run(format.write(builder.graph(y)), *maker.arrays)

    if kind == "hybrid":
        hold_to_the_rule(maker, outputs, exact=False)
    elif per_channel:
        maker.oracle = as_a_dense_layer
    return outputs


def unscaled_matmul(maker):
    a, b = maker.input((2, 5, 19), "int8"), maker.input((2, 19, 7), "int8")
    return maker.node(ops.BatchMatmul(), [a, b], maker.output("int32"))


def dense_of_other_types(maker, source, weight_type, result, per_channel=False, weights_zero=None):
    x, values = maker.input((3, 48), source), maker.values((10, 48), weight_type)
    zero = 131 if weight_type == "uint8" else weights_zero or 0
    scales = maker.random.uniform(0.2, 0.4, 10 if per_channel else 1) / levels(weight_type)
    steps, bias_type = scales * x.quant.scale, np.dtype("int64" if source == "int16" else "int32")
    bias = maker.builder.constant((maker.values((10,), "float32") / steps).astype(bias_type), Quantization.of(steps))
    op = ops.FullyConnected(quantized_bias_type=bias_type)
    outputs = maker.node(
        op, [x, maker.builder.constant(values, Quantization.of(scales, zero)), bias], maker.output(result)
    )
    if weight_type == "int16":  # which 2.14 reads as int8
        maker.oracle = lambda: oracle.ask(oracle.REFERENCE, format.write(maker.builder.graph(outputs)), [maker.arrays])[
            0
        ]
    return outputs


def shuffled(maker, rows):
    x = maker.input((rows, 32), "uint8", zero_point=128)
    weights = maker.constant(maker.values((8, 32), "uint8"), 0.002, 128)
    bias = maker.builder.constant(maker.values((8,), "int32", (-999, 999)), Quantization.of(x.quant.scale * 0.002))
    op = ops.FullyConnected(weights_format=WeightsFormat.SHUFFLED4x16INT8)
    patterns = maker.output("int16"), replace(x, name="")
    y, _ = maker.builder.node(op, [x, weights, bias], patterns)
    return [y]


def deep_without_a_bias(maker, family, options):
    """Its weights could make a sum pass 32 bits, but its inputs do not."""
    layer = Layer(size=(2, 2), depth=1500, channels=5, kernel=(1, 1), bias=False, options=options)
    return weighted(maker, family, "int16", layer)


def empty(maker, op, first, second):
    x, weights = maker.input(first, "float32"), maker.input(second, "float32")
    bias = [] if isinstance(op, ops.BatchMatmul) else [np.zeros(second[op.channel_axis], "float32")]
    return maker.node(op, [x, weights, *bias], x)


EMPTY = {
    "fully_connected/float32/no rows": (ops.FullyConnected(), (0, 4), (3, 4)),
    "fully_connected/float32/no channels": (ops.FullyConnected(), (2, 4), (0, 4)),
    "fully_connected/float32/no depth": (ops.FullyConnected(), (2, 3, 0), (3, 0)),
    "batch_matmul/float32/no rows": (ops.BatchMatmul(), (2, 0, 4), (4, 3)),
    "batch_matmul/float32/no depth": (ops.BatchMatmul(), (2, 0), (0, 3)),
    "conv/float32/no images": (ops.Conv2D(), (0, 3, 3, 2), (4, 1, 1, 2)),
    "conv/float32/no room for a window": (ops.Conv2D(Padding.VALID), (1, 2, 3, 2), (4, 3, 3, 2)),
    "depthwise/float32/no images": (ops.DepthwiseConv2D(), (0, 3, 3, 2), (1, 1, 1, 2)),
}


def not_compiled():
    yield "batch_matmul/int8/to int32"


def recipes():
    for family, own in FAMILIES.items():
        for dtype in MAIN_TYPES:
            for name, layer in (own | COMMON | (EXTREMES if dtype in BYTES else {})).items():
                yield f"{family}/{dtype}/{name}", weighted, family, dtype, layer
        for kind in "int16", "hybrid":
            for name, layer in (COMMON | {"strided": Layer(stride=(2, 2), depth=16)}).items():
                yield f"{family}/{kind}/{name}", weighted, family, kind, layer
        for kind in "int8", "int16", "hybrid":
            yield f"{family}/{kind}/int4 weights", weighted, family, kind, Layer(bits=4)
        for dtype in BYTES:
            for multiplier in None, 2**-6, 0.25, 0.5, 0.75, 1.0, 1.5:
                for activation in Activation.NONE, Activation.RELU:
                    name = f"{family}/{dtype}/rounding boundaries at {multiplier or 'tiny'}, {activation.name}"
                    yield name, boundaries, family, dtype, multiplier, activation
    for family in "conv", "transpose_conv", "fully_connected":
        yield f"{family}/int16/int32 bias", weighted, family, "int16", Layer(narrow_bias=True)
    for family in "transpose_conv", "fully_connected":
        yield f"{family}/int16/no bias", weighted, family, "int16", Layer(bias=False, per_channel=False)
    layer = Layer(per_channel=False, options=(("asymmetric_quantize_inputs", True),))
    yield "fully_connected/hybrid/asymmetric", weighted, "fully_connected", "hybrid", layer
    yield "conv/hybrid/pointwise", weighted, "conv", "hybrid", Layer(kernel=(1, 1), batch=2)
    yield "conv/int8/TANH, which is ignored", weighted, "conv", "int8", Layer(activation=Activation.TANH)
    for kind in "int8", "hybrid":
        yield f"fully_connected/{kind}/int2 weights", weighted, "fully_connected", kind, Layer(bits=2)
    for family, stated in product(("transpose_conv", "fully_connected"), ("float32", "int32", "int64")):
        options = (("quantized_bias_type", np.dtype(stated)),)
        yield f"{family}/int16/deep, no bias of {stated}", deep_without_a_bias, family, options
    yield "fully_connected/uint8/to int16", dense_of_other_types, "uint8", "uint8", "int16"
    yield "fully_connected/int16/int16 weights", dense_of_other_types, "int16", "int16", "int16"
    yield "fully_connected/int16/int16 weights by channel", dense_of_other_types, "int16", "int16", "int16", True
    yield "fully_connected/int16/weights with a zero point", dense_of_other_types, "int16", "int8", "int16", False, 5
    for rows in 1, 4:
        yield f"fully_connected/uint8/shuffled, {rows} rows", shuffled, rows
    for kind, adj_y in product(("int8", "int16", "hybrid"), (False, True)):
        yield f"batch_matmul/{kind}/by channel, adj_y {adj_y}", matmul_by_weights, kind, True, adj_y
    yield "batch_matmul/int16/int8 weights", matmul_by_weights, "int16", False, False
    yield "batch_matmul/int8/to int32", unscaled_matmul
    for name, arguments in EMPTY.items():
        yield name, empty, *arguments
    for kind in "float32", *QUANTIZED[1:], "hybrid":
        yield f"batch_matmul/{kind}/plain", batch_matmul, kind, (2, 5, 19), (2, 19, 7), {}
        yield f"batch_matmul/{kind}/broadcast", batch_matmul, kind, (3, 1, 5, 19), (2, 7, 19), {"adj_y": True}
        yield f"batch_matmul/{kind}/transposed", batch_matmul, kind, (2, 19, 5), (19, 33), {"adj_x": True}
