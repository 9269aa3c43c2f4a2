"""The matrix product of patches and packed weights, which is every layer that sums over channels.

A shallow layer is bound by memory and by its epilogue, so each warp loads its operands straight into registers. In a
deep one, the four warps of a block share theirs through a ring in shared memory, which copies fill some steps ahead.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

from litejit.codegen.dsl import Ptr, Vec, concat, minimum, u32
from litejit.codegen.dsl.gpu import WARP, WIDEST_ACCESS, Thread
from litejit.delegate.cuda import costs
from litejit.delegate.cuda.kernels.epilogue import Epilogue, Sink
from litejit.delegate.cuda.kernels.indexing import Walk, offset_of, unravel
from litejit.delegate.cuda.kernels.output_stage import Channels, OutputStage
from litejit.delegate.cuda.kernels.patches import Corner, Patches
from litejit.delegate.cuda.kernels.product import (
    FRAGMENT,
    TILE_CHANNELS,
    TILE_PATCHES,
    Product,
    Sums,
    loaded_patches,
    summed_patches,
)
from litejit.delegate.cuda.program import Grid
from litejit.delegate.cuda.steps import Kernel
from litejit.graph.sizes import ceil_div

_MOST_STAGES = 3
_ACCESSES_AT_ONCE = 20  # of a lane, which each take up to four registers
_MOST_STEPS_AT_ONCE = 4


@dataclass(frozen=True)
class Matrices:
    """Products that are independent of each other, counted through all rows."""

    count: int  # in a row
    inputs: Walk  # from a product's number to its first patch
    weights: Walk  # and to its matrix


@dataclass(frozen=True)
class Gemm(Kernel):
    patches: Patches
    product: Product
    stage: OutputStage
    epilogue: Epilogue
    height: int  # the patches of one product
    channels: int  # of one group of a convolution
    layer_groups: int = 1
    matrices: Matrices | None = None  # without them, the patches of all rows make one product
    bands: int = 1  # of a warp, as are the groups
    groups: int = 1
    stages: int = 0  # of the ring, if there is one

    @property
    def side(self) -> int:
        """The warps, down and across, that work together."""
        return 2 if self.stages else 1

    @property
    def across(self) -> int:
        """How many tiles cover the channels."""
        return ceil_div(self.product.groups, self.side * self.groups)

    @property
    def tile_height(self) -> int:
        return self.side * self.bands * TILE_PATCHES

    @property
    def band_slots(self) -> int:
        """A slot of the ring has 16 bytes for each lane. A band takes two if float32 is rounded as it is read."""
        return self.patches.type.size // self.product.unit.inputs.size

    @property
    def stage_size(self) -> int:
        return 2 * (self.bands * self.band_slots + self.groups * self.product.fragments) * FRAGMENT

    @property
    def loads(self) -> int:
        """For one band at one step."""
        return self.product.lane_depth // self.patches.lanes(self.product)

    @property
    def steps_at_once(self) -> int:
        """Without the ring, the loads of these are in flight together."""
        accesses = self.bands * self.loads + self.groups * self.product.fragments
        return min(max(_ACCESSES_AT_ONCE // accesses // self.product.unit.passes, 1), _MOST_STEPS_AT_ONCE)

    @property
    def grid(self) -> Grid:
        across, per_block = self.across * self.layer_groups, self.threads // WARP // self.side**2
        if self.matrices:
            return Grid(self.matrices.count * ceil_div(self.height, self.tile_height) * across, per_block)
        return Grid(self.height, self.tile_height * per_block, across)

    @property
    def tile(self) -> str:
        tile = f"tile {self.tile_height}x{self.side * self.groups * self.product.tiles * TILE_CHANNELS}"
        return f"{tile}, {self.stages} stages" if self.stages else tile

    def emit(self, k: Thread) -> None:
        warp = _Warp(k, self)
        with k.when(warp.wanted):
            warp.run()

    def cycles(self, rows: int) -> float:
        layout, tiles = self.product, self.groups * self.product.tiles
        loaded = (self.bands * self.band_slots / 2 + tiles) * layout.turns * FRAGMENT * costs.CACHED_BYTE
        addressing = self.bands * self.loads * 6 * costs.INSTRUCTION / self.side
        # Without the ring, about half of the loads go on to L2, at a quarter of the rate.
        step = max(layout.step_cycles(self.bands, self.groups), loaded * (1.5 if self.stages else 2.5), addressing)
        finishing = 4 * self.bands * tiles * (self.stage.cost + self.epilogue.cost) + 4 * tiles + 60 * self.side**2
        waits = layout.steps / (self.stages - 1 if self.stages else self.steps_at_once)
        warps = self.grid.blocks(rows) * self.threads // WARP
        return costs.duration(warps, layout.steps * step + finishing * costs.INSTRUCTION, waits)

    def tilings(self) -> Iterator[Gemm]:
        layout = self.product
        for bands, groups in product((1, 2, 4), range(1, min(layout.groups, 2) + 1)):
            yield replace(self, bands=bands, groups=groups)
        copies_words = self.patches.lanes(layout) * self.patches.type.size >= 4
        if layout.fragments == 4 and layout.steps > _MOST_STAGES and copies_words:
            # The largest tile's sums take 128 registers, which leaves too few for any more.
            extras = layout.input_sums or layout.weight_sums or layout.unit.passes > 1 or self.loads > self.band_slots
            for bands, groups in (4, 1), (4, 2), (8, 1), *[(8, 2)] * (not extras):
                tiled = replace(self, bands=bands, groups=groups)
                yield replace(tiled, stages=min(costs.SHARED_MEMORY // tiled.stage_size, _MOST_STAGES))

    def tiled(self, rows: int) -> Gemm:
        """No tile changes the order of a sum, so a row's floats are the same in any batch."""
        return min(self.tilings(), key=lambda kernel: kernel.cycles(rows))


