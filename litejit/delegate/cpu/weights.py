"""A model's packed weights, of which all its programs share one copy.

Weights lie in segments. A program's first segment has the constants that are new in it, in the order of their use.
Constants that an earlier program already has, which are recognized by their content, stay in that program's segments.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import xxhash

from litejit.delegate import aligned
from litejit.delegate.aligned import LINE
from litejit.graph.frozen import frozen
from litejit.graph.sizes import round_up

if TYPE_CHECKING:
    from litejit.delegate.cpu.steps import Buffer

SEGMENT_BITS = 40  # a position among a program's weights is `segment << SEGMENT_BITS | offset`
_LEAST_SHARED = 1 << 10  # bytes; each program has its own copy of smaller constants
_LEAST_ALONE = 1 << 23  # a constant this large is a segment by itself, which spares a second copy while it is placed


@frozen(eq=False)
class Place:
    segment: np.ndarray
    offset: int


class Weights(NamedTuple):
    """Those of one program."""

    segments: tuple[np.ndarray, ...]  # of uint8, each with a spare cache line at its end
    places: dict[bytes, Place]  # of the constants that other programs may share, by digest


class WeightStore:
    """Where each shared constant lies, for as long as any program uses it."""

    def __init__(self) -> None:
        self._places: WeakValueDictionary[bytes, Place] = WeakValueDictionary()

    def add(self, weights: Weights) -> None:
        weights.places.update({key: self._places.setdefault(key, place) for key, place in weights.places.items()})

    def find(self, digest: bytes) -> Place | None:
        return self._places.get(digest)


def gather(buffers: Iterable[Buffer], store: WeightStore | None) -> tuple[Weights, dict[Buffer, int]]:
    """Lay out a program's constants, and give the position of each. With no store they make a single segment."""
    constants = list(dict.fromkeys(buffers))
    digests = {buffer: _digest(buffer) for buffer in constants if store and _bytes(buffer).size >= _LEAST_SHARED}
    places: dict[Buffer, Place] = {}
    for buffer, digest in digests.items():
        if place := store and (store.find(digest) or _alone(_bytes(buffer))):
            places[buffer] = _move(buffer, place)

    new = [buffer for buffer in constants if buffer not in places]
    *offsets, end = accumulate((round_up(_bytes(buffer).size, LINE) for buffer in new), initial=0)
    own = aligned.zeros((end + LINE,), np.dtype(np.uint8))
    for buffer, offset in zip(new, offsets, strict=True):
        own[offset : offset + _bytes(buffer).size] = _bytes(buffer)
        places[buffer] = _move(buffer, Place(own, offset)) if buffer in digests else Place(own, offset)

    segments = {id(segment): segment for segment in (own, *(place.segment for place in places.values()))}
    weights = Weights(tuple(segments.values()), {digest: places[buffer] for buffer, digest in digests.items()})
    if store:
        store.add(weights)
    return weights, _positions(places, {key: number for number, key in enumerate(segments)})


def _positions(places: Mapping[Buffer, Place], numbers: Mapping[int, int]) -> dict[Buffer, int]:
    return {buffer: numbers[id(place.segment)] << SEGMENT_BITS | place.offset for buffer, place in places.items()}


def _bytes(buffer: Buffer) -> np.ndarray:
    assert buffer.data is not None
    return buffer.data


def _digest(buffer: Buffer) -> bytes:
    buffer.digest = buffer.digest or xxhash.xxh3_128_digest(_bytes(buffer).data)
    return buffer.digest


def _alone(data: np.ndarray) -> Place | None:
    return Place(aligned.with_spare_line(data), 0) if data.size >= _LEAST_ALONE else None


def _move(buffer: Buffer, place: Place) -> Place:
    """Point a buffer at the stored copy of its bytes, which frees the array that they were packed in."""
    buffer.data = place.segment[place.offset : place.offset + _bytes(buffer).size]
    return place
