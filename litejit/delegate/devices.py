"""From a caller's options to a back end."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from litejit.codegen import isa as isas
from litejit.delegate.backend import Backend, DiskCache
from litejit.delegate.cpu import pool
from litejit.delegate.cpu.backend import CpuBackend
from litejit.delegate.cpu.weights import WeightStore

_default: ContextVar[str | None] = ContextVar("device", default=None)


@contextmanager
def default_device(device: str | None) -> Iterator[None]:
    """For the models that this thread loads inside it, in place of LITEJIT_DEVICE's."""
    token = _default.set(device or _default.get())
    try:
        yield
    finally:
        _default.reset(token)


def open_backend(
    device: str | None,
    isa: str | None,
    threads: int,
    precision: str,
    store: WeightStore,
    cache: DiskCache | None = None,
) -> Backend:
    """With no device, the one that LITEJIT_DEVICE names, or else the CPU."""
    cores = pool.available_threads()
    threads, chosen = min(int(threads), cores) if threads > 0 else cores, isas.select(isa).name
    device = device or _default.get()
    name = str(device or os.environ.get("LITEJIT_DEVICE") or "cpu")
    if name == "cpu":
        return CpuBackend(chosen, threads, precision, store, cache)
    if not (found := re.fullmatch(r"cuda(?::([0-9]+))?", name)):
        raise ValueError(
            f"{'device' if device else 'LITEJIT_DEVICE'} must be cpu, cuda or such as cuda:1, not {name!r}"
        )
    from litejit.delegate.cuda.backend import CudaBackend

    # Half precision is asked of the GPU, and this CPU may have none.
    return CudaBackend(int(found[1] or 0), precision, CpuBackend(chosen, threads, "float32", store, cache))
