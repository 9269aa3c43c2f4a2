"""Elementwise operators. Quantized ones of one input see every value of their type."""

import numpy as np

from litejit import ops
from litejit.graph import Quantization
from litejit.ops import Activation
from tests.cases.case import BYTES, MAIN_TYPES, QUANTIZED, REALS, levels

POSITIVE = (ops.Sqrt, ops.Rsqrt, ops.Log)
UNARY = [
    *(kind() for kind in ops.OPERATORS.values() if issubclass(kind, ops.Unary) and "QUANTIZE" not in kind.name),
    ops.LeakyRelu(0.2),
    ops.LeakyRelu(-1.5),
    ops.Gelu(True),
]
NOT_IN_TFLITE = {"FLOOR_DIV/int64", "LESS/bool", "LESS_EQUAL/bool", "GREATER/bool", "GREATER_EQUAL/bool"}
NOT_IN_TFLITE |= {"PRELU/int16", "EQUAL/int16"}  # at any two scales; other_types.py has the forms that it does have
BROADCASTS = {
    "same shape": ((2, 5, 7, 19), (2, 5, 7, 19)),
    "channels": ((2, 5, 7, 19), (19,)),
    "squeeze and excite": ((2, 1, 1, 72), (2, 5, 7, 72)),
    "scalar": ((), (3, 67)),
    "pixels": ((1, 6, 7, 9), (1, 6, 7, 1)),
    "both sides": ((4, 1, 5, 1), (3, 1, 17)),
}


def every_value(dtype):
    return np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1).astype(dtype)


def unary(maker, op, dtype, span=None, ratio=None):
    """`span` is the input's width in real numbers, and `ratio` the output's scale over the input's."""
    positive = isinstance(op, POSITIVE)
    if dtype in QUANTIZED:
        values, zero_point = every_value(dtype), None
        if positive:
            values, zero_point = (values[values >= 0], 0) if dtype == "int16" else (values, values.min())
        x = maker.feed(values, span and span / levels(dtype), zero_point)
    else:
        x = maker.input((3, 5, 23), dtype, (0.01, 9) if positive else (-7, 7))
    if isinstance(op, ops.Logistic | ops.Tanh) and dtype in QUANTIZED:
        logistic, lowest = isinstance(op, ops.Logistic), np.iinfo(dtype).min
        fixed = (2**-15, 0) if dtype == "int16" else (1 / 256, lowest) if logistic else (1 / 128, lowest + 128)
        return maker.node(op, [x], maker.output(dtype, *fixed))
    return maker.node(op, [x], maker.output(dtype, ratio and x.quant.scale * ratio))


def convert(maker, op, source, result):
    values = every_value(source) if source in QUANTIZED else maker.values((1001,), source, (0, 9))
    return maker.node(op, [maker.feed(values)], maker.output(result))


def quantize_ties(maker, dtype):
    output = maker.output(dtype)
    halves = (np.arange(-300, 300, dtype="float32") + 0.5) * output.quant.scale
    x = maker.feed(np.stack([np.nextafter(halves, -np.inf), halves, np.nextafter(halves, np.inf)]))
    return maker.node(ops.Quantize(), [x], output)


def flip_sign(maker, source, result):
    x = maker.feed(every_value(source))
    shift = np.iinfo(result).min - np.iinfo(source).min
    return maker.node(ops.Quantize(), [x], maker.output(result, x.quant.scale, x.quant.zero_point + shift))


def dequantize_channels(maker):
    maker.arrays.append(maker.values((4, 5, 6), "int8"))
    x = maker.builder.input((4, 5, 6), "int8", Quantization.of(maker.random.uniform(0.1, 1, 5), 0, 1))
    return maker.node(ops.Dequantize(), [x], maker.output("float32"))


def binary(maker, op, dtype, shapes, constant=False):
    span = (1, 4) if isinstance(op, ops.Pow) else (-40, 40)
    a, b = (maker.values(shape, dtype, span) for shape in shapes)
    quantization = ()
    if isinstance(op, ops.Div | ops.FloorDiv | ops.FloorMod):
        zero, gap = 0, 1
        if op.rescales and dtype in QUANTIZED:
            # TFLite's quantized division goes wrong for quotients near zero, so neither operand comes near it.
            zero, gap = {"uint8": 120, "int8": -8, "int16": 0}[dtype], 24 * levels(dtype) // 256
            quantization = 12.8 / levels(dtype), zero
        a, b = (np.where(np.abs(x.astype(float) - zero) < gap, zero + gap, x).astype(dtype) for x in (a, b))
    first = maker.feed(a, *quantization)
    if dtype in QUANTIZED and not op.rescales:
        quantization = first.quant.scale, first.quant.zero_point
    second = (maker.constant if constant else maker.feed)(b, *quantization)
    output = maker.output("bool" if isinstance(op, ops.Comparison) else dtype)
    return maker.node(op, [first, second], output if op.rescales else first)


