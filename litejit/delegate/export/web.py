"""The .wasm file of an export for the web, which holds a program for each kind of engine.

An engine refuses a whole module for one instruction that it lacks, so each program is a module of its own inside a
custom section. The sections are compressed with zlib. They are a pool of 16-byte units, and then two for each program:
its probe, and the units that make its module and its memory, as int32 differences between their numbers in the pool.
The programs' weights are nearly the same vectors, in whatever order, so the file holds them once.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import xxhash

from litejit.codegen.isa import wasm
from litejit.delegate.aligned import LINE
from litejit.delegate.export import wasm_binary
from litejit.delegate.export.compiled import Compiled
from litejit.delegate.export.header import whole_scale
from litejit.graph import Tensor
from litejit.graph.sizes import ceil_div, round_up

UNIT = 16
PAGE = 2**16
_STACK = 2**20  # bytes; kernels keep only a few vectors there


def bundle(programs: Sequence[Compiled]) -> tuple[bytes, dict[str, Any]]:
    """The file, and what its loader must know of it. The loader takes the first program that the engine can run."""
    ends, isas = programs[0].ends, [program.target.isa for program in programs]
    parts = [wasm_binary.split(program.code) for program in programs]
    pool, picks = _share([_padded(part.module) + _padded(part.memory) for part in parts])
    sections = [pool]
    for isa, numbers in zip(isas, picks, strict=True):
        probe = isa.machine().object([wasm.probe(isa, "probe")])
        sections += [wasm_binary.split(probe).module, np.diff(numbers, prepend=0).astype("<i4").tobytes()]
    sections = [zlib.compress(section) for section in sections]

    # Memory has the constants, the arrays of pointers to inputs and outputs, those themselves, the arena and the stack.
    tensors = (*ends.inputs, *ends.outputs)
    sizes = [max(len(part.memory) for part in parts), 4 * len(tensors), *(tensor.nbytes for tensor in tensors)]
    pointers, *addresses, arena = accumulate(round_up(size, LINE) for size in sizes)
    details = list(map(_details, tensors))
    layout = {
        "programs": [{"isa": isa.name, "codeSize": len(part.module)} for isa, part in zip(isas, parts, strict=True)],
        "functions": max(program.functions for program in programs),
        "pages": ceil_div(arena + max(program.arena_size for program in programs) + _STACK, PAGE),
        "pointers": pointers,
        "places": [[address, tensor.nbytes] for address, tensor in zip(addresses, tensors, strict=True)],
        "arena": arena,
        "inputs": details[: len(ends.inputs)],
        "outputs": details[len(ends.inputs) :],
    }
    # The name ties the file to its loader, since a cache may serve one of them from an earlier export.
    name = "litejit." + xxhash.xxh3_64_hexdigest(b"".join([repr(layout).encode(), *sections]))
    return wasm_binary.container(name, sections), {"section": name, **layout}


def _padded(content: bytes) -> bytes:
    return content + bytes(-len(content) % UNIT)


def _share(contents: Sequence[bytes]) -> tuple[bytes, list[np.ndarray]]:
    """The distinct units in the order of their first use, and each content as their numbers."""
    units = np.frombuffer(b"".join(contents), f"V{UNIT}")
    _, firsts, sorted_numbers = np.unique(units, return_index=True, return_inverse=True)
    numbers = firsts.argsort().argsort()[sorted_numbers]
    ends = np.cumsum([len(content) // UNIT for content in contents])
    return units[np.sort(firsts)].tobytes(), np.split(numbers, ends[:-1])


def _details(tensor: Tensor) -> dict[str, Any]:
    scale, zero_point = whole_scale(tensor)
    return {
        "name": tensor.name,
        "type": tensor.dtype.name,
        "shape": list(tensor.shape),
        "scale": scale,
        "zeroPoint": zero_point,
    }
