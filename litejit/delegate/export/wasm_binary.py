"""The little of WebAssembly's binary format that stands in for a linker.

LLVM's object file for a whole program is already a module, with its data at address 0 and its relocations filled in.
It imports its memory, its table of functions and its stack pointer, which the loader makes.
"""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_PREAMBLE = b"\0asm\1\0\0\0"
_CUSTOM, _DATA, _DATA_COUNT = 0, 11, 12


class Parts(NamedTuple):
    module: bytes  # with no data
    memory: bytes  # what must lie at address 0


def split(code: bytes) -> Parts:
    """Take an object file's data out of it, and drop what only a linker reads."""
    kept, memory = [], bytearray()
    for kind, content in _sections(code):
        if kind == _DATA:
            stream = io.BytesIO(content)
            for _ in range(_read_number(stream)):
                stream.read(2)  # the segment is active, and `i32.const` gives its address
                memory += bytes(_read_number(stream) - len(memory))
                stream.read(1)  # `end`
                memory += stream.read(_read_number(stream))
        elif kind not in (_CUSTOM, _DATA_COUNT):
            kept.append(bytes([kind]) + _sized(content))
    return Parts(b"".join([_PREAMBLE, *kept]), bytes(memory))


def container(name: str, contents: Iterable[bytes]) -> bytes:
    """A module of custom sections that all have one name."""
    return b"".join([_PREAMBLE, *(bytes([_CUSTOM]) + _sized(_sized(name.encode()) + part) for part in contents)])


def _sections(code: bytes) -> Iterator[tuple[int, bytes]]:
    stream = io.BytesIO(code)
    stream.read(len(_PREAMBLE))
    while kind := stream.read(1):
        yield kind[0], stream.read(_read_number(stream))


def _read_number(stream: io.BytesIO) -> int:
    """In LEB128, and not negative."""
    byte = stream.read(1)[0]
    return byte if byte < 0x80 else byte & 0x7F | _read_number(stream) << 7


def _sized(content: bytes) -> bytes:
    *low, last = (len(content) >> shift & 0x7F for shift in range(0, len(content).bit_length() or 1, 7))
    return bytes([*(part | 0x80 for part in low), last]) + content
