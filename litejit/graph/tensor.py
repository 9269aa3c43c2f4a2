"""Tensors and their quantization."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from litejit.graph.packed import PackedArray

Shape = tuple[int, ...]

RESOURCE = np.dtype("V4")  # a handle that names a variable or a table, and has no value of its own
STRING = np.dtype(object)  # each element is a `bytes`


@dataclass(frozen=True, eq=False)
class Blocks:
    """The constants that give a scale and a zero point for each block of a tensor. Zero points may be fractions."""

    scales: Tensor
    zero_points: Tensor | None = None
    size: int = 0  # a block is a run of this many elements along the last axis,
    shape: Shape = ()  # or else has this shape; a constant then has a size of 1 along any axis on which it is uniform

    @property
    def tensors(self) -> list[Tensor]:
        return [self.scales, self.zero_points] if self.zero_points else [self.scales]

    def layout(self, shape: Shape) -> tuple[Shape, np.ndarray, np.ndarray]:
        """For a tensor of this shape: that of a block, and the scales and the zero points as arrays of its rank."""
        block = self.shape or (1,) * (len(shape) - 1) + (self.size,)
        if len(block) != len(shape) or min(block) < 1 or (not self.shape and shape[-1] % self.size):
            raise ValueError(f"blocks of {list(block)} do not fit the shape {list(shape)}")
        counts = tuple(-(-size // length) for size, length in zip(shape, block, strict=True))

        def grid(values: np.ndarray) -> np.ndarray:
            if not self.shape and values.size == math.prod(counts):
                return values.reshape(counts)
            if values.ndim != len(counts) or any(
                n not in (1, count) for n, count in zip(values.shape, counts, strict=True)
            ):
                raise ValueError(f"{list(values.shape)} scales or zero points do not fit {list(counts)} blocks")
            return values

        zero_points = self.zero_points.value if self.zero_points else np.zeros((1,) * len(shape), np.int64)
        return block, grid(self.scales.value), grid(zero_points)


@dataclass(frozen=True, eq=False)
class Quantization:
    """real = scale * (stored - zero_point), with one pair for the tensor, each index of `axis` or each block."""

    scales: np.ndarray  # float32; with blocks, a flat view of their constant
    zero_points: np.ndarray  # int64, as long as `scales`; with blocks, see `Blocks.layout` instead
    axis: int = 0
    blocks: Blocks | None = None

    @classmethod
    def of(cls, scales: ArrayLike, zero_points: ArrayLike = 0, axis: int = 0) -> Quantization:
        scales = np.array(scales, np.float32, ndmin=1)
        return cls(scales, np.broadcast_to(np.asarray(zero_points, np.int64), scales.shape), axis)

    @classmethod
    def in_blocks(cls, blocks: Blocks, axis: int = 0) -> Quantization:
        return cls(blocks.scales.value.reshape(-1), np.zeros(1, np.int64), axis, blocks)

    @property
    def per_channel(self) -> bool:
        """Whether `scale` and `zero_point` are not the whole of it."""
        return len(self.scales) > 1 or self.blocks is not None

    @property
    def block_size(self) -> int:
        return self.blocks.size if self.blocks else 0

    @property
    def scale(self) -> np.float32:
        return self.scales[0]

    @property
    def zero_point(self) -> int:
        return int(self.zero_points[0])


class _Data:
    """The field `Tensor.data`. It may be given as a `PackedArray`, and always reads as a plain one."""

    def __get__(self, tensor: Tensor | None, owner: type) -> np.ndarray | None:
        stored = tensor.stored if tensor else None
        return stored.unpacked if isinstance(stored, PackedArray) else stored

    def __set__(self, tensor: Tensor, data: np.ndarray | PackedArray | None) -> None:
        object.__setattr__(tensor, "_stored", data)


@dataclass(frozen=True, eq=False)
class Tensor:
    """One value of a graph. Tensors compare and hash by identity."""

    name: str
    dtype: np.dtype
    shape: Shape
    quantization: Quantization | None = None
    data: _Data = _Data()  # a constant's value; read-only, and a view of the file where it can be
    index: int = -1  # its place among the file's tensors, or -1 for one that a pass made
    signature: Shape | None = None  # the shape with -1 for each open dimension, if the file has one
    variable: bool = False  # state that outlives a call; the nodes that take it as an input update it in place
    bits: int | None = None  # 4 or 2 for integers that the file packs; in an array each has a whole int8 or uint8

    @classmethod
    def of(cls, values: np.ndarray, name: str = "") -> Tensor:
        """A constant."""
        data = values.view()
        data.flags.writeable = False
        return cls(name, data.dtype, data.shape, data=data)

    @property
    def stored(self) -> np.ndarray | PackedArray | None:
        """`data`, with nothing unpacked."""
        return self._stored  # type: ignore[attr-defined]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest value of a tensor of integers."""
        count = 1 << (self.bits or 8 * self.dtype.itemsize)
        return (-count // 2, count // 2 - 1) if self.dtype.kind == "i" else (0, count - 1)

    @property
    def type_name(self) -> str:
        if self.bits:
            return self.dtype.name.replace("8", str(self.bits))
        return {RESOURCE: "resource", STRING: "string"}.get(self.dtype, self.dtype.name)

    @property
    def constant(self) -> bool:
        return self.stored is not None and not self.variable

    @property
    def value(self) -> np.ndarray:
        """The data of a tensor that must be a constant."""
        if (data := self.data) is None:
            raise ValueError(f"tensor {self.name!r} must be a constant")
        return data

    @property
    def quant(self) -> Quantization:
        """The quantization of a tensor that must have one."""
        if self.quantization is None:
            raise ValueError(f"tensor {self.name!r} is {self.type_name} but has no scale and zero point")
        return self.quantization

    def __repr__(self) -> str:
        return f"{self.name!r} {self.type_name}{list(self.shape)}"


def initial_value(variable: Tensor, zeros: Callable[[Shape, np.dtype], np.ndarray] = np.zeros) -> np.ndarray:
    """A new array for a variable tensor: its data if it has any, and otherwise zeros, which take no memory yet."""
    array = zeros(variable.shape, variable.dtype)
    if variable.data is not None:
        array[...] = variable.data
    elif variable.dtype == STRING:
        array[...] = b""
    elif variable.dtype == np.int8 and variable.quantization:
        array[...] = variable.quant.zero_point
    return array


def is_scalar(tensor: Tensor) -> bool:
    """Whether it is a constant of one value."""
    return tensor.constant and tensor.size == 1


def is_8_bit(tensor: Tensor) -> bool:
    return tensor.dtype in (np.int8, np.uint8)


def scale_of(tensor: Tensor) -> tuple[float, int] | None:
    """Its scale and zero point, in a form that compares and hashes by value."""
    return None if tensor.quantization is None else (float(tensor.quant.scale), tensor.quant.zero_point)
