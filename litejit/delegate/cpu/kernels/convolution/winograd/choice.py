"""Whether a layer takes Winograd's method, by an estimate of its cycles either way."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from litejit.codegen.isa import Dot, Isa
from litejit.codegen.isa.caches import DEFAULT_CACHES
from litejit.delegate.cpu.kernels.convolution.layer import ConvLayer
from litejit.delegate.cpu.kernels.convolution.winograd import nibbles
from litejit.delegate.cpu.kernels.convolution.winograd.integers import exact_parts, sums_fit_16_bits
from litejit.delegate.cpu.kernels.convolution.winograd.transforms import TAPS, TILE, Strided, Transform, Unstrided
from litejit.delegate.cpu.kernels.matmul.dots import has_4_bits, integer_dot
from litejit.delegate.cpu.kernels.matmul.epilogue_plan import REQUANTIZING
from litejit.delegate.cpu.kernels.matmul.half_vectors import HalvedDot, halved
from litejit.delegate.cpu.kernels.matmul.inner_product import SPAN, InnerProductDot
from litejit.graph.sizes import ceil_div
from litejit.ops import Window

# The costs of floats are from an Ice Lake Xeon, and those of integers from a Zen 3 and a Zen 5.
TRANSFORM_CYCLES = {False: 4.7, True: 3.0}  # for one vector at one place of a tile, either way; by `integer`
SHORT_SUMS = {False: 1.2, True: 1.08}  # the products' cycles over those of their dots alone
STORE_DEPTH = 6  # inputs, whose integer dots take as long as storing a sum; it counts in a shallow layer
CACHED_SHARE = 5 / 8  # of the second-level cache, for weights that stay there from band to band
CACHED_BYTE = 0.03  # cycles, which count where a layer has only a few tiles
STREAMED_BYTE = 0.25  # cycles, for larger weights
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
    return TRANSFORM_CYCLES[transform.integer] * transform.places * size / isa.vector_size


def choose(layer: ConvLayer, isa: Isa) -> Method | None:
    integer = layer.weights.tensor.dtype.kind != "f"
    windows = {(window.kernel, window.stride, window.dilation) for window in layer.windows}
    kind = next((kind for kind in (Unstrided, Strided) if windows == {(TAPS, kind.stride, 1)}), None)
    if not kind or layer.groups > 1 or not layer.constant or layer.input.dtype == np.int16:
        return None
    if layer.depth < isa.lanes or (layer.channels < isa.lanes and not integer) or isa.downloaded:
        return None
    transform, dot = kind(integer), isa.int16_dot if integer else isa.float_dot
    # With one vector of channels, the loads of the inputs are the limit.
    trades = integer and isa.spare_adders and layer.channels > isa.lanes and isa.registers > 16
    trades &= layer.depth % (SPAN * dot.depth) == 0
    quick = InnerProductDot.of(dot, transform.places) if trades else dot
    if not _pays(layer, Method(transform, quick), isa):  # before the weights are read
        return None
    if not (parts := exact_parts(transform, layer.weights) if integer else 1):
        return None
    exact = trades and parts == 1 and sums_fit_16_bits(transform, layer.weights)
    method = Method(transform, quick if exact else dot, parts)
    return method if _pays(layer, method, isa) else None


def _pays(layer: ConvLayer, method: Method, isa: Isa) -> bool:
    """Floats round differently either way, so for them neither the batch nor this CPU's caches have a part in it."""
    l2 = (isa.caches if method.transform.integer else DEFAULT_CACHES).l2
    transform, dot, parts = method
    images, vectors = layer.batch if transform.integer else 1, ceil_div(layer.channels, isa.lanes)
    pairs, tiles = layer.depth * layer.channels, images * tile_count(layer.vertical) * tile_count(layer.horizontal)
    pixels = images * layer.height * layer.width

    def products(dot: Dot, count: int, pixels: int) -> float:
        size = count * pairs * dot.weights.size
        whole = dot.halves if isinstance(dot, HalvedDot) else vectors
        cycles = pixels * count * layer.depth / dot.depth * whole * dot.cycles
        return max(cycles, size * (STREAMED_BYTE if size > CACHED_SHARE * l2 else CACHED_BYTE))

    if transform.integer:  # requantizing is among the cycles of the transform
        usual = halved(integer_dot(layer, isa), layer, isa.lanes)
        direct = products(usual, TAPS**2, pixels) + pixels * vectors * REQUANTIZING / 2
    else:
        direct = products(dot, TAPS**2, pixels)
    place_size = layer.depth * dot.inputs.size + parts * max(layer.channels, isa.lanes) * dot.accumulator.size
    stored = 1 + STORE_DEPTH / layer.depth if transform.integer else 0
    cycles = max(SHORT_SUMS[transform.integer], stored) * products(dot, transform.places, tiles)
    cycles += tiles * transform_cycles(transform, place_size, isa)
    if has_4_bits(layer):
        cycles += nibbles.BYTE_CYCLES * transform.places * pairs * dot.weights.size
    gain = 1 if transform == Unstrided(integer=False) else LEAST_GAIN
    return transform.places * pairs <= LARGEST_WEIGHTS and gain * cycles < direct
