"""Reading and checking one tensor: its type, shape, data and quantization."""

from __future__ import annotations

import math

import numpy as np

from litejit.format import encoding, schema
from litejit.format.sparse import densify
from litejit.format.table import Table
from litejit.graph import RESOURCE, STRING, Quantization, Shape, Tensor, limits
from litejit.graph.sizes import ceil_div

_STORED_RANGES = {dtype: np.iinfo(dtype) for dtype in schema.DTYPES.values() if dtype.kind in "iu"}


class TensorReader:
    """Reads the tensors of one file, and keeps count of the memory that its packed constants unfold into."""

    def __init__(self, model: Table) -> None:
        self._buffers = model.tables("buffers", "Buffer")
        self._unpacked_bytes = 0

    def buffer(self, index: int) -> memoryview:
        if index >= len(self._buffers):
            if index == 0:  # by convention the empty buffer, which some writers leave out
                return memoryview(b"")
            raise ValueError(f"buffer {index} does not exist; the file has {len(self._buffers)}")
        table = self._buffers[index]
        offset = table.scalar("offset")
        if offset > 1:  # the data follow the flatbuffer; 1 is a placeholder that means none
            return table.source.span(offset, table.scalar("size"), f"buffer {index}")
        return table.view("data")

    def read(self, table: Table, index: int) -> Tensor:
        name, tensor_type = table.text("name"), table.scalar("type")
        try:
            dtype, bits, shape = schema.dtype_of(tensor_type), schema.BITS.get(tensor_type), table.integers("shape")
            limits.check_shape(shape, dtype, "it")
            data = self._data(table, dtype, bits, shape)
            quantization = _quantization(table.table("quantization", "QuantizationParameters"), dtype, shape, data)
            signature = _signature(table.integers("shape_signature"), shape)
        except ValueError as error:
            raise ValueError(f"tensor {index} ({name!r}): {error}") from None
        return Tensor(name, dtype, shape, quantization, data, index, signature, table.scalar("is_variable"), bits)

    def _data(self, table: Table, dtype: np.dtype, bits: int | None, shape: Shape) -> np.ndarray | None:
        buffer = self.buffer(table.scalar("buffer"))
        sparsity = table.table("sparsity", "SparsityParameters")
        if not buffer and sparsity is None:
            return None
        if dtype == RESOURCE:
            raise ValueError("a resource cannot be a constant")
        size = math.prod(shape)
        if dtype == STRING:
            table.source.spend(len(buffer))
            data = encoding.decode_strings(buffer, shape)
        elif sparsity is not None:
            if bits:
                raise ValueError("sparse INT4 constants are not supported")
            self._reserve(size * dtype.itemsize)
            data = densify(np.frombuffer(buffer, dtype, len(buffer) // dtype.itemsize), shape, sparsity)
        elif len(buffer) != (needed := ceil_div(size * bits, 8) if bits else size * dtype.itemsize):
            raise ValueError(f"{dtype}{list(shape)} needs {needed:,} bytes, but its buffer has {len(buffer):,}")
        elif bits:
            self._reserve(size)
            data = encoding.unpack(np.frombuffer(buffer, dtype), bits)[:size].reshape(shape)
        else:
            return np.ndarray(shape, dtype, buffer)
        data.flags.writeable = False
        return data

    def _reserve(self, size: int) -> None:
        self._unpacked_bytes += size
        if self._unpacked_bytes > limits.MAX_UNPACKED_BYTES:
            raise ValueError(f"sparse and 4-bit constants unfold past the limit of {limits.MAX_UNPACKED_BYTES:,} bytes")


def _signature(signature: Shape, shape: Shape) -> Shape | None:
    if signature and (len(signature) != len(shape) or min(signature) < -1):
        raise ValueError(f"its shape signature {list(signature)} does not fit its shape {list(shape)}")
    return signature or None


def _quantization(table: Table | None, dtype: np.dtype, shape: Shape, data: np.ndarray | None) -> Quantization | None:
    if table is None or "scale" not in table or dtype not in _STORED_RANGES:
        return None
    scales, zero_points = table.array("scale", np.float32), table.array("zero_point", np.int64)
    if len(scales) == 0 or (len(scales) == 1 and scales[0] == 0):  # how old converters say "not quantized"
        return None
    if len(zero_points) not in (1, len(scales)):
        raise ValueError(f"it has {len(scales)} scales but {len(zero_points)} zero points")
    # A constant's channel may have the scale 0: all its values are then 0.
    lowest, highest = _extremes(scales)
    if not (lowest >= 0 and highest < math.inf) or (lowest == 0 and data is None):
        raise ValueError(f"its scales must be positive and finite, but one is {highest if lowest > 0 else lowest}")
    lowest, highest = _extremes(zero_points)
    if lowest < _STORED_RANGES[dtype].min or highest > _STORED_RANGES[dtype].max:
        raise ValueError(f"its zero point {max(lowest, highest, key=abs)} lies outside {dtype}")

    # A vector has only one axis to mean. Some files name, for a bias, the axis of its weights.
    axis = table.scalar("quantized_dimension") if len(shape) > 1 else 0
    if not 0 <= axis < max(len(shape), 1) or (len(scales) > 1 and shape[axis : axis + 1] != scales.shape):
        raise ValueError(f"it has {len(scales)} scales for axis {axis} of its shape {list(shape)}")
    if len(zero_points) < len(scales):
        zero_points = np.broadcast_to(zero_points, scales.shape)
    return Quantization(scales, zero_points, axis)


def _extremes(values: np.ndarray) -> tuple[float, float]:
    """The least and the greatest value; NaN if there is one."""
    if len(values) == 1:  # the usual case, and many times quicker than a reduction
        return values.item(), values.item()
    return values.min().item(), values.max().item()


def missing_feature(table: Table) -> str | None:
    """The name of what a tensor uses and litejit lacks, if anything."""
    if table.scalar("external_buffer"):
        return "external buffers"
    if (tensor_type := table.scalar("type")) not in schema.DTYPES:
        return f"tensors of type {schema.names('TensorType').get(tensor_type, tensor_type)}"
    quantization = table.table("quantization", "QuantizationParameters")
    if quantization is not None and (details := quantization.scalar("details_type")):
        scheme = schema.names("QuantizationDetails").get(details, "unknown")
        return f"{scheme.removesuffix('Quantization').lower()} quantization"
    return None
