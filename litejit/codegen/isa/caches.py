"""The sizes of a core's own caches, by which work is cut into pieces. They never change a result."""

from __future__ import annotations

import contextlib
import ctypes
import struct
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple


class Caches(NamedTuple):
    """Bytes for each core."""

    l1: int  # for data
    l2: int


DEFAULT_CACHES = Caches(48 << 10, 1 << 20)  # a Zen 5's; for exports, and any level that the system does not report
# Sizes are held to this range: virtual machines make some up, and no schedule has been tuned far from the defaults.
SMALLEST, LARGEST = Caches(32 << 10, 256 << 10), Caches(64 << 10, 2 << 20)

Level = tuple[int, int, int]  # of a cache that holds data: its level, its bytes, and the hardware threads that share it


@cache
def host_caches() -> Caches:
    """The first core's, or on a Mac a performance core's."""
    return for_each_core({"win32": windows_levels, "darwin": apple_levels}.get(sys.platform, linux_levels)())


def for_each_core(levels: Iterable[Level]) -> Caches:
    found: dict[int, tuple[int, int]] = {}
    with contextlib.suppress(OSError, ValueError):  # the system tells no more
        for level, size, threads in levels:
            if size and threads:
                found.setdefault(level, (size, threads))
    threads_of_core = found[1][1] if 1 in found else 1
    sizes = []
    for level, (default, least, most) in enumerate(zip(DEFAULT_CACHES, SMALLEST, LARGEST, strict=True), 1):
        size, threads = found.get(level, (default, 1))
        sizes.append(min(max(size // max(1, threads // threads_of_core), least), most))
    return Caches(*sizes)


def linux_levels(folder: Path = Path("/sys/devices/system/cpu/cpu0/cache")) -> Iterator[Level]:
    for number in range(3):  # two first-level caches, and the second level
        level, kind, size, sharers = (
            (folder / f"index{number}" / name).read_text().strip()
            for name in ("level", "type", "size", "shared_cpu_map")
        )
        if kind != "Instruction":
            yield int(level), int(size.removesuffix("K")) << 10, int(sharers.replace(",", ""), 16).bit_count()


def apple_levels() -> Iterator[Level]:
    for prefix in "hw.perflevel0", "hw":  # Intel's Macs may have only the second
        yield 1, sysctl(f"{prefix}.l1dcachesize"), 1
        yield 2, sysctl(f"{prefix}.l2cachesize"), sysctl(f"{prefix}.cpusperl2") or 1


def sysctl(name: str) -> int:
    """One of macOS's numbers, or 0 if it has none of that name."""
    value, size = ctypes.c_int64(0), ctypes.c_size_t(8)
    ctypes.CDLL(None).sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value


# SYSTEM_LOGICAL_PROCESSOR_INFORMATION: the mask and the relationship, then a CACHE_DESCRIPTOR's level, size and type.
_RECORD = struct.Struct("<Qi4xB3xIi4x")
_RELATION_CACHE, _CACHE_INSTRUCTION = 2, 1


def windows_levels() -> Iterator[Level]:
    ask = ctypes.windll.kernel32.GetLogicalProcessorInformation  # type: ignore[attr-defined, unused-ignore]
    ask(None, ctypes.byref(size := ctypes.c_uint32(0)))
    if ask(records := ctypes.create_string_buffer(size.value), ctypes.byref(size)):
        for mask, relation, level, length, kind in _RECORD.iter_unpack(records.raw[: size.value]):
            if relation == _RELATION_CACHE and kind != _CACHE_INSTRUCTION and mask & 1:
                yield level, length, mask.bit_count()
