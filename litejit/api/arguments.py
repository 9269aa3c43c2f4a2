"""Checking what a caller passes to a model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from litejit.graph import STRING, Module, Shape, Signature, Tensor

Value = TypeVar("Value")


def as_input(value: ArrayLike, tensor: Tensor) -> np.ndarray:
    """`value` in the input's type. Python's own numbers and other floats are converted; pixels are never guessed at."""
    array, wanted = as_array(value, tensor), tensor.dtype
    if array.ndim != len(tensor.shape):
        hint = "; add the batch dimension with x[None]" if array.ndim + 1 == len(tensor.shape) else ""
        raise ValueError(f"input {tensor!r} was given an array of shape {list(array.shape)}{hint}")
    if array.dtype == wanted or (wanted == STRING and array.dtype.kind in "SU"):
        return checked(array, tensor)
    plain_integers = array.dtype == np.dtype(int)
    if wanted.kind in "fc" and (plain_integers or array.dtype.kind in ("f", wanted.kind)):
        return array.astype(wanted)
    if wanted.kind in "iu" and (plain_integers or np.can_cast(array.dtype, wanted, "equiv")):
        if not np.array_equal(converted := array.astype(wanted), array):
            raise ValueError(f"input {tensor!r} was given values from {array.min()} to {array.max()}")
        return checked(converted, tensor)
    raise ValueError(f"input {tensor!r} was given {array.dtype}{quantizing_hint(tensor)}")


def for_tensor(array: np.ndarray, tensor: Tensor, shape: Shape) -> np.ndarray:
    """As TFLite's `set_tensor` takes it: of just the tensor's type and present shape, but for text as bytes."""
    if array.dtype == tensor.dtype or (tensor.dtype == STRING and array.dtype.kind in "SU"):
        array = checked(array, tensor)
    if array.dtype != tensor.dtype or array.shape != shape:
        hint = quantizing_hint(tensor) if array.dtype != tensor.dtype else "; for another shape, resize the input first"
        raise ValueError(
            f"tensor {tensor.index} ({tensor.name!r}) is {tensor.dtype}{list(shape)}, "
            f"but was given {array.dtype}{list(array.shape)}{hint}"
        )
    return array


def needs_check(tensor: Tensor) -> bool:
    """Whether an array of the tensor's type can hold values that the tensor cannot."""
    return tensor.dtype == STRING or bool(tensor.bits)


def checked(array: np.ndarray, tensor: Tensor) -> np.ndarray:
    if tensor.bits and not _within(array, *tensor.limits):
        raise ValueError(f"input {tensor!r} was given values from {array.min()} to {array.max()}")
    if tensor.dtype != STRING or (array.dtype == STRING and [*map(type, array.flat)].count(bytes) == array.size):
        return array
    items = [item.encode() if isinstance(item, str) else item for item in array.ravel().tolist()]
    if wrong := [item for item in items if not isinstance(item, bytes)]:
        raise ValueError(f"a string tensor takes bytes or str, not {type(wrong[0]).__name__}")
    return np.array(items, STRING).reshape(array.shape)


def _within(array: np.ndarray, low: int, high: int) -> bool:
    """For few bytes, deleting those that are allowed is quicker than two of NumPy's reductions."""
    if array.size > 4096:
        return bool(low <= array.min() and array.max() <= high)
    return not array.tobytes().translate(None, bytes(range(low % 256, 256 if low else 0)) + bytes(range(high + 1)))


def as_array(value: ArrayLike, tensor: Tensor) -> np.ndarray:
    """NumPy's own string type would drop the zero bytes at the end of a list's items."""
    return np.asarray(value, STRING if tensor.dtype == STRING and not isinstance(value, np.ndarray) else None)


def quantizing_hint(tensor: Tensor) -> str:
    quant = tensor.quantization
    if quant is None or tensor.dtype.kind not in "iu":
        return ""
    return f"; it takes round(x / {quant.scale:.9g} + {quant.zero_point}) as {tensor.dtype}"


def in_order(names: Sequence[str], positional: Sequence[Value], named: Mapping[str, Value]) -> list[Value]:
    """One value for each name."""
    rest = names[len(positional) :]
    if len(positional) + len(named) != len(names) or set(rest) != set(named):
        given = [f"{len(positional)} by position"] if positional or not named else []
        raise ValueError(
            f"the model takes the inputs {list(names)}, but was given {', '.join([*given, *map(repr, named)])}"
        )
    return [*positional, *(named[name] for name in rest)]


def find_signature(module: Module, key: str | None) -> Signature:
    if key is None and len(module.signatures) == 1:
        return next(iter(module.signatures.values()))
    if key is None or key not in module.signatures:
        problem = "a signature must be named" if key is None else f"there is no signature {key!r}"
        raise ValueError(f"{problem}; the model has {list(module.signatures) or 'none'}")
    return module.signatures[key]
