"""The checks that operators make of their nodes. Each raises a ValueError that names the cause."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np

from litejit.graph import Node, Quantization, Shape, Tensor
from litejit.ops.dtypes import FLOATS, INTEGERS, QUANTIZED, limits

_MOST_INTEGERS = 256  # far more than any rank, as a list of axes may repeat them


def require(condition: object, cause: str) -> None:
    if not condition:
        raise ValueError(cause)


def check_type(tensor: Tensor, allowed: Sequence[np.dtype]) -> None:
    if tensor.dtype not in allowed:
        expected = " or ".join(Tensor("", np.dtype(dtype), ()).type_name for dtype in allowed)
        raise ValueError(f"tensor {tensor.name!r} is {tensor.type_name}, but must be {expected}")


def check_outputs(node: Node, *dtypes: np.dtype) -> None:
    """Each output has the type in its place. `Operator.infer` checks their number."""
    for tensor, dtype in zip(node.outputs, dtypes, strict=False):
        check_type(tensor, [dtype])


def check_same_type(first: Tensor, *others: Tensor) -> None:
    for other in others:
        if (other.dtype, other.bits) != (first.dtype, first.bits):
            raise ValueError(f"tensor {other.name!r} is {other.type_name}, but must be {first.type_name}")


def check_like_type(first: Tensor, *others: Tensor) -> None:
    """The same type, except that floats may differ in width."""
    for other in others:
        check_type(other, FLOATS if first.dtype in FLOATS else [first.dtype])


def check_rank(tensor: Tensor, least: int, most: int | None = None) -> None:
    most = least if most is None else most
    if not least <= len(tensor.shape) <= most:
        raise ValueError(f"tensor {tensor!r} must have rank {least}" + (f" to {most}" if most > least else ""))


def check_shape(tensor: Tensor, shape: Shape) -> None:
    if tensor.shape != shape:
        raise ValueError(f"tensor {tensor!r} must have shape {list(shape)}")


def check_scalar(tensor: Tensor) -> None:
    if tensor.size != 1:
        raise ValueError(f"tensor {tensor!r} must hold one value")


def check_filled(*tensors: Tensor) -> None:
    for tensor in tensors:
        if not tensor.size:
            raise ValueError(f"tensor {tensor!r} is empty")


def check_quantized(*tensors: Tensor) -> None:
    """Activations of a quantized type need one positive scale and a zero point that the type can hold."""
    for tensor in tensors:
        if tensor.dtype in QUANTIZED:
            check_one_scale(tensor)


def check_unpacked(*tensors: Tensor) -> None:
    for tensor in tensors:
        if tensor.bits:
            raise ValueError(f"tensor {tensor.name!r} is {tensor.type_name}, but must be {tensor.dtype}")


def check_one_scale(tensor: Tensor) -> None:
    quant, (low, high) = tensor.quant, tensor.limits
    if quant.per_channel:
        raise ValueError(f"tensor {tensor.name!r} has {len(quant.scales)} scales, but must have one")
    if not 0 < quant.scale < math.inf:
        raise ValueError(f"tensor {tensor.name!r} has scale {quant.scale}, which is not positive and finite")
    if not low <= quant.zero_point <= high:
        raise ValueError(f"tensor {tensor.name!r} has zero point {quant.zero_point}, outside [{low}, {high}]")


def check_channel_quantized(tensor: Tensor, axis: int) -> Quantization:
    """Weights have one scale, or one for each index of `axis`. A channel of zeros may have scale 0."""
    quant, count = tensor.quant, len(tensor.quant.scales)
    if quant.blocks:
        raise ValueError(f"tensor {tensor.name!r} is quantized in blocks, which this operator does not take")
    if count != 1 and quant.axis != axis:
        raise ValueError(f"tensor {tensor.name!r} is quantized along axis {quant.axis}, not {axis}")
    if count != 1 and not (count and 0 <= axis < len(tensor.shape) and count == tensor.shape[axis]):
        raise ValueError(f"tensor {tensor!r} has {count} scales for axis {axis}")
    if not 0 <= quant.scales.min() <= quant.scales.max() < math.inf:
        raise ValueError(f"tensor {tensor.name!r} has a negative or non-finite scale")
    (low, high), zeros = limits(tensor.dtype), quant.zero_points
    if len(zeros) != count or (np.count_nonzero(zeros) and not low <= zeros.min() <= zeros.max() <= high):
        raise ValueError(f"tensor {tensor.name!r} needs a zero point in [{low}, {high}] for each scale")
    return quant


def check_dequantizable(tensor: Tensor) -> None:
    """It has one scale, or one for each index of any axis, or one for each block."""
    check_type(tensor, QUANTIZED)
    if blocks := tensor.quant.blocks:
        blocks.layout(tensor.shape)
    else:
        check_channel_quantized(tensor, tensor.quant.axis)


def check_symmetric(*tensors: Tensor) -> None:
    for tensor in tensors:
        if np.count_nonzero(tensor.quant.zero_points):
            raise ValueError(f"tensor {tensor!r} must have zero point 0")


def check_fit(fits: object, weights: Tensor, x: Tensor) -> None:
    if not fits:
        raise ValueError(f"weights {weights!r} do not fit input {x!r}")


def check_indices(indices: np.ndarray, size: int) -> None:
    """Indices that are known only at run time must lie inside their axis."""
    outside = (indices < 0) | (indices >= size)
    if outside.any():
        raise ValueError(f"index {indices[outside].flat[0]} is out of range for an axis of size {size}")


def integers(tensor: Tensor, count: int | None = None) -> list[int]:
    """The values of a small constant that holds a shape, axes or the like."""
    check_type(tensor, INTEGERS)
    if count is not None and tensor.size != count:
        raise ValueError(f"tensor {tensor!r} must hold {count} values")
    if count is None and tensor.size > _MOST_INTEGERS:
        raise ValueError(f"tensor {tensor!r} is too long for a shape or a list of axes")
    return tensor.value.ravel().tolist()


def positive_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def axis_of(tensor: Tensor, rank: int) -> int:
    """The one axis that a constant names."""
    return positive_axis(integers(tensor, 1)[0], rank)


def broadcast(shapes: Iterable[Shape]) -> Shape:
    shapes = list(shapes)
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size not in (1, result[axis]):
                raise ValueError(f"shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast")
    return tuple(result)