def all_pairs(maker, op, dtype, scales):
    values = every_value(dtype)[:: levels(dtype) // 256 + (dtype == "int16")]
    a, b = np.meshgrid(values, values)
    return maker.node(op, [maker.feed(a, scales[0]), maker.feed(b, scales[1])], maker.output(dtype, scales[2]))


def select(maker, op, dtype, shapes):
    condition, a = maker.input(shapes[0], "bool"), maker.input(shapes[1], dtype)
    return maker.node(op, [condition, a, maker.input(shapes[2], dtype, like=a)], a)


def add_many(maker, dtype):
    parts = [maker.input((3, 7), dtype) for _ in range(5)]
    return maker.node(ops.AddN(), parts, parts[0])


def _names(op):
    """The types that an operator declares and the oracle can be asked about. other_types.py has the rest."""
    return [dtype.name for dtype in op.types if dtype in ops.dtypes.ANY and dtype != "float16"]


def _unary_recipes():
    for op in UNARY:
        for dtype in _names(op):
            for span in (None, 8, 20 if isinstance(op, ops.Exp) else 60) if dtype in QUANTIZED else (None,):
                yield f"{op.name.lower()}/{dtype}/{op}, span {span or 'drawn'}", unary, op, dtype, span
    for op in ops.Logistic(), ops.Tanh():
        for span in 16, 32:
            yield f"{op.name.lower()}/int16/scale {span}/65536", unary, op, "int16", span
    for dtype in BYTES:
        for span in 0.05, 0.5, 2, 3, 6, 12, 24, 100, 1000:
            for ratio in 0.02, 0.5, 1, 3.7:
                yield f"hard_swish/{dtype}/span {span}, ratio {ratio}", unary, ops.HardSwish(), dtype, span, ratio
        for ratio in 2 / 3, 6 / 7, 2:
            yield f"relu/{dtype}/rounding boundaries at {ratio:.2f}", unary, ops.Relu(), dtype, None, ratio


def _conversion_recipes():
    for dtype in QUANTIZED:
        yield f"quantize/float32/to {dtype}", convert, ops.Quantize(), "float32", dtype
        yield f"quantize/float32/ties to {dtype}", quantize_ties, dtype
        yield f"dequantize/{dtype}/every value", convert, ops.Dequantize(), dtype, "float32"
        for result in (*BYTES, "int16") if dtype != "int16" else ("int8", "int16"):
            yield f"quantize/{dtype}/to {result}", convert, ops.Quantize(), dtype, result
    yield "quantize/uint8/flips the sign bit", flip_sign, "uint8", "int8"
    yield "quantize/int8/flips the sign bit", flip_sign, "int8", "uint8"
    yield "dequantize/int8/per channel", dequantize_channels
    for source in "float32", "uint8", "int32", "int64", "bool":
        for result in "float32", "uint8", "int32", "bool":
            yield f"cast/{source}/to {result}", convert, ops.Cast(), source, result
    for op in ops.ComplexAbs(), ops.Real(), ops.Imag():
        yield f"{op.name.lower()}/complex64/vector", convert, op, "complex64", "float32"


def _binary_recipes():
    main = (ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Minimum, ops.Maximum, ops.SquaredDifference)
    for kind in (kind for kind in ops.OPERATORS.values() if issubclass(kind, ops.Binary)):
        for dtype in _names(kind):
            prefix, recipe = f"{kind.name.lower()}/{dtype}", (binary, kind(), dtype)
            if f"{kind.name}/{dtype}" in NOT_IN_TFLITE:
                continue
            yield f"{prefix}/same shape", *recipe, BROADCASTS["same shape"]
            if kind is not ops.Atan2:
                yield f"{prefix}/constant channels", *recipe, BROADCASTS["channels"], True
            if kind in main and dtype in MAIN_TYPES:
                for name, shapes in BROADCASTS.items():
                    yield f"{prefix}/{name}", *recipe, shapes
                yield f"{prefix}/constant scalar", *recipe, ((3, 67), ()), True
            if issubclass(kind, ops.Fused) and dtype in (*MAIN_TYPES, "int32"):
                for activation in list(Activation)[1:4]:
                    op = kind(fused_activation_function=activation)
                    yield f"{prefix}/{activation.name}", binary, op, dtype, BROADCASTS["same shape"]
    for op in ops.Add(), ops.Sub(), ops.Mul():
        for dtype in QUANTIZED:
            unit = 256 / levels(dtype)
            for name, scales in {"drawn": (None,) * 3, "ties": (unit / 8, unit / 32, unit / 8)}.items():
                yield f"{op.name.lower()}/{dtype}/all pairs, {name}", all_pairs, op, dtype, scales
            yield f"{op.name.lower()}/{dtype}/all pairs, boundaries", all_pairs, op, dtype, (0.03, 0.03, 0.036)


def recipes():
    yield from _unary_recipes()
    yield from _conversion_recipes()
    yield from _binary_recipes()
    for dtype in *REALS, "int32":
        yield f"select/{dtype}/same shape", select, ops.Select(), dtype, [(4, 9)] * 3
        yield f"select/{dtype}/rows", select, ops.Select(), dtype, [(4,), (4, 9), (4, 9)]
        yield f"select_v2/{dtype}/broadcast", select, ops.SelectV2(), dtype, [(9,), (4, 1), (3, 1, 9)]
    for dtype in "float32", "int32":
        yield f"add_n/{dtype}/five", add_many, dtype
