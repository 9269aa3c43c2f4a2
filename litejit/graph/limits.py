"""The sizes past which a model is refused. Each is well above what real models need (see docs/limits.md)."""

import math

import numpy as np

from litejit.graph.tensor import Shape

MAX_RANK = 12
MAX_TENSOR_BYTES = 2**31 - 1  # so that an offset into a tensor fits in an int32
MAX_ARENA_BYTES = 2**32
MAX_NODES = 100_000  # over all graphs of a file, as are the next two
MAX_TENSORS = 400_000
MAX_GRAPHS = 10_000
MAX_UNPACKED_BYTES = 2**30  # the dense form of a file's sparse and 4-bit constants
MAX_ATTACHED_BYTES = 2**28  # the label files and vocabularies packed in a file
# Planning makes tables with an entry for each position or channel along some axes. A node that needs a longer one is
# not refused, but runs on its reference.
MAX_TABLE = 2**22


class TooLarge(ValueError):
    """The model may be sound, but at these shapes it passes a limit on memory."""


def check_arena(size: int) -> None:
    if size > MAX_ARENA_BYTES:
        raise TooLarge(f"the model needs an arena of {size:,} bytes at these shapes; the limit is {MAX_ARENA_BYTES:,}")


def check_shape(shape: Shape, dtype: np.dtype, what: str) -> None:
    """Refuse a shape that no tensor may have. `what` names the tensor in the message."""
    if len(shape) > MAX_RANK:
        raise ValueError(f"{what} has rank {len(shape)}; the limit is {MAX_RANK}")
    if shape and min(shape) < 0:
        raise ValueError(f"{what} has a negative size in its shape {list(shape)}")
    # A zero must not excuse the other sizes: loops and strides are still made from them.
    if math.prod(filter(None, shape)) * dtype.itemsize > MAX_TENSOR_BYTES:
        raise TooLarge(f"{what} is {dtype}{list(shape)}; the limit for a tensor is {MAX_TENSOR_BYTES:,} bytes")
