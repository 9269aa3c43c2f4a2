"""The instruction sets that the tests can run on this machine, natively or emulated."""

import os
from dataclasses import replace

from litejit.codegen import isa as isas
from litejit.codegen.isa import x86
from tests.delegate import emulator, node


def _testable():
    found = {isa.name: isa for isa in isas.runnable()}
    if found["portable"] is not isas.PORTABLE:
        found["nehalem"], found["portable"] = found["portable"], isas.PORTABLE
    if "avx512-vnni" in found:
        found["cascade-lake"] = x86.AVX512_VNNI  # with none of its options
        found["avx512"] = x86.AVX512
        # The same instruction in its other encoding.
        evex = replace(x86.AVX_VNNI, needs=x86.AVX2.needs | {"avx512vl", "avx512vnni"})
        found.setdefault("avx-vnni", evex)
    for isa in map(isas.named, emulator.CPUS) if emulator.AVAILABLE else ():
        found.setdefault(isa.name, isa.using(frozenset(isa.options)))
    return found | (node.ISAS if node.AVAILABLE else {})


TESTABLE = _testable()
BEST = isas.runnable()[-1]
CHOSEN = os.environ.get("LITEJIT_TEST_ISAS")  # asks for the long tests too