class _Warp:
    """One warp's tile. A patch or a group past the end repeats the last one, and is not stored."""

    def __init__(self, k: Thread, gemm: Gemm) -> None:
        self._k, self._gemm, layout = k, gemm, gemm.product
        image, weights, self._constants = k.pointer(), k.pointer(), k.pointer()
        self._sink, self._target = Sink(k, gemm.epilogue), k.pointer(written=True)
        number = k.block if gemm.stages else k.place // WARP
        down, self._layer_group, across = unravel(number, gemm.layer_groups, gemm.across)
        if gemm.matrices:
            matrix, down = unravel(down, ceil_div(gemm.height, gemm.tile_height))
            self._first_patch, self._first_result = offset_of(matrix, gemm.matrices.inputs), matrix * gemm.height
            self._height, self.wanted = k.index(gemm.height), matrix < k.rows * gemm.matrices.count
            weights += offset_of(matrix, gemm.matrices.weights) * layout.size
        else:
            self._first_patch = self._first_result = k.index(0)
            self._height = k.rows * gemm.height
            self.wanted = down * gemm.tile_height < self._height
        self._image = image + self._layer_group * (gemm.patches.tap_depth * gemm.patches.type.size)
        self._weights = weights + self._layer_group * layout.size
        if gemm.stages:
            down, across = down * 2 + k.warp // 2, across * 2 + k.warp % 2
        self._top, self._left = down * (gemm.bands * TILE_PATCHES), across * gemm.groups

    def run(self) -> None:
        k, gemm, layout, constants = self._k, self._gemm, self._gemm.product, self._constants
        base = self._layer_group * layout.channels
        firsts = [base + layout.first_channel(k, self._group(number)) for number in range(gemm.groups)]
        sums = Sums(k, layout, gemm.bands, [gemm.stage.bias(constants, at, layout.lane_channels) for at in firsts])
        (self._through_ring if gemm.stages else self._directly)(sums)
        pixels = [
            (at < self._height, ((self._first_result + at) * gemm.layer_groups + self._layer_group) * gemm.channels)
            for at in summed_patches(k, self._top, gemm.bands)
        ]
        for number, first in enumerate(firsts):
            values = map(
                Channels(gemm.stage, constants, first, layout.lane_channels).finish, sums.results(number, constants)
            )
            channel = layout.first_channel(k, self._left + number)
            store_channels(k, self._sink, self._target, values, pixels, channel, gemm.channels)

    def _group(self, number: int | Vec) -> Vec:
        return minimum(self._left + number, self._gemm.product.groups - 1)

    def _corners(self, first: Vec, bands: int) -> list[Corner]:
        patches = (minimum(patch, self._height - 1) for patch in loaded_patches(self._k, first, bands))
        return [self._gemm.patches.corner(self._first_patch + patch) for patch in patches]

    def _places(self, corners: Sequence[Corner], step: int | Vec) -> list[list[Ptr]]:
        padding = OutputStage.padding(self._constants)
        return self._gemm.patches.places(self._k, self._gemm.product, self._image, padding, corners, step)

    def _directly(self, sums: Sums) -> None:
        k, gemm, layout, at_once = self._k, self._gemm, self._gemm.product, self._gemm.steps_at_once
        corners, groups = self._corners(self._top, gemm.bands), list(map(self._group, range(gemm.groups)))

        def add(steps: Sequence[int | Vec]) -> None:
            inputs = [gemm.patches.load(layout, self._places(corners, step)) for step in steps]
            weights = [layout.load_weights(k, self._weights, groups, step) for step in steps]
            for operands in zip(inputs, weights, strict=True):
                sums.add(*operands)

        looped = layout.steps // at_once * at_once if layout.steps >= 2 * at_once else 0
        if looped:
            with k.rolled_loop(looped, at_once) as first:
                add([first + at for at in range(at_once)])
        add(range(looped, layout.steps))

    def _through_ring(self, sums: Sums) -> None:
        """Two warps need each band and each fragment of the weights, and each of them copies half."""
        k, gemm, layout, type = self._k, self._gemm, self._gemm.product, self._gemm.patches.type
        band_size, fragments, ahead = gemm.band_slots * FRAGMENT, gemm.groups * layout.fragments, gemm.stages - 1
        ring = k.shared(gemm.stages * gemm.stage_size) + k.lane * WIDEST_ACCESS
        inputs = ring + k.warp // 2 * (gemm.bands * band_size)
        weights = ring + 2 * gemm.bands * band_size + k.warp % 2 * (fragments * FRAGMENT)
        first_band, first_fragment = k.warp % 2 * (gemm.bands // 2), k.warp // 2 * (fragments // 2)
        corners = self._corners(self._top + first_band * TILE_PATCHES, gemm.bands // 2)
        group, within = unravel(first_fragment, layout.fragments)
        size = gemm.patches.lanes(layout) * type.size

        def fetch(step: int | Vec) -> None:
            stage = step % gemm.stages * gemm.stage_size
            for band, places in enumerate(self._places(corners, step)):
                for number, place in enumerate(places):
                    slot, byte = divmod(number * size, WIDEST_ACCESS)
                    offset = band * band_size + slot * FRAGMENT + byte
                    k.start_copy(place, inputs + first_band * band_size + stage + offset, size)
            source = layout.fragment(k, self._weights, self._group(group), step, within)
            for offset in range(0, fragments // 2 * FRAGMENT, FRAGMENT):
                k.start_copy(source + offset, weights + first_fragment * FRAGMENT + stage + offset, WIDEST_ACCESS)

        def read(first: Ptr, slots: int) -> list[Vec]:
            return [(first + slot * FRAGMENT).load(u32, 4) for slot in range(slots)]

        for early in range(ahead):
            fetch(early)
            k.commit_copies()
        with k.loop(layout.steps) as step:
            k.await_copies(ahead - 1)
            k.barrier()  # this step's copies have all arrived, and the last step's stage is free
            with k.when(step < layout.steps - ahead):
                fetch(step + ahead)
            k.commit_copies()
            stage = step % gemm.stages * gemm.stage_size
            bands = (concat(read(inputs + stage + at * band_size, gemm.band_slots)) for at in range(gemm.bands))
            sums.add([band.view(type) for band in bands], read(weights + stage, fragments))


def store_channels(
    k: Thread,
    sink: Sink,
    target: Ptr,
    values: Iterator[Vec],
    pixels: Sequence[tuple[Vec, Vec]],
    channel: Vec,
    channels: int,
) -> None:
    """Store those of a lane's channels that exist. Each pixel is whether it exists, and the index of its channel 0."""
    for vector, (wanted, index) in zip(values, pixels, strict=True):
        lanes = math.gcd(len(vector), channels)
        for start in range(0, min(len(vector), channels), lanes):
            with k.when(wanted & (channel + start < channels)):
                sink.store(target, index + channel + start, vector.part(start, lanes))
