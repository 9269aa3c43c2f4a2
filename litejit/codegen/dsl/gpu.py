"""A GPU kernel under construction, and its way to PTX.

A kernel is written for one thread. Its vectors are values of that thread, which LLVM takes apart or packs in registers.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain

import llvmlite.binding as llvm

from litejit.codegen.dsl.function import Function
from litejit.codegen.dsl.machine import Machine, _initialize
from litejit.codegen.dsl.memory import Ptr
from litejit.codegen.dsl.types import Type, u32
from litejit.codegen.dsl.values import Vec, concat
from litejit.codegen.dsl.variables import Var

WARP = 32  # threads
WIDEST_ACCESS = 16  # bytes


class Thread(Function):
    """`void name(uint32 rows, void *, ...)`, for blocks of `threads`. Indices and loop counters are u32.

    The address of a load or a store must be a multiple of its size, or of `WIDEST_ACCESS`.
    """

    def __init__(self, name: str, threads: int) -> None:
        super().__init__(name, parameters=0)
        self.threads, self._signature = threads, ["i32 %rows"]
        self.rows = Vec(self, u32, None, "%rows")
        self.thread, self.block = (
            self.intrinsic(f"llvm.nvvm.read.ptx.sreg.{x}.x", u32, None) for x in ("tid", "ctaid")
        )
        self.lane, self.warp = self.thread % WARP, self.thread // WARP
        self.place = self.block * threads + self.thread  # among all threads

    def pointer(self, written: bool = False) -> Ptr:
        """The next parameter. Memory that is written is reached through no other."""
        name = f"%p{len(self._signature)}"
        self._signature.append(f"ptr noalias {'' if written else 'readonly'} {name}")
        return Ptr(self, name)

    def index(self, number: int | Vec) -> Vec:
        return number.to(u32) if isinstance(number, Vec) else self.constant(u32, number)

    def alignment(self, type: Type, lanes: int | None) -> int:
        return min(type.size * (lanes or 1), WIDEST_ACCESS)

    @contextmanager
    def rolled_loop(self, stop: int, step: int) -> Iterator[Vec]:
        """One of several turns that ptxas may not unroll, as it then moves more loads ahead than it has room for."""
        with self.loop(stop, step=step) as index:
            yield index
        self.declarations["!0"] = '!0 = distinct !{!0, !{!"llvm.loop.unroll.disable"}}'
        self._lines[-1] = self._lines[-1].replace("\n", ", !llvm.loop !0\n")

    def either(self, condition: Vec, yes: Ptr, no: Ptr) -> Ptr:
        # Without the copy, LLVM makes a choice for each term of a condition.
        copied = self.assign(f'call i1 asm "mov.pred $0, $1;", "=b,b"({condition}) nounwind memory(none)')
        return Ptr(self, self.assign(f"select i1 {copied}, {yes}, {no}"))

    def load_if(self, condition: Vec | None, source: Ptr, otherwise: Vec) -> Vec:
        """A value like `otherwise`. Where the condition fails, the address may be any."""
        if condition is None:
            return source.load(otherwise.type, otherwise.lanes)
        result = Var(otherwise)
        with self.when(condition):
            result.value = source.load(otherwise.type, otherwise.lanes)
        return result.value

    def shared(self, size: int) -> Ptr:
        """Memory that the threads of a block share."""
        name = f"@shared{len(self.declarations)}"
        self.declarations[name] = f"{name} = internal addrspace(3) global [{size} x i8] undef, align {WIDEST_ACCESS}"
        return Ptr(self, f"addrspacecast (ptr addrspace(3) {name} to ptr)")

    def barrier(self) -> None:
        """Wait for all threads of the block, after which each sees what the others wrote to shared memory."""
        self.procedure("llvm.nvvm.barrier.cta.sync.aligned.all", self.index(0))

    def exchange(self, value: Vec, distance: int) -> Vec:
        """The value that lane `lane ^ distance` of the warp has. It must fill whole words."""
        words = (value if value.lanes else value.splat(1)).view(u32)
        everyone, partner, last = map(self.index, (2**WARP - 1, distance, WARP - 1))
        swapped = vector_of(
            [
                self.intrinsic("llvm.nvvm.shfl.sync.bfly.i32", u32, None, everyone, x, partner, last)
                for x in lanes_of(words)
            ]
        ).view(value.type)
        return swapped if value.lanes else swapped.lane(0)

    def ballot(self, condition: Vec) -> Vec:
        """A word with a bit for each lane of the warp."""
        return self.intrinsic("llvm.nvvm.vote.ballot.sync", u32, None, self.index(2**WARP - 1), condition)

    def start_copy(self, source: Ptr, target: Ptr, size: int) -> None:
        """Begin to copy 4, 8 or 16 bytes from global to shared memory."""
        name = f"llvm.nvvm.cp.async.ca.shared.global.{size}"
        self.declarations[name] = f"declare void @{name}(ptr addrspace(3), ptr addrspace(1))"
        to, of = (
            self.assign(f"addrspacecast {x} to ptr addrspace({space})") for x, space in ((target, 3), (source, 1))
        )
        self.emit(f"call void @{name}(ptr addrspace(3) {to}, ptr addrspace(1) {of})")

    def commit_copies(self) -> None:
        """Make one group of the copies that were begun since the last."""
        self.procedure("llvm.nvvm.cp.async.commit.group")

    def await_copies(self, pending: int) -> None:
        """Wait for all but this thread's latest `pending` groups."""
        self.procedure("llvm.nvvm.cp.async.wait.group", self.index(pending))

    def several(self, name: str, type: Type, count: int, *arguments: Vec) -> list[Vec]:
        """An intrinsic with `count` results."""
        spelling = f"{{{', '.join([type.llvm] * count)}}}"
        results = self.assign(self._invocation(name, spelling, arguments))
        return [self.value(type, None, f"extractvalue {spelling} {results}, {at}") for at in range(count)]

    def text(self, linkage: str = "", attributes: str = "") -> str:
        # Told of no least number of blocks, ptxas spills a few registers now and then to fit one more.
        bounds = f'"nvvm.maxntid"="{self.threads}" "nvvm.minctasm"="1"'
        head = f"define ptx_kernel void @{self.name}({', '.join(self._signature)}) #0 {bounds} {{"
        return "\n".join([head, *self._slots, *chain(*self._sections), "ret void", "}"])


def instruction(name: str, type: Type, *operands: Vec) -> Vec:
    """One that LLVM has no intrinsic for, on scalars of 32 or 64 bits."""
    types = type, *(operand.type for operand in operands)
    places = ", ".join(f"${at}" for at in range(len(types)))
    registers = ",".join({32: "r", 64: "l"}[each.bits] for each in types)
    code = f'asm "{name} {places};", "={registers}"'
    return operands[0].k.value(
        type, None, f"call {type.llvm} {code}({', '.join(map(str, operands))}) nounwind memory(none)"
    )


def lanes_of(vector: Vec) -> list[Vec]:
    return [vector.lane(at) for at in range(len(vector))] if vector.lanes else [vector]


def vector_of(scalars: Sequence[Vec]) -> Vec:
    return concat([scalar.splat(1) for scalar in scalars])


class _Nvptx(Machine):
    def _target(self) -> llvm.TargetMachine:
        _initialize()
        return llvm.Target.from_triple(self.triple).create_target_machine("sm_80", "+ptx70", opt=2)


def ptx(kernel: Thread) -> str:
    """For compute capability 8.0. The driver compiles it for the GPU at hand, which may be any later one."""
    return _Nvptx("nvptx64-nvidia-cuda").assembly([kernel])
