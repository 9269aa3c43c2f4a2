"""Reading and checking one tensor: its type, shape, data and quantization."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from litejit.format import encoding, schema
from litejit.format.sparse import densify
from litejit.format.table import Table
from litejit.graph import RESOURCE, STRING, Blocks, Quantization, Shape, Tensor, limits
from litejit.graph.packed import PackedArray, unpack
from litejit.graph.sizes import ceil_div
from litejit.ops.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, INTEGERS

_STORED_RANGES = {dtype: np.iinfo(dtype) for dtype in INTEGERS}
_BLOCKWISE = "BlockwiseQuantization"


class TensorReader:
    """Reads the tensors of one file, and keeps count of the memory that its packed constants unfold into."""

    def __init__(self, model: Table) -> None:
        self._buffers = model.tables("buffers", "Buffer")
        # Signatures have tensors of their own for the same weights. Those get one array and one quantization.
        self._arrays: dict[tuple[int, np.dtype, int | None, Shape], np.ndarray | PackedArray] = {}
        self._quantizations: dict[int, Quantization] = {}  # by the identity of the data
        self._room = limits.MAX_UNPACKED_BYTES + 4 * len(model.source.data)

    def buffer(self, index: int) -> memoryview | None:
        """None if the file has no such buffer."""
        if index >= len(self._buffers):
            return None
        table = self._buffers[index]
        offset = table.scalar("offset")
        if offset > 1:  # the data follow the flatbuffer; 1 is a placeholder that means none
            return table.source.span(offset, table.scalar("size"), f"buffer {index}")
        return table.view("data")

    def read(self, tables: Sequence[Table], inputs: Collection[int]) -> list[Tensor]:
        """The tensors of one graph. Any data that the file has for its `inputs` mean nothing."""
        tensors: list[Tensor] = []
        for index, table in enumerate(tables):
            with _blame(table, index):
                tensors.append(self._tensor(table, index, index in inputs))
        for index, table in enumerate(tables):
            if not tensors[index].quantization and tensors[index].dtype in INTEGERS and _scheme(table) == _BLOCKWISE:
                with _blame(table, index):
                    data = tensors[index].stored
                    quantization = self._shared(_blockwise(tables, tensors, index), data)
                    tensors[index] = replace(tensors[index], quantization=quantization, data=data)
        return tensors

    def _shared(self, quant: Quantization, data: np.ndarray | PackedArray | None) -> Quantization:
        """The first quantization that was read for the same data, if it is equal to this one."""
        if data is None:
            return quant
        first = self._quantizations.setdefault(id(data), quant)
        return first if first is quant or _same(first, quant) else quant

    def _tensor(self, table: Table, index: int, is_input: bool) -> Tensor:
        tensor_type, shape = table.scalar("type"), table.integers("shape")
        dtype, bits = schema.dtype_of(tensor_type), schema.BITS.get(tensor_type)
        limits.check_shape(shape, dtype, "it")
        data = None if is_input else self._data(table, dtype, bits, shape)
        try:
            quantization = _quantization(table, dtype, shape, data is not None)
            quantization = quantization and self._shared(quantization, data)
        except ValueError:
            if data is None or dtype.itemsize < 4:
                raise
            quantization = None  # the scales of a bias take no part in the arithmetic
        signature = _signature(table.integers("shape_signature"), shape)
        variable = table.scalar("is_variable")
        return Tensor(table.text("name"), dtype, shape, quantization, data, index, signature, variable, bits)

    def _data(self, table: Table, dtype: np.dtype, bits: int | None, shape: Shape) -> np.ndarray | PackedArray | None:
        index, sparsity = table.scalar("buffer"), table.table("sparsity", "SparsityParameters")
        buffer = self.buffer(index) if index else memoryview(b"")  # buffer 0 stands for none, whatever it holds
        if buffer is None:
            raise ValueError(f"buffer {index} does not exist; the file has {len(self._buffers)}")
        if not buffer and sparsity is None:
            return None
        if dtype == RESOURCE:
            raise ValueError("a resource cannot be a constant")
        if dtype == STRING:
            table.source.spend(len(buffer))
            return _frozen(encoding.decode_strings(buffer, shape))

        size, values = math.prod(shape), np.frombuffer(buffer, dtype, len(buffer) // dtype.itemsize)
        if sparsity is not None:
            self._reserve(size * dtype.itemsize + (len(values) * 8 // bits if bits else 0))
            return _frozen(_plain_bools(densify(unpack(values, bits) if bits else values, shape, sparsity)))
        if len(buffer) < (needed := ceil_div(size * (bits or 8 * dtype.itemsize), 8)):
            raise ValueError(f"its shape {list(shape)} needs {needed:,} bytes, but its buffer has {len(buffer):,}")
        if (key := (index, dtype, bits, shape)) not in self._arrays:
            self._reserve(size if bits or dtype == BOOL else 0)
            values = _plain_bools(values[:size])
            self._arrays[key] = PackedArray(values[:needed], bits, shape) if bits else values[:size].reshape(shape)
        return self._arrays[key]

    def _reserve(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise ValueError(
                f"sparse and packed constants unfold past the limit of {limits.MAX_UNPACKED_BYTES:,} bytes "
                "and four times the file's size"
            )


@contextmanager
def _blame(table: Table, index: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"tensor {index} ({table.text('name')!r}): {error}") from None


def _frozen(data: np.ndarray) -> np.ndarray:
    data.flags.writeable = False
    return data


def _plain_bools(values: np.ndarray) -> np.ndarray:
    """Any byte but 0 is true, and kernels need it to be 1."""
    odd = values.dtype == BOOL and values.view(np.uint8).max(initial=0) > 1
    return _frozen(values.view(np.uint8).astype(BOOL)) if odd else values


def _same(a: Quantization, b: Quantization) -> bool:
    """Blocks are compared by the identity of their constants' data, which takes no time however many there are."""
    if a.blocks and b.blocks:
        first, second = ((x.size, x.shape, *(id(t.stored) for t in x.tensors)) for x in (a.blocks, b.blocks))
        return a.axis == b.axis and first == second
    plain = a.blocks is b.blocks and a.axis == b.axis
    return plain and np.array_equal(a.scales, b.scales) and np.array_equal(a.zero_points, b.zero_points)


