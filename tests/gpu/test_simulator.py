"""The simulator notices what a GPU would punish."""

import numpy as np
import pytest

from litejit.codegen.dsl import u32
from litejit.codegen.dsl.gpu import Thread, ptx
from tests.gpu.simulator.kernel import Kernel
from tests.gpu.simulator.memory import Fault, Global


def reverse(k, source, target, fault):
    board = k.shared(4 * k.threads)
    value = (source + k.thread * 4 + {"past the end": 4, "misaligned": 2}.get(fault, 0)).load(u32)
    if fault in ("copy not awaited", "copy"):
        k.start_copy(source + k.thread * 4, board + k.thread * 4, 4)
        k.commit_copies()
        k.await_copies(int(fault != "copy"))
    else:
        (board + k.thread * 4).store(value)
    with k.when(k.thread < (5 if fault == "divergent barrier" else k.threads * k.rows)):
        k.barrier() if fault != "no barrier" else None
    (target + k.thread * 4).store((board + (k.threads - 1 - k.thread) * 4).load(u32))


def run(fault):
    k, memory = Thread("reverse", 64), Global()
    reverse(k, k.pointer(), k.pointer(written=True), fault)
    source, target = memory.allocate(256), memory.allocate(256)
    memory.bytes(source, 256).view(np.uint32)[:] = range(64)
    kernel = Kernel(ptx(k))
    kernel.run(
        memory, 1, 64, dict(zip(kernel.parameters, (1, source, source if fault == "in place" else target), strict=True))
    )
    return memory.bytes(target, 256).view(np.uint32).tolist()


@pytest.mark.parametrize("how", ["store", "copy"])
def test_a_sound_kernel(how):
    assert run(how) == list(reversed(range(64)))


FAULTS = {
    "past the end": "of 256 allocated bytes",
    "misaligned": "misaligned",
    "no barrier": "no barrier has followed",
    "copy not awaited": "no barrier has followed",
    "divergent barrier": "never reach|no barrier has followed",
    "in place": "reads memory that it writes",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault(fault):
    with pytest.raises(Fault, match=FAULTS[fault]):
        run(fault)
