"""Seeded random inputs, for timing and checking a model without data."""

from __future__ import annotations

import numpy as np

from litejit.graph import STRING, Shape, Tensor
from litejit.graph.limits import check_shape
from litejit.ops.tolerances import is_float

_INDEX_RANGE = (0, 9)  # wide integers are mostly indices into a table, which small ones stay inside
_WORDS = np.array([b"", b"a", b"the", b"good film", b"the cat sat on the mat"], STRING)


def random_input(
    tensor: Tensor, shape: Shape | None = None, bounds: tuple[float, float] | None = None, seed: int = 0
) -> np.ndarray:
    """Uniform values within `bounds`: by default from -1 to 1 for floats, and the whole range for 16 bits or fewer."""
    shape, dtype = tensor.shape if shape is None else shape, tensor.dtype
    check_shape(shape, dtype, f"input {tensor.name!r}")
    generator = np.random.default_rng([seed, tensor.index + 1])
    if dtype == STRING:
        return np.asarray(_WORDS[generator.integers(len(_WORDS), size=shape)], STRING)
    if is_float(dtype):
        low, high = bounds or (-1, 1)
        return generator.uniform(low, high, shape).astype(dtype)
    if bounds is None and dtype.kind == "b":
        bounds = 0, 1
    low, high = bounds or (tensor.limits if dtype.itemsize <= 2 else _INDEX_RANGE)
    return generator.integers(int(low), int(high), shape, dtype, endpoint=True)
