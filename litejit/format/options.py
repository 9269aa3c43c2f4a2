"""Operators' options, to and from a file. The fields of an operator's dataclass have the schema's own names."""

from __future__ import annotations

import dataclasses
import struct
import typing
from enum import Enum
from functools import cache
from typing import Any

import flatbuffers
import numpy as np
from flatbuffers import flexbuffers

from litejit import ops
from litejit.format import schema
from litejit.format.table import Table, write_table

# An operator's table is named after it (HARD_SWISH has HardSwishOptions), but for these.
_SHARED_TABLES = {
    **dict.fromkeys(("AVERAGE_POOL_2D", "L2_POOL_2D", "MAX_POOL_2D"), "Pool2DOptions"),
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN"), "ReducerOptions"),
    **dict.fromkeys(("REDUCE_ANY", "REDUCE_ALL"), "ReducerOptions"),
    **dict.fromkeys(("MAXIMUM", "MINIMUM"), "MaximumMinimumOptions"),
    "L2_NORMALIZATION": "L2NormOptions",
    "UNIDIRECTIONAL_SEQUENCE_RNN": "SequenceRNNOptions",
}

# MediaPipe stores this operator's options as a C struct, with the padding numbered from 1.
_TRANSPOSE_BIAS = "Convolution2DTransposeBias"
_TRANSPOSE_BIAS_STRUCT = struct.Struct("<3i")

# FlexBuffers are read unchecked, so damage shows as any of these.
_FLEXBUFFER_DAMAGE = (IndexError, KeyError, OverflowError, TypeError, ValueError, struct.error)


@cache
def table_name(operator: str) -> str | None:
    """The table that holds a built-in operator's options, if it has one."""
    wanted = _SHARED_TABLES.get(operator, f"{operator.replace('_', '')}Options").lower()
    return next((name for name in schema.numbers("BuiltinOptions") if name.lower() == wanted), None)


@cache
def _field_types(cls: type) -> dict[str, Any]:
    hints = typing.get_type_hints(cls)
    return {field.name: typing.get_origin(hints[field.name]) or hints[field.name] for field in dataclasses.fields(cls)}


def read(name: str, operator: Table) -> ops.Operator:
    cls: type | None = ops.OPERATORS.get(name)
    if cls is None:
        return ops.Unknown(name, _custom_bytes(operator))
    types = _field_types(cls)
    if name in schema.numbers("BuiltinOperator"):
        values = _builtin_values(name, operator, types)
    else:
        values = _custom_values(name, _custom_bytes(operator), types)
    return cls(**{field: _from_stored(field, value, types[field]) for field, value in values.items()})


def _builtin_values(name: str, operator: Table, types: dict[str, Any]) -> dict[str, Any]:
    kind, stored_kind = table_name(name), operator.scalar("builtin_options_type")
    if kind is None or not types or not stored_kind:
        return {}
    if stored_kind != schema.numbers("BuiltinOptions")[kind]:
        raise ValueError(f"its options are {schema.names('BuiltinOptions').get(stored_kind, stored_kind)}, not {kind}")
    table = operator.table("builtin_options", kind)
    if table is None:
        return {}
    if "quant_spec" in table and table.view("quant_spec"):
        raise ValueError("the option quant_spec is not supported")
    fields = schema.layout(kind)
    getters = {str: table.text, tuple: table.integers}
    return {
        field: (getters[hint] if fields[field].kind == schema.OFFSET else table.scalar)(field)
        for field, hint in types.items()
    }


def _custom_bytes(operator: Table) -> bytes:
    offset, size = operator.scalar("large_custom_options_offset"), operator.scalar("large_custom_options_size")
    data = operator.source.span(offset, size, "custom options") if offset > 1 else operator.view("custom_options")
    operator.source.spend(len(data))
    return bytes(data)


def _custom_values(name: str, data: bytes, types: dict[str, Any]) -> dict[str, Any]:
    if not data:
        return {}
    try:
        if name == _TRANSPOSE_BIAS:
            padding, stride_w, stride_h = _TRANSPOSE_BIAS_STRUCT.unpack_from(data)
            return {"padding": padding - 1, "stride_w": stride_w, "stride_h": stride_h}
        stored = flexbuffers.GetRoot(data).AsMap
        entries = {field: _entry(stored, field) for field in types}
        return {field: types[field](entry.AsFloat) for field, entry in entries.items() if entry is not None}
    except _FLEXBUFFER_DAMAGE:
        raise ValueError("its custom options are damaged") from None


def _entry(stored: flexbuffers.Map, key: str) -> flexbuffers.Ref | None:
    try:
        return stored[key]
    except KeyError:
        return None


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
    values = {field: _to_stored(getattr(op, field), hint) for field, hint in _field_types(cls).items()}
    if op.name not in schema.numbers("BuiltinOperator"):
        return {"custom_options": _write_custom(op.name, values)}
    kind = table_name(op.name)
    if kind is None:
        return {}
    return {
        "builtin_options_type": schema.numbers("BuiltinOptions")[kind],
        "builtin_options": write_table(builder, kind, **values),
    }


def _write_custom(name: str, values: dict[str, Any]) -> bytes:
    if name == _TRANSPOSE_BIAS:
        return _TRANSPOSE_BIAS_STRUCT.pack(values["padding"] + 1, values["stride_w"], values["stride_h"])
    return bytes(flexbuffers.Dumps(values))


def _to_stored(value: Any, hint: Any) -> Any:
    if hint is np.dtype:
        return schema.TENSOR_TYPES[np.dtype(value)]
    if hint is tuple:
        return tuple(value) or None
    return value.item() if isinstance(value, np.generic) else value
