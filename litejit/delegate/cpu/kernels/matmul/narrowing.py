"""Narrower blocks of channels and parts of rows, for a layer that has too few of both to occupy many threads."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from litejit.codegen.isa import Dot
from litejit.delegate.cpu.costs import SPILLED_BYTE, with_weights
from litejit.delegate.cpu.kernels.matmul.layer import Layer
from litejit.delegate.cpu.kernels.matmul.layouts import Plain
from litejit.delegate.cpu.kernels.matmul.rows import Rows
from litejit.delegate.cpu.kernels.matmul.tiling import GemmTile
from litejit.graph.sizes import ceil_div, round_up

FEW_ROWS = 2  # for each thread; with more, a cut by rows alone wastes little
LEAST_CUT = 400_000  # products for each thread; with fewer, whole rows that chain with the step before are worth more
LEAST_GAIN = 1.05  # since a process that also runs the model on other numbers of threads packs the weights twice


def _has_few_rows(layer: Layer, threads: int) -> bool:
    few = threads > 2 and (layer.image_rows or layer.height) <= FEW_ROWS * threads
    return few and layer.groups == 1 and layer.constant and not layer.serves_any_rows


def cuts_rows(layer: Layer, source: Rows, target: Rows, threads: int) -> bool:
    """Whether tasks should be free to begin at any pixel, and can, as the layer is just a list of them."""
    if not (_has_few_rows(layer, threads) and layer.image_rows and layer.pointwise and layer.width > 1):
        return False
    if layer.image_rows * layer.width * layer.weights.size < LEAST_CUT * threads:
        return False
    return all(
        isinstance(side.layout, Plain)
        and (side.height, side.layout.row) == (layer.height, layer.width * side.layout.stride)
        for side in (source, target)
    )


def for_threads(
    usual: GemmTile, best: Callable[..., GemmTile], layer: Layer, dot: Dot, vectors: int, threads: int
) -> GemmTile:
    """The tile whose busiest task is shortest. `best(pixels, block=...)` is the fastest for so many pixels."""
    if not _has_few_rows(layer, threads):
        return usual
    rows = (layer.image_rows or layer.height) * layer.joined
    weights, inputs = layer.weights.size * dot.weights.size, layer.depth * dot.inputs.size  # bytes; those of one pixel

    def busiest(tile: GemmTile, pixels: int, parts: int) -> float:
        blocks = ceil_div(vectors, tile.vectors)
        portion = ceil_div(blocks, parts) / blocks
        computed = round_up(pixels, tile.pixels) if tile is usual else pixels  # the others' cycles allow for this
        return portion * with_weights(tile.cycles * computed, weights) + SPILLED_BYTE * pixels * inputs

    cuts = {layer.width * ceil_div(rows, threads // parts): parts for parts in range(1, threads + 1)}
    times = {usual: min(busiest(usual, *cut) for cut in cuts.items()) / LEAST_GAIN}
    unit, registers = 2 if dot.nibbles else 1, partial(dot.registers, usual.pixels, steps=1)
    blocks = [block for block in range(unit, usual.vectors + 1, unit) if registers(block) <= registers(usual.vectors)]
    for pixels, parts in cuts.items():
        for block in blocks:
            tile = best(pixels, block=block)
            times[tile] = min(times.get(tile, float("inf")), busiest(tile, pixels, parts))
    return min(times, key=times.__getitem__)
