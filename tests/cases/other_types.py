"""The rarer types of the elementwise, reducing and moving operators, and their empty tensors."""

import numpy as np

from litejit import ops
from litejit.graph import STRING, Tensor
from litejit.ops import Activation, Padding
from litejit.ops.pooling import L2Pool2D
from tests.cases.movement import SINGLE

WORDS = np.array([b"", b"a", b"ab", b"\xff\x01c"], STRING)
SHAPE = (3, 19)
PAIR = (SHAPE, SHAPE[1:])


def values(maker, shape, dtype):
    if dtype == "string":
        return maker.random.choice(WORDS, shape)
    drawn = maker.values(shape, "complex64" if dtype == "complex128" else "float32", (1, 30))
    return np.asarray(drawn * (1 if dtype[0] == "u" else maker.random.choice([-1, 1], shape))).astype(dtype)


def plain(maker, op, dtype, shapes, constants=(), result=None):
    """Inputs with no scale."""
    maker.arrays += [values(maker, shape, dtype) for shape in shapes]
    inputs = [maker.builder.input(x.shape, x.dtype) for x in maker.arrays]
    output = Tensor("", np.dtype(result or inputs[0].dtype), ())
    return maker.node(op, [*inputs, *map(np.int32, constants)], output)


def fill(maker, dtype):
    value = maker.builder.constant(values(maker, (1,), dtype).reshape(()))
    return maker.node(ops.Fill(), [np.int32([2, 3]), value], value)


def scaled(maker, op, dtype, shapes, constants=(), result=None):
    """Each input, and the output, has a scale of its own."""
    inputs = [maker.input(shape, dtype) for shape in shapes]
    return maker.node(op, [*inputs, *map(np.int32, constants)], maker.output(result or dtype))


def empty(maker, op, dtype, shapes, constants=(), result=None):
    first = maker.input(shapes[0], dtype)
    inputs = [first, *(maker.input(shape, dtype, like=first) for shape in shapes[1:]), *map(np.int32, constants)]
    if dtype == "int8" and isinstance(op, ops.Softmax | ops.LogSoftmax | ops.L2Normalization):
        first = Tensor("", first.dtype, (), op.output_quantization(first.dtype, first.dtype))
    return maker.node(op, inputs, maker.output(result) if result else first)


def join_zeros(maker):
    x = maker.input(SHAPE, "uint8")
    return maker.node(ops.Concatenation(0), [x, np.zeros(SHAPE, "uint8")], x)


def narrow_slopes(maker):
    slopes = maker.constant(maker.values((19,), "int8"), 1 / 100)
    return maker.node(ops.Prelu(), [maker.input((200, 19), "int16"), slopes], maker.output("int16"))


def narrowing_product(maker, result):
    inputs = [maker.input((200, 19), "int16", scale=2**-15) for _ in "ab"]
    return maker.node(ops.Mul(), inputs, maker.output(result, 2**-7, np.iinfo(result).min + 128))


def close_int16(maker, op):
    """A few steps apart, on scales that are a little apart."""
    a = maker.values((200, 19), "int16") // 64
    b = a + maker.random.integers(-2, 3, a.shape, "int16")
    return maker.node(op, [maker.feed(a, 0.002), maker.feed(b, 0.00201)], maker.output("bool"))


