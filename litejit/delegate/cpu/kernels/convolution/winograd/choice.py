"""Whether a layer takes Winograd's method, by an estimate of its cycles either way."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from litejit.codegen.isa import Dot, Isa
from litejit.delegate.cpu.kernels.convolution.layer import ConvLayer
from litejit.delegate.cpu.kernels.convolution.winograd.integers import exact_parts
from litejit.delegate.cpu.kernels.convolution.winograd.transforms import TAPS, TILE, Strided, Transform, Unstrided
from litejit.delegate.cpu.kernels.matmul.dots import integer_dot
from litejit.graph.sizes import ceil_div
from litejit.ops import Window

# Tuned on floats on an Ice Lake Xeon. The same figures hold for integers on a Zen 3.
TRANSFORM_CYCLES = 4.7  # for one vector at one place of a tile, either way
CACHED_WEIGHTS = 640 * 1024  # bytes that stay in a core's cache from band to band
STREAMED_BYTE = 0.25  # cycles, for larger weights
SHORT_SUMS = 1.2  # the products' cycles over those of their dots alone
LARGEST_WEIGHTS = 2**25  # elements, after the transform
LEAST_GAIN = 1.1  # where the weights grow more than fourfold


class Method(NamedTuple):
    transform: Transform
    dot: Dot
    parts: int = 1  # of the depth, each with products of its own


def tile_count(window: Window) -> int:
    return ceil_div(window.output, TILE)


def transform_cycles(transform: Transform, size: int, isa: Isa) -> float:
    """For one tile, with so many bytes at each place."""
    return TRANSFORM_CYCLES * transform.places * size / isa.vector_size


def choose(layer: ConvLayer, isa: Isa) -> Method | None:
    """The batch has no part in this, so that an image gives the same result in any batch, from the same weights."""
    integer = layer.weights.tensor.dtype.kind != "f"
    windows = {(window.kernel, window.stride, window.dilation) for window in layer.windows}
    kind = next((kind for kind in (Unstrided, Strided) if windows == {(TAPS, kind.stride, 1)}), None)
    if not kind or layer.groups > 1 or not layer.constant or layer.input.dtype == np.int16:
        return None
    if min(layer.depth, layer.channels) < isa.lanes:
        return None
    method = Method(kind(integer), isa.int16_dot if integer else isa.float_dot)
    if not _pays(layer, method, isa):
        return None
    parts = exact_parts(method.transform, layer.weights) if integer else 1
    return method._replace(parts=parts) if parts and _pays(layer, method._replace(parts=parts), isa) else None


def _pays(layer: ConvLayer, method: Method, isa: Isa) -> bool:
    transform, dot, parts = method
    pairs, tiles = layer.depth * layer.channels, tile_count(layer.vertical) * tile_count(layer.horizontal)

    def products(dot: Dot, count: int, pixels: int) -> float:
        size = count * pairs * dot.weights.size
        cycles = pixels * count * layer.depth / dot.depth * ceil_div(layer.channels, isa.lanes) * dot.cycles
        return max(cycles, STREAMED_BYTE * size * (size > CACHED_WEIGHTS))

    direct = products(integer_dot(layer, isa) if transform.integer else dot, TAPS**2, layer.pixels // layer.batch)
    place_size = layer.depth * dot.inputs.size + parts * layer.channels * dot.accumulator.size
    cycles = SHORT_SUMS * products(dot, transform.places, tiles) + tiles * transform_cycles(transform, place_size, isa)
    gain = 1 if transform == Unstrided(integer=False) else LEAST_GAIN
    return transform.places * pairs <= LARGEST_WEIGHTS and gain * cycles < direct
