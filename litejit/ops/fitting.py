"""How a node's work is done by the same node for a bucket, which is a set of larger shapes.

A tensor lies in the corner of its bucket's tensor, at index 0 of every axis. What lies beyond it is arbitrary.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from litejit.graph import Shape, Tensor


class Masking(NamedTuple):
    """Along one axis, an input's own positions move on by `shift`, and all others get `fill`."""

    fill: float = 0
    reach: int = 0  # the most that `shift` can be, either way, at any size
    room: int | None = None  # a new size for the bucket's axis, which leaves the shape of the output as it is
    shift: int = 0


class Gathering(NamedTuple):
    """Along a run of axes, taken as one, the first positions are taken from `sources`."""

    axes: range
    sources: np.ndarray


class Fit(NamedTuple):
    shape: Shape  # of the node's own output
    masks: Mapping[tuple[int, int], Masking] = {}  # by the input's position and its axis
    # If it combines only the first so many values: that count, and any multiplier that follows from it.
    counted: tuple[int, ...] = ()
    before: Gathering | None = None  # of the first input
    after: Gathering | None = None  # of the output


def open_axes(tensor: Tensor) -> list[int]:
    """The axes along which it may be shorter than its bucket's tensor."""
    return [axis for axis, size in enumerate(tensor.signature or ()) if size == -1]