def _signature(signature: Shape, shape: Shape) -> Shape | None:
    """One that does not fit the shape is left over from an edit of the file, and says nothing."""
    return signature if signature and len(signature) == len(shape) and min(signature) >= -1 else None


def _scheme(tensor: Table) -> str:
    """The kind of table that has the details of its quantization, or "NONE"."""
    quantization = tensor.table("quantization", "QuantizationParameters")
    number = quantization.scalar("details_type") if quantization else 0
    return schema.names("QuantizationDetails").get(number, "UnknownQuantization")


def _blockwise(tables: Sequence[Table], tensors: Sequence[Tensor], index: int) -> Quantization:
    quantization = tables[index].table("quantization", "QuantizationParameters")
    details = quantization and quantization.table("details", _BLOCKWISE)
    if quantization is None or details is None:
        raise ValueError("it is quantized in blocks, but has no table for them")

    def constant(field: str, types: Sequence[np.dtype]) -> Tensor:
        at = details.scalar(field)
        if not (0 <= at < len(tensors) and tensors[at].constant and tensors[at].dtype in types):
            raise ValueError(f"its {field} must be in a constant of numbers, and tensor {at} is not one")
        if _scheme(tables[at]) == _BLOCKWISE:
            raise ValueError(f"its {field} have blocks of their own")
        return tensors[at]

    floats, symmetric = (FLOAT32, FLOAT16, BFLOAT16), details.scalar("zero_points") == schema.LEFT_OUT
    scales, zero_points = constant("scales", floats), None if symmetric else constant("zero_points", floats + INTEGERS)
    blocks = Blocks(scales, zero_points, details.scalar("block_size"), details.integers("block_shape"))
    blocks.layout(tensors[index].shape)
    if not scales.size:
        raise ValueError("it has no scales")
    return Quantization.in_blocks(blocks, quantization.scalar("quantized_dimension"))


def _quantization(tensor: Table, dtype: np.dtype, shape: Shape, has_data: bool) -> Quantization | None:
    table = tensor.table("quantization", "QuantizationParameters") if dtype in _STORED_RANGES else None
    if table is None or "scale" not in table or ("details" in table and _scheme(tensor) == _BLOCKWISE):
        return None
    scales, zero_points = table.array("scale", np.float32), table.array("zero_point", np.int64)
    if len(scales) == 0 or (len(scales) == 1 and scales[0] == 0):  # how old converters say "not quantized"
        return None
    if len(zero_points) not in (1, len(scales)):
        raise ValueError(f"it has {len(scales)} scales but {len(zero_points)} zero points")
    # A constant's channel may have the scale 0: all its values are then 0.
    lowest, highest = _extremes(scales)
    if not (lowest >= 0 and highest < math.inf) or (lowest == 0 and not has_data):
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
    if (scheme := _scheme(table)) not in ("NONE", "CustomQuantization", _BLOCKWISE):  # TFLite ignores custom details
        return f"{scheme.removesuffix('Quantization').lower()} quantization"
    return None
