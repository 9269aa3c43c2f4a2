"""A partition's way to a program: rewrite, lower to steps, place tensors and constants, and generate the PTX."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import xxhash

from litejit.codegen.dsl.gpu import Thread, ptx
from litejit.delegate.aligned import LINE
from litejit.delegate.backend import StepInfo
from litejit.delegate.common import arena
from litejit.delegate.common.buffers import Address, Buffer, constant
from litejit.delegate.cuda import program
from litejit.delegate.cuda.lowering import lower, refusal
from litejit.delegate.cuda.program import ARENA, WEIGHTS, Launch, Program
from litejit.delegate.cuda.steps import Argument, Call, Context, Kernel, Step, Within
from litejit.graph import Graph, Tensor, is_8_bit
from litejit.graph.sizes import round_up
from litejit.passes.rewrite import rewrite

# For each schedule, the fewest rows that take it, and the number for which its tiles are chosen.
SCHEDULES = {1: 1, 8: 64}


def compile_graph(partition: Graph, precision: str = "float32") -> Program:
    with np.errstate(all="ignore"):  # odd constants overflow as they do in the reference, silently
        context = Context(rewrite(partition, refusal), precision)
        steps = lower(context, list(SCHEDULES.values()))
    calls = {least: [step.calls(rows) for step in steps] for least, rows in SCHEDULES.items()}
    by_step = [[call for schedule in calls.values() for call in schedule[at]] for at in range(len(steps))]
    memory = _Memory(context, by_step)
    code = {call.kernel: generate(call.kernel) for step in by_step for call in step}

    def launch(step: int, call: Call) -> Launch:
        kernel = call.kernel
        return Launch(step, code[kernel][0], kernel.threads, kernel.grid, tuple(map(memory.locate, call.arguments)))

    return Program(
        kernels=dict(code.values()),
        schedules={
            least: tuple(launch(at, call) for at, step in enumerate(schedule) for call in step)
            for least, schedule in calls.items()
        },
        weights=memory.weights,
        arena_size=memory.arena_size,
        input_sizes=tuple(tensor.nbytes for tensor in partition.inputs),
        output_sizes=tuple(tensor.nbytes for tensor in partition.outputs),
        steps=tuple(
            _describe(step, [schedule[at] for schedule in calls.values()], memory) for at, step in enumerate(steps)
        ),
    )


@lru_cache(maxsize=1000)
def generate(kernel: Kernel) -> tuple[str, str]:
    """Its symbol and its PTX."""
    k = Thread(f"{type(kernel).__name__.lower()}_{xxhash.xxh3_64_hexdigest(repr(kernel).encode())}", kernel.threads)
    kernel.emit(k)
    return k.name, ptx(k)


class _Memory:
    """Where all that the steps' calls name lies. Nothing that a step writes overlaps anything that it reads."""

    def __init__(self, context: Context, steps: Sequence[Sequence[Call]]) -> None:
        self._context = context
        self._buffers = {x: Buffer(region=at) for at, x in enumerate((*context.graph.inputs, *context.graph.outputs))}
        self._sizes: dict[Buffer, int] = {}
        lives: dict[Buffer, range] = {}
        for number, calls in enumerate(steps):
            for buffer in (self._address(argument).buffer for call in calls for argument in call.arguments):
                lives[buffer] = range(lives[buffer].start if buffer in lives else number, number + 1)
        self.arena_size = arena.place(
            {x: (self._sizes[x], life) for x, life in lives.items() if x.region == ARENA and x.data is None}, 0
        )

        constants, end = {x: x.data for x in lives if x.data is not None}, 0
        for buffer, data in constants.items():
            buffer.region, buffer.offset = WEIGHTS, round_up(end, 2 * LINE)
            end = buffer.offset + data.size
        self.weights = np.zeros(end, np.uint8)
        for buffer, data in constants.items():
            self.weights[buffer.offset : buffer.offset + data.size] = data

    def _address(self, argument: Argument) -> Address:
        if isinstance(argument, Address):
            return argument
        tensor, offset = argument if isinstance(argument, Within) else (argument, 0)
        if (home := self._context.home(tensor)) not in self._buffers:
            self._buffers[home] = constant(home.value).buffer if home.constant else Buffer(region=ARENA)
        self._sizes[self._buffers[home]] = self._size(home)
        return Address(self._buffers[home], offset)

    def _size(self, tensor: Tensor) -> int:
        return tensor.nbytes // 2 if self._context.is_halved(tensor) else tensor.nbytes

    def locate(self, argument: Argument) -> program.Argument:
        address = self._address(argument)
        return program.Argument(address.buffer.region, address.buffer.offset, address.offset)

    def traffic(self, calls: Sequence[Call]) -> int:
        buffers = {self._address(argument).buffer for call in calls for argument in call.arguments}
        return sum(self._sizes[x] if x.data is None else x.data.size for x in buffers)


def _describe(step: Step, schedules: Sequence[Sequence[Call]], memory: _Memory) -> StepInfo:
    nodes = sorted((part for node in step.nodes for part in (*node.absorbed, node)), key=lambda node: node.index)
    tiles = dict.fromkeys(calls[-1].kernel.tile for calls in schedules)
    return StepInfo(
        nodes=tuple(node.index for node in nodes),
        operators=tuple(node.op.name for node in nodes),
        kernel=", ".join(filter(None, (step.label, "; for batches, ".join(tiles)))),
        traffic=memory.traffic(schedules[0]),
        symbols=tuple(dict.fromkeys(generate(call.kernel)[0] for calls in schedules for call in calls)),
        macs=step.macs,
        integer=is_8_bit(step.nodes[0].output),
    )
