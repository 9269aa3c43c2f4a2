"""Tensors of 4 and 2 bits, blocks of scales, and the other forms of the conversions that few files have."""

from dataclasses import replace

import numpy as np

from litejit import format, ops
from litejit.graph import Blocks, Quantization, Tensor
from tests import oracle
from tests.cases.weighted import with_weights

TYPES = {"int4": ("int8", 4), "uint4": ("uint8", 4), "int2": ("int8", 2), "int8": ("int8", None)}
TYPES |= {"uint8": ("uint8", None), "int16": ("int16", None)}


def pattern(name, quantization=None):
    dtype, bits = TYPES[name]
    return Tensor("", np.dtype(dtype), (), quantization, bits=bits)


def draw(maker, shape, name):
    like = pattern(name)
    return maker.random.integers(*like.limits, shape, like.dtype, endpoint=True)


def packed_input(maker, shape, name, quantization=None):
    maker.arrays.append(draw(maker, shape, name))
    return maker.builder.input(shape, TYPES[name][0], quantization, bits=TYPES[name][1])


def on_litert(maker, outputs, which=oracle.PLAIN):
    """2.14 takes these files, but reads them wrongly."""
    maker.oracle = lambda: oracle.ask(which, format.write(maker.builder.graph(outputs)), [maker.arrays])[0]
    return outputs


def narrow(maker, op, name):
    """Half of the values are out of range."""
    quantization = Quantization.of(0.25, 3) if isinstance(op, ops.Quantize) else None
    x = maker.input((3, 22), "float32", (-4, 4) if quantization else (-20, 20))
    return on_litert(maker, maker.node(op, [x], pattern(name, quantization)))


def widen(maker, op, name):
    x = packed_input(maker, (3, 22), name, Quantization.of(0.25, 3) if isinstance(op, ops.Dequantize) else None)
    return on_litert(maker, maker.node(op, [x], maker.output("float32")))


def gather(maker):
    table = packed_input(maker, (5, 6), "int4", Quantization.of(0.5))
    return on_litert(maker, maker.node(ops.Gather(), [table, maker.input((7,), "int32", (0, 4))], table))


def embed(maker, name):
    quantization = Quantization.of(maker.random.uniform(0.1, 1, 11))
    table = maker.builder.constant(draw(maker, (11, 8), name), quantization, bits=TYPES[name][1])
    return embed_in(maker, table)


def embed_in(maker, table):
    indices = maker.input((9,), "int32", (0, table.shape[0] - 1))
    return on_litert(maker, maker.node(ops.EmbeddingLookup(), [indices, table], maker.output("float32")))


