import numpy as np
import pytest

from litejit import ops
from litejit.codegen import isa as isas
from litejit.format import Builder
from litejit.graph import Quantization
from tests.delegate import harness
from tests.delegate.elementwise.chains import every_pair, formulas, kernels, single

WITH_FMA = isas.ISAS["avx2"]
RELU6 = {"fused_activation_function": ops.Activation.RELU6}

# The scale and zero point of each input and of the output, and the formulas that they should get.
PAIRS = {
    "residual sum": (ops.Add(), [(0.0213, 3), (0.0377, 120), (0.0451, 77)], ["Sum"]),
    "difference": (ops.Sub(), [(0.0713, 101), (0.0077, 0), (0.0651, 127)], ["Sum"]),
    "equal scales": (ops.Add(), [(0.05, 7)] * 3, ["Sum"]),
    "every other sum is a tie": (ops.Add(), [(0.05, 120), (0.05, 110), (0.1, 100)], ["Sum"]),
    "clamped sum": (ops.Add(**RELU6), [(0.03, 100), (0.04, 90), (0.051, 5)], ["Sum", "Bound", "Bound"]),
    "sum beyond 16 bits": (ops.Add(), [(1.3, 100), (0.9, 90), (0.001, 5)], ["ByteFixedPoint"]),
    "sum beyond 32 bits": (ops.Sub(), [(1.3, 100), (0.9, 90), (1e-7, 5)], ["PairTable"]),
    "sum of negligible inputs": (ops.Add(), [(2.8e-35, 0), (3.1e-35, 0), (0.0235, 9)], ["ByteFixedPoint"]),
    "sum on a negligible scale": (ops.Sub(), [(0.02, 100), (0.03, 90), (3e-35, 9)], ["PairTable"]),
    "product on a negligible scale": (ops.Mul(), [(0.0235, 0), (1 / 256, 9), (2.8e-35, 3)], ["ByteFixedPoint"]),
    "negligible product": (ops.Mul(), [(1e-20, 0), (1e-20, 9), (0.1, 3)], ["Product"]),
    "gate": (ops.Mul(), [(0.043, 9), (1 / 255, 0), (0.021, 20)], ["Product"]),
    "product of both signs": (ops.Mul(), [(0.043, 127), (0.011, 90), (0.061, 120)], ["Product"]),
    "product beyond 16 bits": (ops.Mul(), [(1.5, 127), (1.1, 90), (0.061, 120)], ["ByteFixedPoint"]),
    "prelu": (ops.Prelu(), [(0.043, 117), (0.004, 90), (0.031, 60)], ["Product", "Table", "BySign"]),
    "quotient": (ops.Div(), [(0.043, 117), (0.02, 90), (0.031, 60)], ["Quotient"]),
    "quotient with ties": (ops.Div(), [(0.5, 117), (1, 90), (1, 60)], ["PairTable"]),
    "quotient on a negligible scale": (ops.Div(), [(0.043, 117), (0.02, 90), (1e-12, 60)], ["PairTable"]),
}


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize(("op", "scales", "expected"), PAIRS.values(), ids=PAIRS)
def test_every_pair_of_bytes(op, scales, expected, dtype, isa):
    scales = [(scale, zero + np.iinfo(dtype).min) for scale, zero in scales]
    graph = single(op, (65536,), (65536,), dtype=dtype, scales=scales)
    harness.check(graph, isa, every_pair(dtype), threads=1)
    assert formulas(graph, WITH_FMA) == expected


@pytest.mark.parametrize("op", [ops.Add(), ops.Sub(), ops.Mul()], ids=lambda op: op.name)
def test_random_scales_are_exact_and_nearly_always_proved(op):
    random, isa, proved = np.random.default_rng(1), isas.runnable()[-1], 0
    for _ in range(40):
        a, b = np.exp(random.uniform(-5, -2, 2))
        output = (a * b * 128 if isinstance(op, ops.Mul) else a + b) * random.uniform(0.3, 1.2)
        scales = list(zip((a, b, output), random.integers(0, 256, 3), strict=True))
        graph = single(op, (65536,), (65536,), dtype="uint8", scales=scales)
        harness.check(graph, isa, every_pair("uint8"), threads=1)
        proved += formulas(graph, WITH_FMA) != ["ByteFixedPoint"]
    assert proved >= 36


def test_squared_differences_are_exact_and_nearly_always_proved(isa):
    random, proved = np.random.default_rng(2), 0
    for _ in range(20):
        a, b = np.exp(random.uniform(-7, -2, 2))
        scales = (a, b, (a + b) ** 2 * random.uniform(0.01, 200))
        scales = list(zip(scales, random.integers(-128, 128, 3), strict=True))
        graph = single(ops.SquaredDifference(), (65536,), (65536,), dtype="int8", scales=scales)
        harness.check(graph, isa, every_pair("int8"), threads=1)
        proved += formulas(graph, WITH_FMA) == ["SquaredDifference"]
    assert proved >= 18


def test_a_chain_from_one_int16_is_one_table(isa):
    builder = Builder()
    x = builder.input((2**16,), "int16", Quantization.of(3e-4))
    graph = builder.graph(builder.apply(ops.Mul(), x, builder.apply(ops.Logistic(), x, **_quantization(2**-15))))
    harness.check(graph, isa, [np.arange(2**16).astype("int16")], threads=1)
    assert formulas(graph, isa) == ["Int16Table"]


def _quantization(scale, zero=0):
    return {"quantization": Quantization.of(scale, zero)}


def _swish(builder, x):
    return builder.apply(ops.Mul(), x, builder.apply(ops.Logistic(), x, **_quantization(1 / 256, -128)))