# An operator, the shapes of its inputs, its constants, and the type of its output if that is another.
PLAIN = {
    "bfloat16": [
        *((op, [SHAPE]) for op in (ops.Neg(), ops.Floor(), ops.Round(), ops.Logistic(), ops.Tanh())),
        *((op, PAIR) for op in (ops.Maximum(), ops.Minimum())),
        *((op, PAIR, (), "bool") for op in (ops.Less(), ops.Greater())),
        (ops.Atan2(), [SHAPE] * 2),
        (ops.Concatenation(1), [SHAPE] * 2),
        (ops.Pad(), [SHAPE], [[[1, 0], [2, 3]]]),
        (ops.ReverseV2(), [SHAPE], [[1]]),
    ],
    "int16": [
        *((op, PAIR) for op in (ops.Add(fused_activation_function=Activation.RELU), ops.Mul(), ops.FloorDiv())),
        *((op, PAIR, (), "bool") for op in (ops.Equal(), ops.LessEqual())),
        (ops.Abs(), [SHAPE]),
        (ops.ReduceProd(), [(19, 2)], [[1]]),
        (ops.AveragePool2D(Padding.SAME, 1, 1, 2, 3), [(1, 4, 5, 3)]),
    ],
    "uint8": [(ops.MaxPool2D(Padding.SAME, 1, 1, 2, 3), [(1, 4, 5, 3)]), (ops.ReduceProd(), [(19, 2)], [[1]])],
    "int32": [(ops.ResizeNearestNeighbor(), [(1, 4, 5, 3)], [[7, 9]])],
    "uint16": [(ops.ResizeNearestNeighbor(), [(1, 4, 5, 3)], [[7, 9]])],
    "complex128": [
        *((op, [SHAPE], (), "float64") for op in (ops.ComplexAbs(), ops.Real(), ops.Imag())),
        (ops.BroadcastTo(), [(3, 1)], [[2, 3, 4]]),
    ],
    "string": [
        *((op, PAIR, (), "bool") for op in (ops.Equal(), ops.NotEqual())),
        *((op, [SHAPE], (), "int32") for op in (ops.ShapeOf(), ops.Rank())),
    ],
}
MOVED = {
    "string": ["tensor", "all ones", "last", "middle", "backwards", "two axes"],
    "uint64": ["matrix", "reflect", "steps", "padded", "cropped", "new axis"],
}
POOL = (Padding.VALID, 1, 1, 2, 2)
EMPTY = [
    *((op, [shape]) for op in (ops.Softmax(), ops.LogSoftmax(), ops.L2Normalization()) for shape in ((0, 5), (3, 0))),
    *((kind(), [(0, 3)], [[0]]) for kind in (ops.Sum, ops.Mean, ops.ReduceMax, ops.ReduceMin)),
    *((kind(), [(0, 3)], [[1]]) for kind in (ops.Mean, ops.ReduceProd)),
    *((kind(*POOL), [shape]) for kind in (ops.MaxPool2D, ops.AveragePool2D) for shape in ((0, 4, 4, 3), (1, 1, 4, 3))),
    *((kind(), [(0, 2, 2, 3)], [[3, 4]]) for kind in (ops.ResizeBilinear, ops.ResizeNearestNeighbor)),
    (ops.ReduceMax(), [(0, 3)], [[0, 1]]),
    (ops.ArgMax(), [(0, 3)], [1], "int32"),
    (ops.Relu(), [(0, 3)]),
    (ops.Add(), [(0, 3), (3,)]),
    (ops.Concatenation(0), [(0, 3), (2, 3)]),
    (ops.Pad(), [(0, 3)], [[[1, 1], [0, 2]]]),
    (ops.Reshape(), [(0, 12)], [[-1, 0, 4]]),
    (ops.Reshape(), [(0, 6)], [[-1, 2]]),
]


def recipes():
    for dtype, rows in PLAIN.items():
        for op, *rest in rows:
            yield f"{op.name.lower()}/{dtype}/rare, no scale", plain, op, dtype, *rest
    for dtype, names in MOVED.items():
        for op, shape, *constants in map(SINGLE.get, names):
            yield f"{op.name.lower()}/{dtype}/rare, moved", plain, op, dtype, [shape], constants
    for dtype in "string", "uint16":
        yield f"fill/{dtype}/rare", fill, dtype
    for kind in ops.Sum, ops.ReduceProd, ops.ReduceMax, ops.ReduceMin:
        yield f"{kind.name.lower()}/bool/rare", scaled, kind(), "bool", [(19, 2)], [[1]]
    for dtype in "float32", "int8":
        for number, (op, *rest) in enumerate(EMPTY):
            yield f"{op.name.lower()}/{dtype}/empty {number}", empty, op, dtype, *rest
    yield "rfft2d/float32/empty", empty, ops.Rfft2D(), "float32", [(2, 0, 8)], [[2, 8]], "complex64"
    yield "l2_pool/float32/empty", empty, L2Pool2D(*POOL), "float32", [(0, 4, 4, 3)]

    yield "prelu/int16/int8 slopes", narrow_slopes
    yield "not_equal/int16/close values", close_int16, ops.NotEqual()
    yield "greater/int16/close values", close_int16, ops.Greater()
    yield "concatenation/int16/other scales", scaled, ops.Concatenation(0), "int16", [SHAPE] * 2
    yield "concatenation/uint8/zeros with no scale", join_zeros
    yield "softmax/int8/to int16 of any scale", scaled, ops.Softmax(), "int8", [SHAPE], (), "int16"
    for result in "int8", "uint8":
        yield f"mul/int16/to {result}", narrowing_product, result
    for activation in Activation.TANH, Activation.SIGN_BIT:
        options = {"fused_activation_function": activation}
        yield f"add/int8/ignored {activation.name}", scaled, ops.Add(**options), "int8", PAIR
        yield f"mul/float32/ignored {activation.name}", scaled, ops.Mul(**options), "float32", PAIR
        pool = ops.MaxPool2D(*POOL, **options)
        yield f"max_pool/float32/ignored {activation.name}", scaled, pool, "float32", [(1, 4, 4, 3)]


def not_compiled():
    yield "*/string/*"
