"""What moving data costs, in the cycles of `Step.cycles`. Tuned on an Ice Lake Xeon, and checked on a Zen 5."""

SPILLED_BYTE = 0.1  # a byte that leaves a core's own caches, or comes from beyond them
PREFETCHED_BYTE = 0.02  # a byte of weights that has been fetched ahead
PREFETCH_RATE = 4  # bytes that a layer fetches for each cycle of its arithmetic


def with_weights(arithmetic: float, size: float) -> float:
    """The cycles of some arithmetic that reads so many bytes of weights."""
    prefetched = min(size, PREFETCH_RATE * arithmetic)
    return arithmetic + PREFETCHED_BYTE * prefetched + SPILLED_BYTE * (size - prefetched)
