"""Calls that stop at a length known only at run time, so that a bucket's padding costs them nothing."""

from __future__ import annotations

from litejit.codegen.dsl import Function, i32, i64
from litejit.codegen.isa import Isa
from litejit.delegate.cpu import driver
from litejit.delegate.cpu.steps import Address, Buffer, Call, Kernel
from litejit.graph.frozen import frozen

_OWN_ARGUMENTS = 7


@frozen
class Clipped(Kernel):
    """Calls another kernel, whose arguments follow its own, with a lower count or not at all. See `Clip`."""

    def emit(self, k: Function, isa: Isa) -> None:
        arena, length = k.pointer(), k.pointer().load(i32).to(i64)
        kernel, argument, each, before, least = (k.integer() for _ in range(_OWN_ARGUMENTS - 2))
        arguments, wanted = k.parameters[0] + 8 * _OWN_ARGUMENTS, length * each - before
        with k.when(wanted > 0):
            count = arguments + argument * 8
            count.store(wanted.clamp(least, count.load(i64)))
            k.leave(k.call(driver.kernel_address(arena, kernel), arguments))


def clipped(call: Call, kernel: int) -> Call:
    """The call that stands for one with a clip, whose kernel has this number. It is as it was if there is no room."""
    if call.clip is None or len(call.arguments) + _OWN_ARGUMENTS > driver.MAX_ARGUMENTS:
        return call
    length, argument, *numbers = call.clip
    arena = Address(Buffer(region=driver.Region.ARENA))
    return Call(Clipped(), (arena, length, kernel, argument % len(call.arguments), *numbers, *call.arguments))
