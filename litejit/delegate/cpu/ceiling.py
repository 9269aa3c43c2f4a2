"""How many multiply-adds a second one core reaches in a loop of nothing else."""

from __future__ import annotations

import ctypes
import timeit
from functools import partial

from litejit.codegen.dsl import Function, Var
from litejit.codegen.dsl.machine import Library
from litejit.codegen.isa import Dot, Isa

_ROUNDS = 100_000  # under a millisecond, so that some of the repeats go undisturbed
_REPEATS = 30
_INPUTS, _WEIGHTS = 4, 3  # twelve sums hide any latency, and fit in sixteen registers


def measure(isa: Isa, integer: bool) -> float:
    """GMAC/s of the 8-bit or the float32 dot product."""
    dot = isa.dot if integer else isa.float_dot
    function = _loop(isa, dot)
    library = Library(isa.machine().object([function]))
    run = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(library.address(function.name))
    memory = ctypes.create_string_buffer(2 * _INPUTS * _WEIGHTS * isa.vector_size)
    seconds = min(timeit.repeat(partial(run, memory), number=1, repeat=_REPEATS))
    return _ROUNDS * _INPUTS * _WEIGHTS * isa.lanes * dot.depth / seconds / 1e9


def _loop(isa: Isa, dot: Dot) -> Function:
    k = Function("ceiling")
    memory, size = k.parameters[0], isa.vector_size
    memory += -memory.address & (size - 1)  # on to a whole vector
    places = [memory + index * size for index in range(_INPUTS * _WEIGHTS)]
    sums = [Var(place.load(dot.accumulator, isa.lanes)) for place in places]
    with k.loop(_ROUNDS) as round_:
        places[-1].store(round_ >> 32)  # a store keeps LLVM from moving the loads, and the products, out of the loop
        weights = [place.load(dot.weights, size // dot.weights.size) for place in places[:_WEIGHTS]]
        for row, place in enumerate(places[_WEIGHTS:][:_INPUTS]):
            x = place.load(dot.inputs, size // dot.inputs.size)
            for total, w in zip(sums[row * _WEIGHTS :], weights, strict=False):
                total.value = dot.accumulate(total.value, x, w)
    for place, total in zip(places, sums, strict=True):
        place.store(total.value)
    return k
