"""What the `tflite` schema package knows, as data: the layout of each table and the members of each enum."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import re
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from flatbuffers import number_types

from litejit.graph import RESOURCE, STRING

IDENTIFIER = b"TFL3"
VERSION = 3
LEFT_OUT = -1  # the index of an optional tensor that is not there
OFFSET = "UOffsetTRelative"


class Field(NamedTuple):
    slot: int
    kind: str  # as in the names of flatbuffers' methods: Int32, Bool, or OFFSET for a table, vector or string
    default: Any

    @property
    def packer(self) -> Any:
        return getattr(number_types, "UOffsetTFlags" if self.kind == OFFSET else f"{self.kind}Flags").packer_type


# Newer than the schema package. A reader that could not see them would misread the files that use them.
_NEWER_FIELDS = {
    "Tensor": {"external_buffer": Field(10, "Uint32", 0)},
    "FullyConnectedOptions": {"quant_spec": Field(5, OFFSET, 0)},
}
# Tables that the package lacks: newer ones, then the parts that we read of the schema of a model's TFLITE_METADATA.
_OTHER_TABLES = {
    "BlockwiseQuantization": {
        "scales": Field(0, "Int32", 0),
        "zero_points": Field(1, "Int32", 0),
        "block_size": Field(2, "Int32", 0),
        "block_shape": Field(3, OFFSET, 0),
    },
    "StablehloCaseOptions": {"branch_subgraph_indices": Field(0, OFFSET, 0)},
    "ModelMetadata": {"subgraph_metadata": Field(3, OFFSET, 0)},
    "SubGraphMetadata": {"input_tensor_metadata": Field(2, OFFSET, 0), "output_tensor_metadata": Field(3, OFFSET, 0)},
    "TensorMetadata": {
        "content": Field(3, OFFSET, 0),
        "process_units": Field(4, OFFSET, 0),
        "associated_files": Field(6, OFFSET, 0),
    },
    "Content": {"content_properties_type": Field(0, "Uint8", 0), "content_properties": Field(1, OFFSET, 0)},
    "AudioProperties": {"sample_rate": Field(0, "Uint32", 0), "channels": Field(1, "Uint32", 0)},
    "AssociatedFile": {"name": Field(0, OFFSET, 0), "type": Field(2, "Int8", 0)},
    "ProcessUnit": {"options_type": Field(0, "Uint8", 0), "options": Field(1, OFFSET, 0)},
    "NormalizationOptions": {"mean": Field(0, OFFSET, 0), "std": Field(1, OFFSET, 0)},
}
_NEWER_MEMBERS = {
    "TensorType": {19: "INT2", 20: "UINT4", 21: "FLOAT8_E4M3FN", 22: "FLOAT8_E5M2"},
    "QuantizationDetails": {2: "BlockwiseQuantization", 3: "MultiAxisQuantization"},
    "BuiltinOperator": {209: "STABLEHLO_CASE"},
    "BuiltinOptions2": {23: "StablehloCaseOptions"},
}


class _Probe:
    """Stands in for a flatbuffers.Builder: a generated `Add...` function tells it where its field goes."""

    field: Field

    def __getattr__(self, method: str) -> Callable[[int, Any, Any], None]:
        def record(slot: int, _: Any, default: Any) -> None:
            kind = method.removeprefix("Prepend").removesuffix("Slot")
            self.field = Field(slot, kind, bool(default) if kind == "Bool" else default)

        return record


@cache
def generated(name: str) -> dict[str, Any]:
    """What the package's module for a table or an enum defines, or nothing if it has none.

    Importing it would first import all of its 190 neighbours, which takes longer than reading a model does.
    """
    if not (package := importlib.util.find_spec("tflite")):
        raise ModuleNotFoundError("litejit needs the package tflite", name="tflite")
    spec = importlib.machinery.PathFinder.find_spec(f"tflite.{name}", package.submodule_search_locations)
    if not (spec and spec.loader):
        return {}
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return vars(module)


@cache
def layout(table: str) -> dict[str, Field]:
    """The fields of a table, by their snake_case names."""
    if table in _OTHER_TABLES:
        return _OTHER_TABLES[table]
    fields, probe = {}, _Probe()
    for name, add in generated(table).items():
        if name.startswith(f"{table}Add"):
            add(probe, 0)
            fields[re.sub("(?<=.)(?=[A-Z])", "_", name.removeprefix(f"{table}Add")).lower()] = probe.field
    return fields | _NEWER_FIELDS.get(table, {})


@cache
def names(enum: str) -> dict[int, str]:
    """The members of an enum or a union, by number."""
    members = {number: name for name, number in vars(generated(enum)[enum]).items() if not name.startswith("_")}
    return members | _NEWER_MEMBERS.get(enum, {})


@cache
def numbers(enum: str) -> dict[str, int]:
    return {name: number for number, name in names(enum).items()}


CUSTOM = numbers("BuiltinOperator")["CUSTOM"]

_PLAIN_TYPES = (
    *("FLOAT16", "FLOAT32", "FLOAT64", "COMPLEX64", "COMPLEX128", "BOOL"),
    *("INT8", "INT16", "INT32", "INT64", "UINT8", "UINT16", "UINT32", "UINT64"),
)
_SHORT_FLOATS = ("BFLOAT16", "FLOAT8_E4M3FN", "FLOAT8_E5M2")
DTYPES = {numbers("TensorType")[name]: np.dtype(name.lower()) for name in _PLAIN_TYPES}
DTYPES |= {numbers("TensorType")[name]: np.dtype(getattr(ml_dtypes, name.lower())) for name in _SHORT_FLOATS}
DTYPES |= {numbers("TensorType")["RESOURCE"]: RESOURCE, numbers("TensorType")["STRING"]: STRING}
TENSOR_TYPES = {dtype: number for number, dtype in DTYPES.items()}

# The types that a file packs several to a byte, by the dtype that holds one of them and their number of bits.
PACKED_TYPES = {
    (np.dtype(dtype), bits): numbers("TensorType")[name]
    for name, dtype, bits in [("INT4", np.int8, 4), ("UINT4", np.uint8, 4), ("INT2", np.int8, 2)]
}
DTYPES |= {number: dtype for (dtype, _), number in PACKED_TYPES.items()}
BITS = {number: bits for (_, bits), number in PACKED_TYPES.items()}


def dtype_of(tensor_type: int) -> np.dtype:
    if tensor_type not in DTYPES:
        raise ValueError(f"the type {names('TensorType').get(tensor_type, tensor_type)} is not supported")
    return DTYPES[tensor_type]