def _hard_sigmoid(builder, x):
    three, sixth = (builder.constant(np.int8(127), Quantization.of(value / 127)) for value in (3, 1 / 6))
    raised = builder.apply(ops.Add(**RELU6), x, three, **_quantization(6 / 255, -128))
    return builder.apply(ops.Mul(), sixth, raised, **_quantization(1 / 255, -128))


def _through_floats(builder, x):
    real = builder.apply(ops.Exp(), builder.apply(ops.Dequantize(), x, dtype="float32"))
    return builder.apply(ops.Quantize(), real, dtype="uint8", **_quantization(0.1, 3))


def _threshold(builder, x):
    return builder.apply(ops.Greater(), x, builder.constant(np.int8(20), x.quantization), dtype="bool")


TABLES = {
    "x times its own gate": (_swish, ["Table"]),
    "constants on either side": (_hard_sigmoid, ["Table"]),
    "floats in between": (_through_floats, ["Table"]),
    "a boolean result": (_threshold, ["Table"]),
    "a pure clamp": (lambda builder, x: builder.apply(ops.Relu6(), x), ["Bound", "Bound"]),
    "one side of a clamp": (lambda builder, x: builder.apply(ops.Relu(), x), ["Bound"]),
    "the identity": (lambda builder, x: builder.apply(ops.Quantize(), x), []),
    "a change of sign": (lambda b, x: b.apply(ops.Quantize(), x, dtype="uint8", **_quantization(0.06, 133)), []),
}


@pytest.mark.parametrize(("recipe", "expected"), TABLES.values(), ids=TABLES)
def test_a_chain_from_one_byte_is_one_table_or_less(recipe, expected, isa):
    builder = Builder()
    graph = builder.graph(recipe(builder, builder.input((256,), "int8", Quantization.of(0.06, 5))))
    harness.check(graph, isa, [np.arange(-128, 128, dtype="int8")], threads=1)
    assert formulas(graph, isa) == expected


@pytest.mark.parametrize("zero_point", [-98, -97, -96, 0, 100])
def test_a_table_that_is_flat_on_the_left_loses_no_entry(isa, zero_point):
    builder = Builder()
    x = builder.input((256,), "int8", Quantization.of(0.06, zero_point))
    graph = builder.graph(builder.apply(ops.Relu(), x, **_quantization(0.05, -100)))
    harness.check(graph, isa, [np.arange(-128, 128, dtype="int8")], threads=1)


def test_other_scales_and_lengths_share_a_kernel():
    first = single(ops.Add(), (100,), (100,), dtype="int8")
    second = single(ops.Sub(), (7, 900), (7, 900), dtype="int8", scales=[(0.011, -3), (0.017, 4), (0.023, 9)])
    assert kernels(first, WITH_FMA) == kernels(second, WITH_FMA)


def test_quantize_saturates_and_sends_nan_to_the_lowest_value(isa):
    builder = Builder()
    y = builder.apply(ops.Quantize(), builder.input((7,)), dtype="int8", **_quantization(0.5, 3))
    x = np.float32([np.nan, np.inf, -np.inf, 3e38, -3e38, 0.25, -0.25])
    harness.check(builder.graph(y), isa, [x], [np.int8([-128, 127, -128, 127, -128, 4, 2])])


@pytest.mark.parametrize("zero", [0, -30000])
def test_an_int16_chain_is_one_kernel(zero, isa):
    builder = Builder()
    x, y = (builder.input(shape, "int16", Quantization.of(2e-4, zero)) for shape in ((7, 19), (19,)))
    total = builder.apply(ops.Sub(**RELU6), x, y, **_quantization(3e-4))
    gate = builder.apply(ops.Logistic(), total, **_quantization(2**-15))
    product = builder.apply(ops.Mul(), gate, builder.constant(np.int16(-9000), Quantization.of(3e-5)))
    graph = builder.graph(builder.apply(ops.Prelu(), product, builder.constant(np.int8(77), Quantization.of(0.01, 4))))
    harness.check(graph, isa)
    names = [name for name in formulas(graph, isa) if name != "Scalar"]
    assert names == ["FixedPoint", "Int16Table"]


@pytest.mark.two_isas
@pytest.mark.parametrize(("op", "scale"), [(ops.Mul(), 4e-3), (ops.Mul(), 1e-12), (ops.Prelu(), 4e-3)])
def test_int16_products_past_32_bits(op, scale, isa):
    values = np.int16([-32768, -32767, -4096, -1, 0, 1, 1000, 30000, 32767])
    graph = single(op, (9, 1), (9,), dtype="int16", scales=[(2e-4, 32767), (1e-4, -32768), (scale, 9)])
    harness.check(graph, isa, [values[:, None], values], threads=1)


@pytest.mark.parametrize(
    ("op", "dtype", "quantization"),
    [
        (ops.Div(), "int16", None),
        (ops.Add(), "int8", None),
    ],
)
def test_what_no_formula_computes_exactly_is_left_to_the_reference(op, dtype, quantization):
    builder = Builder()
    x = builder.input((9,), dtype, quantization)
    assert harness.refusals(builder.graph(builder.apply(op, x, builder.input((9,), dtype, quantization))))


@pytest.mark.two_isas
@pytest.mark.parametrize("scale", [1e-7, 3e-4, 50])
def test_int16_division_at_the_ends_of_its_range(scale, isa):
    values = np.int16([-32768, -32767, -4096, -255, -2, -1, 0, 1, 2, 3, 1000, 16384, 32767])
    graph = single(ops.Div(), (13, 1), (13,), dtype="int16", scales=[(2e-4, 0), (7e-4, 0), (scale, 0)])
    harness.check(graph, isa, [values[:, None], values], threads=1)
