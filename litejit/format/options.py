"""Operators' options, to and from a file.

The fields of an operator's dataclass have the schema's own names, with an underscore after a name that `Operator` uses.
"""

from __future__ import annotations

import dataclasses
import struct
import typing
from enum import Enum
from functools import cache
from types import SimpleNamespace
from typing import Any

import flatbuffers
import numpy as np
from flatbuffers import flexbuffers

from litejit import ops
from litejit.format import schema
from litejit.format.table import Table, write_table

# The schema's two unions of option tables, and the field of an Operator that holds each.
_UNIONS = {"BuiltinOptions": "builtin_options", "BuiltinOptions2": "builtin_options2"}

# FlexBuffers are read unchecked, so damage shows as any of these.
_FLEXBUFFER_DAMAGE = (IndexError, KeyError, OverflowError, TypeError, ValueError, struct.error)


@cache
def table_name(operator: str) -> str | None:
    """The table that holds a built-in operator's options, if it has one: HardSwishOptions for HARD_SWISH."""
    stated = ops.OPERATORS.get(operator, ops.Unknown).options_table
    wanted = (stated or f"{operator.replace('_', '')}Options").lower()
    return next((name for union in _UNIONS for name in schema.numbers(union) if name.lower() == wanted), None)


@cache
def _union_member(kind: str) -> tuple[str, int]:
    """The field of an Operator that holds a table of this kind, and the number that says so."""
    union = next(union for union in _UNIONS if kind in schema.numbers(union))
    return _UNIONS[union], schema.numbers(union)[kind]


@cache
def _field_types(cls: type) -> dict[str, Any]:
    hints = typing.get_type_hints(cls)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


def _element_type(hint: Any) -> type | None:
    """int for `tuple[int, ...]`; None for a field that is no vector."""
    return typing.get_args(hint)[0] if typing.get_origin(hint) is tuple else None


@cache
def _vector_type(kind: str, field: str, hint: Any) -> np.dtype:
    """The schema package tells an element's size to the builder that starts the vector. Newer tables have 4 bytes."""
    size = 4
    if functions := schema.generated(kind):
        start = functions[f"Start{field.title().replace('_', '')}Vector"]
        size = start(SimpleNamespace(StartVector=lambda size, *_: size), 0)
    return np.dtype(f"<{np.dtype(_element_type(hint)).kind}{size}")


def read(name: str, operator: Table) -> ops.Operator:
    cls: Any = ops.OPERATORS.get(name)
    if cls is None:
        return ops.Unknown(name, _custom_bytes(operator))
    types = _field_types(cls)
    if name in schema.numbers("BuiltinOperator"):
        values = _builtin_values(cls, operator)
    else:
        values = _custom_values(cls, _custom_bytes(operator))
    return cls(**{field: _from_stored(field, value, types[field]) for field, value in values.items()})


def _builtin_values(cls: Any, operator: Table) -> dict[str, Any]:
    kind, types = table_name(cls.name), _field_types(cls)
    if kind is None or not types:
        return {}
    holder, number = _union_member(kind)
    table = operator.table(holder, kind) if operator.scalar(f"{holder}_type") == number else None
    if table is None:
        # TFLite ignores a table of another kind, and gives its kernel a struct of zeros, not the schema's defaults.
        return {field: _zero(hint) for field, hint in types.items()} | dict(cls.without_options)
    if "quant_spec" in table and table.view("quant_spec"):
        raise ValueError("the option quant_spec is not supported")
    return {field: _table_value(table, field.removesuffix("_"), hint) for field, hint in types.items()}


def _zero(hint: Any) -> Any:
    return () if _element_type(hint) else hint() if hint in (str, bytes, bool, float) else 0


def _table_value(table: Table, field: str, hint: Any) -> Any:
    if _element_type(hint):
        return tuple(table.array(field, _vector_type(table.kind, field, hint)).tolist())
    if hint is bytes:
        return table.array(field, np.uint8).tobytes()
    return table.text(field) if hint is str else table.scalar(field)


