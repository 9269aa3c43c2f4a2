"""How the pixels of one row lie in memory. Offsets and sizes count elements."""

from __future__ import annotations

from dataclasses import replace
from typing import ClassVar

import numpy as np

from litejit.codegen.dsl import Sizes, Type
from litejit.graph.frozen import frozen
from litejit.graph.sizes import ceil_div


@frozen
class Plain:
    """Pixel after pixel, each with all its channels, as in a tensor. `left` and `right` are pixels of padding."""

    type: Type
    channels: int
    width: int
    left: int = 0
    right: int = 0
    pitch: int = 0  # from pixel to pixel, where that is more than the channels

    group: ClassVar[int] = 1

    @property
    def stride(self) -> int:
        return self.pitch or self.channels

    @property
    def row(self) -> int:
        return (self.left + self.width + self.right) * self.stride

    def offset(self, pixel: int, vector: int, lanes: int) -> int:
        """From the first pixel of a block of channels."""
        return pixel * self.stride + vector * lanes

    def generalized(self, size: Sizes, lanes: int) -> Plain:
        """With any number of channels that fills a vector."""
        return replace(self, channels=size(self.channels, lanes))

    def blocks(self, groups: int, vectors: int, lanes: int) -> tuple[np.ndarray, np.ndarray]:
        """Each block's channels, with -1 for a spare lane, and its offset. A group's last block overlaps the others."""
        channels, size = self.channels // groups, vectors * lanes
        starts = np.minimum(np.arange(0, channels, size), max(0, channels - size))
        starts = (np.arange(groups)[:, None] * channels + starts).ravel()
        lane = np.arange(size)
        return np.where(lane < channels, starts[:, None] + lane, -1), starts


@frozen
class Interleaved:
    """For each vector of channels a whole padded row, called a plane, with `group` neighbouring pixels in each lane.

    A dot instruction then sums neighbouring pixels of one channel. The last vector overlaps the one before it, so that
    no lane is spare unless there are fewer channels than lanes. `left` and the whole row are whole groups.
    """

    type: Type
    channels: int
    width: int
    left: int
    right: int
    lanes: int
    group: int

    pitch: ClassVar[int] = 0

    @property
    def stride(self) -> int:
        return self.channels

    @property
    def vectors(self) -> int:
        return ceil_div(self.channels, self.lanes)

    @property
    def plane(self) -> int:
        return (self.left + self.width + self.right) * self.lanes

    @property
    def row(self) -> int:
        return self.vectors * self.plane

    def offset(self, pixel: int, vector: int, lanes: int) -> int:
        return vector * self.plane + pixel // self.group * self.group * lanes + pixel % self.group

    def generalized(self, size: Sizes, lanes: int) -> Interleaved:
        """With any number of planes. Their channels are taken as whole vectors."""
        return replace(self, channels=size(self.vectors) * self.lanes)

    def blocks(self, groups: int, vectors: int, lanes: int) -> tuple[np.ndarray, np.ndarray]:
        channels = Plain(self.type, self.channels, 1).blocks(groups, 1, lanes)[0]
        firsts = np.minimum(np.arange(0, self.vectors, vectors), self.vectors - vectors)
        return channels[firsts[:, None] + np.arange(vectors)].reshape(len(firsts), -1), firsts * self.plane


RowLayout = Plain | Interleaved


def channel_order(layout: RowLayout, type: Type) -> RowLayout:
    """For a `Packing`. A plain row's own type and width would only set apart packings that are equal."""
    return layout if isinstance(layout, Interleaved) else Plain(type, layout.channels, 1)