def quantize_channels(maker, name):
    quantization = Quantization.of(maker.random.uniform(0.01, 0.1, 5), draw(maker, 5, name) // 2, axis=1)
    return maker.node(ops.Quantize(), [maker.input((2, 5, 7), "float32")], pattern(name, quantization))


def requantize(maker, source, source_zero, result, result_zero):
    values = maker.values((3, 37), source, (-(10**5), 10**5))
    maker.arrays.append(values)
    x = maker.builder.input(
        values.shape, source, (source_zero is not None and Quantization.of(0.003, source_zero)) or None
    )
    return maker.node(ops.Quantize(), [x], Tensor("", np.dtype(result), (), Quantization.of(0.0021, result_zero)))


def in_blocks(maker, shape, name, block, zero_points=None):
    """A constant and its real values. `block` is a size along the last axis, or a shape."""
    lengths = block if isinstance(block, tuple) else (1,) * (len(shape) - 1) + (block,)
    counts = [-(-size // length) for size, length in zip(shape, lengths, strict=True)]
    scales = (maker.random.uniform(0.1, 0.4, counts) / pattern(name).limits[1]).astype("float16")
    zeros = zero_points and maker.values(counts, zero_points, (-1, 1))
    constants = (values if values is None else maker.builder.constant(values) for values in (scales, zeros))
    blocks = Blocks(*constants, shape=block) if isinstance(block, tuple) else Blocks(*constants, size=block)
    values = draw(maker, shape, name)
    owners = np.ix_(*(np.arange(size) // length for size, length in zip(shape, lengths, strict=True)))
    real = (values - (zeros[owners] if zero_points else 0.0)) * scales[owners].astype("float32")
    return maker.builder.constant(values, Quantization.in_blocks(blocks), bits=TYPES[name][1]), real.astype("float32")


def dequantize_blocks(maker, *form):
    return on_litert(maker, maker.node(ops.Dequantize(), [in_blocks(maker, *form)[0]], maker.output("float32")))


def embed_blocks(maker, *form):
    return embed_in(maker, in_blocks(maker, *form)[0])


def multiply_blocks(maker, op, dtype, *form):
    """Each row of a float input is one that 8 bits hold exactly, so the result is that of the float weights."""
    weights, real = in_blocks(maker, *form)
    steps = np.c_[np.full((5, 2), [-100, 155]), np.random.default_rng(0).integers(-100, 156, (5, 62))]
    x = maker.input((5, 64), dtype) if dtype == "int8" else maker.feed(np.float32(steps * np.c_[1:6] / 256))
    bias = maker.constant(maker.values(weights.shape[:1], "float32"))
    if dtype == "int8":
        bias = maker.builder.constant((bias.value * 1000).astype("int32"), Quantization.of(0.001))
    outputs = maker.node(op, [x, weights, *[bias] * isinstance(op, ops.Weighted)], maker.output(dtype))
    if dtype == "int8":
        return on_litert(maker, outputs)
    floats = replace(weights, dtype=real.dtype, quantization=None, data=real, bits=None)
    maker.oracle = lambda: oracle.run(with_weights(maker, outputs, lambda _: floats), *maker.arrays)
    return outputs


def gather_strings(maker, op, shape, indices):
    words = np.array([b"", b"one", b"\0two\0", "é".encode(), b"4", b"five"], object).reshape(shape)
    table = maker.builder.constant(words)
    return maker.node(op, [table, maker.feed(np.int32(indices))], table)


BLOCKS = {
    "int4 in runs": ((12, 64), "int4", 32),
    "int8 in runs": ((12, 64), "int8", (1, 16)),
    "int2 with fractional zero points": ((12, 64), "int2", (1, 32), "float32"),
    "uint4 with zero points": ((12, 64), "uint4", (1, 32), "int32"),
    "int16 in tiles that overhang": ((12, 64), "int16", (5, 24)),
}


def recipes():
    for name in "int4", "uint4":
        yield f"quantize/float32/to {name}", narrow, ops.Quantize(), name
        yield f"dequantize/{name}/an input", widen, ops.Dequantize(), name
        yield f"cast/{name}/to float32", widen, ops.Cast(), name
    for name in "int4", "uint4", "int2":
        yield f"cast/float32/to {name}", narrow, ops.Cast(), name
    for name in "int8", "int4", "int2":
        yield f"embedding_lookup/hybrid/{name} by row", embed, name
    for name in "int8", "uint8", "int16":
        yield f"quantize/float32/by channel to {name}", quantize_channels, name
    for source, zero, result, result_zero in [
        *(("float32", None, "int16", -9), ("int16", -32768, "int8", 3), ("int16", -32768, "int32", 0)),
        *(("uint8", 100, "int16", 700), ("int32", 0, "int16", 0)),
    ]:
        yield f"quantize/{source}/zero point {zero} to {result}", requantize, source, zero, result, result_zero
    yield "gather/int4/rows", gather
    yield "gather/string/a vector", gather_strings, ops.Gather(), (6,), [[5, 0], [2, 3]]
    yield "gather_nd/string/rows", gather_strings, ops.GatherNd(), (3, 2), [[2], [1]]
    yield "gather_nd/string/elements", gather_strings, ops.GatherNd(), (3, 2), [[2, 1], [1, 0]]
    for name, form in BLOCKS.items():
        yield f"embedding_lookup/hybrid/blocks of {name}", embed_blocks, *form
        yield f"fully_connected/hybrid/blocks of {name}", multiply_blocks, ops.FullyConnected(), "float32", *form
        if isinstance(form[2], tuple):
            yield f"dequantize/{form[1]}/blocks of {name}", dequantize_blocks, *form
            yield f"fully_connected/int8/blocks of {name}", multiply_blocks, ops.FullyConnected(), "int8", *form
    for kind, dtype in ("hybrid", "float32"), ("int8", "int8"):
        op, form = ops.BatchMatmul(adj_y=True), BLOCKS["int8 in runs"]
        yield f"batch_matmul/{kind}/blocks", multiply_blocks, op, dtype, *form


def not_compiled():
    yield "dequantize/*/blocks*"
