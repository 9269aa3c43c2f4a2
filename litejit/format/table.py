"""Flatbuffer tables by field name.

The schema package's own accessors follow any offset that they are given, and are slow. These check every offset.
"""

from __future__ import annotations

import struct
from functools import cache
from typing import Any

import flatbuffers
import numpy as np
from numpy.typing import DTypeLike

from litejit.format import schema

_OFFSET = struct.Struct("<I")
_SIGNED_OFFSET = struct.Struct("<i")
_VTABLE_HEADER = struct.Struct("<HH")


class Source:
    """The bytes of a file."""

    def __init__(self, data: memoryview, name: str = "the file") -> None:
        self.data, self.name = data, name
        self.vtables: dict[tuple[str, int], dict[str, int]] = {}
        # Many tables may point at one long vector. The budget keeps the work in proportion to the file all the same.
        self._budget = 8 * len(data) + 2**20

    def root(self, kind: str) -> Table:
        return Table(self, kind, self.unpack(_OFFSET, 0, kind)[0])

    def unpack(self, packer: struct.Struct, position: int, what: str) -> tuple[Any, ...]:
        if not 0 <= position <= len(self.data) - packer.size:
            raise self._outside(position, packer.size, what)
        return packer.unpack_from(self.data, position)

    def span(self, position: int, size: int, what: str) -> memoryview:
        if not 0 <= position <= len(self.data) - size:
            raise self._outside(position, size, what)
        return self.data[position : position + size]

    def spend(self, size: int) -> None:
        self._budget -= size
        if self._budget < 0:
            raise ValueError(f"{self.name} is damaged: its tables point at the same bytes over and over")

    def _outside(self, position: int, size: int, what: str) -> ValueError:
        return ValueError(
            f"{self.name} is truncated or damaged: {what} lies at bytes {position:,} to {position + size:,} "
            f"of {len(self.data):,}"
        )


@cache
def _scalars(kind: str) -> dict[str, tuple[struct.Struct, Any]]:
    return {name: (field.packer, field.default) for name, field in schema.layout(kind).items()}


class Table:
    """One table of a file. An absent field gives its default, None or an empty vector."""

    __slots__ = ("_offsets", "_position", "kind", "source")

    def __init__(self, source: Source, kind: str, position: int) -> None:
        self.source, self.kind, self._position = source, kind, position
        vtable = position - source.unpack(_SIGNED_OFFSET, position, kind)[0]
        if (kind, vtable) not in source.vtables:
            source.vtables[kind, vtable] = self._read_vtable(vtable)
        self._offsets = source.vtables[kind, vtable]

    def _read_vtable(self, position: int) -> dict[str, int]:
        size, _ = self.source.unpack(_VTABLE_HEADER, position, self.kind)
        if size < _VTABLE_HEADER.size or size % 2:
            raise ValueError(f"{self.source.name} is damaged: no {self.kind} starts at byte {self._position:,}")
        offsets = self.source.span(position + _VTABLE_HEADER.size, size - _VTABLE_HEADER.size, self.kind).cast("H")
        fields = schema.layout(self.kind).items()
        return {name: offsets[slot] for name, (slot, _, _) in fields if slot < len(offsets) and offsets[slot]}

    def __contains__(self, field: str) -> bool:
        return field in self._offsets

    def scalar(self, field: str) -> Any:
        packer, default = _scalars(self.kind)[field]
        if field not in self._offsets:
            return default
        return self.source.unpack(packer, self._position + self._offsets[field], field)[0]

    def table(self, field: str, kind: str) -> Table | None:
        return Table(self.source, kind, self._follow(field)) if field in self._offsets else None

    def tables(self, field: str, kind: str, limit: int | None = None) -> list[Table]:
        start, count = self._vector(field)
        offsets = self.source.span(start, 4 * count, field).cast("I")
        if limit is not None and count > limit:
            raise ValueError(f"{self.source.name} has too many {field}: {count:,}, where the limit allows {limit:,}")
        self.source.spend(8 * count)
        return [Table(self.source, kind, start + 4 * place + offset) for place, offset in enumerate(offsets)]

    def view(self, field: str, itemsize: int = 1) -> memoryview:
        """A vector's bytes, for a caller that will not go through them."""
        start, count = self._vector(field)
        return self.source.span(start, count * itemsize, field)

    def array(self, field: str, dtype: DTypeLike) -> np.ndarray:
        return np.frombuffer(self._contents(field, np.dtype(dtype).itemsize), dtype)

    def integers(self, field: str) -> tuple[int, ...]:
        return tuple(self._contents(field, 4).cast("i"))

    def text(self, field: str) -> str:
        return str(self._contents(field, 1), "utf-8", "replace")

    def _contents(self, field: str, itemsize: int) -> memoryview:
        view = self.view(field, itemsize)
        self.source.spend(len(view))
        return view

    def _follow(self, field: str) -> int:
        position = self._position + self._offsets[field]
        return position + self.source.unpack(_OFFSET, position, field)[0]

    def _vector(self, field: str) -> tuple[int, int]:
        """Where a vector's elements start, and how many there are."""
        if field not in self._offsets:
            return 0, 0
        position = self._follow(field)
        return position + 4, self.source.unpack(_OFFSET, position, field)[0]


class Offset(int):
    """Where a table or vector that has been written lies."""


def write_table(builder: flatbuffers.Builder, kind: str, /, **values: Any) -> Offset:
    """Write a table from numbers, Offsets, text, arrays, tuples of int32 and lists of Offsets. None is left out."""
    fields = schema.layout(kind)
    values = {name: _write_child(builder, value) for name, value in values.items() if value is not None}
    builder.StartObject(max((field.slot for field in fields.values()), default=-1) + 1)
    for name, value in values.items():
        slot, field_kind, default = fields[name]
        try:
            getattr(builder, f"Prepend{field_kind}Slot")(slot, value, default)
        except TypeError as error:  # which flatbuffers raises for a number that is out of range
            raise ValueError(f"cannot write {name} of {kind}: {error}") from error
    return Offset(builder.EndObject())


def write_bytes(builder: flatbuffers.Builder, data: bytes, alignment: int) -> Offset:
    builder.Prep(alignment, len(data))
    return Offset(builder.CreateByteVector(data))


def _write_child(builder: flatbuffers.Builder, value: Any) -> Any:
    match value:
        case str():
            return builder.CreateString(value)
        case bytes():
            return builder.CreateByteVector(value)
        case tuple():
            return builder.CreateNumpyVector(np.array(value, np.int32))
        case np.ndarray():
            return builder.CreateNumpyVector(value)
        case list():
            builder.StartVector(4, len(value), 4)
            for offset in reversed(value):
                builder.PrependUOffsetTRelative(offset)
            return builder.EndVector()
    return value
