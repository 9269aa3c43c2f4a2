"""The bit operators, the feature extractors of text models, and the float operators of older models."""

import numpy as np

from litejit import ops
from litejit.graph import STRING
from tests.cases.indexing import settled

TEXT = b"the quick  brown\tfox jumps over it "
PHRASES = {"pairs": (2, 0, False), "skips": (3, 2, False), "all lengths": (3, 1, True), "one phrase": (7, 5, False)}
FAKE_RANGES = {"8 bits": (-2.1, 3.3, 8), "3 bits from zero": (0, 2.5, 3), "16 bits": (-3, 0.001, 16)}
# Bytes to a feature. With the seed's four, they reach both ends of each range of lengths that is hashed in its own way.
FEATURE_SIZES = 1, 3, 4, 12, 13, 28, 29, 60, 61, 124, 125, 200


def any_bits(maker, shape, dtype):
    return maker.feed(maker.random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True))


def exclusive_or(maker, dtype):
    a = any_bits(maker, (2, 3, 7), dtype)
    return maker.node(ops.BitwiseXor(), [a, any_bits(maker, (3, 1), dtype)], a)


def shift(maker, dtype):
    a = any_bits(maker, (3, 38), dtype)
    return maker.node(ops.RightShift(), [a, maker.feed(np.arange(-2, 36).astype(dtype))], a)


def cast_bits(maker, source, shape, result):
    x = maker.input(shape, source) if source == "float32" else any_bits(maker, shape, source)
    return maker.node(ops.Bitcast(), [x], maker.output(result))


def phrases(maker, options):
    return settled(maker, ops.SkipGram(*options), [maker.feed(np.array([TEXT], STRING))], STRING)


def project(maker, kind, dtype, width, weighted):
    inputs = [maker.values((3, 9), "float32"), maker.input((5, width), dtype)]
    inputs += [maker.input((5,), "float32")] if weighted else []
    return maker.node(ops.LshProjection(kind), inputs, maker.output("int32"))


def single(maker, op, shape=(2, 3, 4, 11)):
    x = maker.input(shape, "float32")
    return maker.node(op, [x], x)


def recipes():
    for dtype in "uint8", "int8", "uint16", "int16", "uint32", "int32":
        yield f"bitwise_xor/{dtype}/broadcast", exclusive_or, dtype
        yield f"right_shift/{dtype}/every shift", shift, dtype
    yield "bitcast/float32/same width", cast_bits, "float32", (3, 5), "int32"
    yield "bitcast/int32/narrower", cast_bits, "int32", (3, 5), "uint8"
    yield "bitcast/int16/wider", cast_bits, "int16", (3, 5, 4), "int64"
    for name, options in PHRASES.items():
        yield f"skip_gram/string/{name}", phrases, options
    for width in FEATURE_SIZES:
        yield f"lsh_projection/uint8/{width} bytes", project, ops.ProjectionType.DENSE, "uint8", width, False
    yield "lsh_projection/int32/sparse and weighted", project, ops.ProjectionType.SPARSE, "int32", 2, True
    for name, options in FAKE_RANGES.items():
        yield f"fake_quant/float32/{name}", single, ops.FakeQuant(*options)
    for name, options in {"narrow": (2, 1.0, 0.1, 0.75), "past the channels": (20, 0.5, 1.0, 0.5)}.items():
        yield f"local_response_normalization/float32/{name}", single, ops.LocalResponseNormalization(*options)


def not_compiled():
    yield "skip_gram/*"
