"""Making sparse constants dense.

A sparse tensor is a tree with one level per dimension, walked in `traversal_order`; the dimensions past the tensor's
rank lie inside its blocks. A dense level has every child, a compressed one lists its children as in a CSR matrix.
"""

from __future__ import annotations

import numpy as np

from litejit.format import schema
from litejit.format.table import Table
from litejit.graph import Shape

_INDEX_VECTORS: dict[int, tuple[str, type]] = {
    schema.numbers("SparseIndexVector")[name]: (name, type)
    for name, type in [("Int32Vector", np.int32), ("Uint16Vector", np.uint16), ("Uint8Vector", np.uint8)]
}


def densify(values: np.ndarray, shape: Shape, sparsity: Table) -> np.ndarray:
    order, blocked = sparsity.integers("traversal_order"), sparsity.integers("block_map")
    levels = sparsity.tables("dim_metadata", "DimensionMetadata")
    rank = len(shape) + len(blocked)
    if sorted(order) != list(range(rank)) or len(levels) != rank:
        raise ValueError(f"its sparse traversal order {list(order)} does not fit its {rank} levels")
    if len(set(blocked) & set(range(len(shape)))) != len(blocked):
        raise ValueError(f"its sparse blocks lie on axes {list(blocked)} of {len(shape)}")

    dense = np.zeros(shape, values.dtype)
    sizes, strides = list(shape), [stride // dense.itemsize for stride in dense.strides]
    for dimension, axis in enumerate(blocked, len(shape)):
        block = levels[order.index(dimension)].scalar("dense_size")
        if block < 1 or shape[axis] % block:
            raise ValueError(f"its sparse blocks of {block} do not divide its size {shape[axis]}")
        sizes.append(block)
        strides.append(strides[axis])
        sizes[axis] //= block
        strides[axis] *= block

    positions = np.zeros(min(dense.size, 1), np.int32)
    for dimension, level in zip(order, levels, strict=True):
        positions = _descend(positions, level, sizes[dimension], strides[dimension])
    if len(positions) > len(values):
        raise ValueError(f"its sparse indices name {len(positions)} values, but its buffer has {len(values)}")
    dense.reshape(-1)[positions] = values[: len(positions)]
    return dense


def _descend(parents: np.ndarray, level: Table, size: int, stride: int) -> np.ndarray:
    """The flat positions of the children of the nodes at `parents`."""
    if level.scalar("format") == schema.numbers("DimensionType")["DENSE"]:
        if level.scalar("dense_size") != size:
            raise ValueError(f"a dense level has {level.scalar('dense_size')} entries for a size of {size}")
        level.source.spend(len(parents) * size // 8)
        return (parents[:, None] + np.arange(size, dtype=np.int32) * stride).reshape(-1)
    segments, indices = _indices(level, "array_segments"), _indices(level, "array_indices")
    counts = np.diff(segments)
    if len(segments) != len(parents) + 1 or segments[0] != 0 or segments[-1] != len(indices) or (counts < 0).any():
        raise ValueError("its sparse segments do not match its indices")
    if ((indices < 0) | (indices >= size)).any():
        raise ValueError(f"a sparse index lies outside a size of {size}")
    return np.repeat(parents, counts) + indices * stride


def _indices(level: Table, field: str) -> np.ndarray:
    kind, dtype = _INDEX_VECTORS.get(level.scalar(f"{field}_type"), ("", np.int32))
    vector = level.table(field, kind) if kind else None
    if vector is None:
        raise ValueError(f"a compressed level has no {field}")
    return vector.array("values", dtype).astype(np.int64)
