"""The custom operators that LiteRT has: speech, MediaPipe's pooling, language models and quantization tools."""

import numpy as np

from litejit import ops
from litejit.ops.audio import AudioSpectrogram, Mfcc
from litejit.ops.genai import ScaledDotProductAttention, UpdateExternalKvCache
from litejit.ops.mediapipe import MaxPoolingWithArgmax2D, MaxUnpooling2D
from litejit.ops.quantizer_tools import HadamardRotation, NumericVerify


def single(maker, op, shape):
    x = maker.input(shape, "float32")
    return maker.node(op, [x], x)


def cepstrum(maker, op, rate):
    x = maker.input((2, 3, 257), "float32", (0, 50))
    return maker.node(op, [x, np.int32([rate])], x)


def pool_and_unpool(maker, padding, height, width):
    """XNNPACK, the oracle, keeps the places in a form of its own, so only the pair can be compared."""
    x, options = maker.input((2, 12, 8, 5), "float32"), (padding, height, width, height, width)
    pooled = maker.node(MaxPoolingWithArgmax2D(*options), [x], x, x)
    return maker.node(MaxUnpooling2D(ops.Padding.VALID, *options[1:]), pooled, x)


def attention(maker, groups, *options):
    """The options must fit a float32, since XNNPACK misreads a float64."""
    query = maker.input((1, 3, 4, 8), "float32")
    inputs = [maker.input(shape, "float32") for shape in ((1, 6, groups, 8), (1, 6, groups, 8), (1, 1, 3, 6))]
    return maker.node(ScaledDotProductAttention(*options), [query, *inputs], query)


def cache_update(maker, positions):
    caches = [maker.input((1, 7, 2, 3), "float32") for _ in range(2)]
    inputs = [maker.feed(np.int32(positions)), *(maker.input((1, len(positions), 2, 3), "float32") for _ in caches)]
    return maker.node(UpdateExternalKvCache(), [*caches, *inputs], *caches)


def verify(maker, dtype):
    x, real = maker.input((3, 5), dtype), maker.input((3, 5), "float32")
    return maker.node(NumericVerify(), [x, real], real)


def recipes():
    for name, options in {"squared": (480, 160, True), "whole FFT": (64, 100), "shortest": (2, 1)}.items():
        yield f"spectrogram/float32/{name}", single, AudioSpectrogram(*options), (900, 2)
    yield "spectrogram/float32/no frame", single, AudioSpectrogram(64, 8), (63, 2)
    for name, (*options, rate) in {
        "speech": (4000, 20, 40, 13, 16000),
        "up to half the rate": (4000, 0, 10, 10, 8000),
        "past half the rate": (7600, 20, 40, 13, 8000),
        "empty bands": (900, 300, 60, 20, 44100),
    }.items():
        yield f"mfcc/float32/{name}", cepstrum, Mfcc(*options), rate
    yield "max_unpool/float32/2x2", pool_and_unpool, ops.Padding.SAME, 2, 2
    yield "max_unpool/float32/3x4", pool_and_unpool, ops.Padding.VALID, 3, 4
    for name, arguments in {"plain": (4,), "grouped": (2, 0.25), "one head of keys, capped": (1, 0.5, 2.0)}.items():
        yield f"attention/float32/{name}", attention, *arguments
    yield "kv_cache/float32/plain", cache_update, [1, 2, 6]
    yield "kv_cache/float32/padded", cache_update, [3, 4, 0, 5]
    yield "hadamard/float32/blocks", single, HadamardRotation(8), (2, 3, 24)
    yield "hadamard/float32/long rows", single, HadamardRotation(256), (3, 256)
    for dtype in "int8", "uint8", "int16":
        yield f"numeric_verify/{dtype}/plain", verify, dtype


def not_compiled():
    yield "kv_cache/*"