def _custom_bytes(operator: Table) -> bytes:
    offset, size = operator.scalar("large_custom_options_offset"), operator.scalar("large_custom_options_size")
    data = operator.source.span(offset, size, "custom options") if offset > 1 else operator.view("custom_options")
    operator.source.spend(len(data))
    return bytes(data)


def _struct_fields(cls: Any) -> dict[str, int]:
    """The members of a custom operator's C struct, each with what C adds to the schema's number for it."""
    types = _field_types(cls)
    return {field: int(types[field] is ops.Padding) for field in cls.options_struct}  # C's 0 is "unknown padding"


def _custom_values(cls: Any, data: bytes) -> dict[str, Any]:
    if not data:
        return {}
    try:
        if members := _struct_fields(cls):
            stored = struct.unpack_from(f"<{len(members)}i", data)
            return {field: value - first for (field, first), value in zip(members.items(), stored, strict=True)}
        root, types = flexbuffers.GetRoot(data).AsMap, _field_types(cls)
        entries = {field: _entry(root, field) for field in types}
        return {field: _entry_value(entry, types[field]) for field, entry in entries.items() if entry is not None}
    except _FLEXBUFFER_DAMAGE:
        raise ValueError("its custom options are damaged") from None


def _entry(stored: flexbuffers.Map, key: str) -> flexbuffers.Ref | None:
    try:
        return stored[key]
    except KeyError:
        return None


def _entry_value(entry: flexbuffers.Ref, hint: Any) -> Any:
    if element := _element_type(hint):
        vector = entry.AsTypedVector if entry.IsTypedVector else entry.AsVector
        return tuple(element(vector[place].AsFloat) for place in range(len(vector)))
    return entry.AsString if hint is str else hint(entry.AsFloat)


def _from_stored(field: str, value: Any, hint: Any) -> Any:
    if hint is np.dtype:
        return schema.dtype_of(value)
    if isinstance(hint, type) and issubclass(hint, Enum):
        if value not in list(hint):
            raise ValueError(f"its {field} is {value}, which is none of {', '.join(hint.__members__)}")
        return hint(value)
    return value


def write(builder: flatbuffers.Builder, op: ops.Operator) -> dict[str, Any]:
    """The fields of the Operator table that hold `op`'s options."""
    if isinstance(op, ops.Unknown):
        if op.name in schema.numbers("BuiltinOperator") and table_name(op.name):
            raise ValueError(f"cannot write {op.name}: litejit does not have this operator, so its options are lost")
        return {"custom_options": op.custom_options or None}
    cls: type = type(op)
    types = _field_types(cls)
    values = {field: _to_stored(getattr(op, field), hint) for field, hint in types.items()}
    if op.name not in schema.numbers("BuiltinOperator"):
        return {"custom_options": _write_custom(cls, values)}
    kind = table_name(op.name)
    if kind is None:
        return {}
    for field, hint in types.items():
        if _element_type(hint):
            values[field] = np.array(values[field], _vector_type(kind, field, hint)) if values[field] else None
    holder, number = _union_member(kind)
    stored = {field.removesuffix("_"): value for field, value in values.items()}
    return {f"{holder}_type": number, holder: write_table(builder, kind, **stored)}


def _write_custom(cls: Any, values: dict[str, Any]) -> bytes:
    if members := _struct_fields(cls):
        return struct.pack(f"<{len(members)}i", *(values[field] + first for field, first in members.items()))
    # An absent entry reads as 0, and some kernels tell the two apart: a cap of 0 is not the absence of a cap.
    return bytes(flexbuffers.Dumps({field: value for field, value in values.items() if value or getattr(cls, field)}))


def _to_stored(value: Any, hint: Any) -> Any:
    if hint is np.dtype:
        return schema.TENSOR_TYPES[np.dtype(value)]
    if element := _element_type(hint):
        return list(map(element, value))
    return value.item() if isinstance(value, np.generic) else value
