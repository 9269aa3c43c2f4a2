"""The model by which tiles and fusions are chosen, in cycles of one multiprocessor.

The rates are an A100's published ones, rounded. No constant here has been tuned on a GPU.
"""

from __future__ import annotations

from litejit.graph.sizes import ceil_div

MULTIPROCESSORS = 108
SHARED_MEMORY = 48 << 10  # bytes that a block may have without asking
INSTRUCTION = 0.5  # of a warp
MATRIX_PRODUCT = 1.0  # one pass of a `MatrixUnit`
CACHED_BYTE = 1 / 128  # from L1 or shared memory
MEMORY_BYTE = 1 / 10
LATENCY = 400  # of a load that misses L1
LAUNCH = 3000  # from the end of one kernel to the start of the next

_SCHEDULERS = 4


def duration(warps: int, cycles: float, waits: float) -> float:
    """Of a launch whose warps each take `cycles` of a multiprocessor, and wait for `waits` loads in turn."""
    return LAUNCH + max(ceil_div(warps, MULTIPROCESSORS), _SCHEDULERS) * cycles + waits * LATENCY


def traffic(size: int) -> float:
    """The time to move this many bytes to or from memory."""
    return size * MEMORY_BYTE / MULTIPROCESSORS
