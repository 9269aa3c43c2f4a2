"""A partition as basic blocks: the graphs of each IF and WHILE are inlined, with jumps between them.

Values enter a graph as views and leave it by copies. Here each such copy is written out, which is always right;
`liveness.coalesce` later removes those that are not needed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from litejit import ops
from litejit.delegate.cpu.steps import Step
from litejit.graph import Graph, Node, Tensor
from litejit.ops.dtypes import BOOL, INT64


class Glue(ops.Operator):
    """An operator that only inlining makes."""

    name = "GLUE"


class Alias(Glue, ops.Reshaping):
    """The same bytes under the name, and with the quantization, that another graph has for them."""


class Assign(Glue):
    """Copies its input to its output, which other nodes may write to as well."""


class CountTurn(Glue):
    """Adds 1 to its input in place, and fails once that passes the limit on a loop's turns."""


@dataclass(eq=False)
class Block:
    """Work that runs from start to end. Then `following` runs, or `taken` if there is a flag and it is true."""

    nodes: list[Node] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)  # those of the nodes, once they are lowered
    callers: tuple[Node, ...] = ()  # the IFs and WHILEs that it lies in, outermost first
    following: Block | None = None  # None ends the program
    flag: Tensor | None = None
    taken: Block | None = None

    @property
    def loops(self) -> int:
        """How many loops it lies in."""
        return sum(isinstance(node.op, ops.While) for node in self.callers)


def inline(partition: Graph, rewrite: Callable[[Graph], Graph]) -> list[Block]:
    """The blocks, of which the first starts the program. `rewrite` is applied to each graph."""
    inliner = _Inliner(rewrite)
    inliner.add(rewrite(partition).nodes)
    return inliner.blocks


class _Inliner:
    def __init__(self, rewrite: Callable[[Graph], Graph]) -> None:
        self.blocks, self._rewrite = [Block()], rewrite

    def add(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if isinstance(node.op, ops.While):
                self._loop(node)
            elif isinstance(node.op, ops.If):
                self._branch(node)
            else:
                self.blocks[-1].nodes.append(node)

    def _loop(self, node: Node[ops.While]) -> None:
        """The test comes after the body, and the loop is entered there."""
        (condition, body), before, arguments = node.subgraphs, self.blocks[-1], node.op.arguments(node)
        varying = sorted(set(range(len(arguments))) - node.op.invariants(node, condition, body))
        carried = {at: _like(body.inputs[at]) for at in varying}
        values = [carried.get(at, argument) for at, argument in enumerate(arguments)]
        turns = Tensor("turns", INT64, ())
        self._glue(Assign(), [replace(turns, data=np.zeros((), INT64))], [turns], node)
        self._glue(Assign(), [arguments[at] for at in varying], carried.values(), node)

        turn = self._start((*before.callers, node))
        turn.nodes.append(Node(CountTurn(), (turns,), (turns,)))
        results = self._call(body, values)
        # A result may be the old value of another variable of the loop, so all are read before any is written.
        staged = [_like(tensor) for tensor in carried.values()]
        self._glue(Assign(), [results[at] for at in varying], staged)
        self._glue(Assign(), staged, carried.values())
        end_of_turn = self.blocks[-1]

        before.following = end_of_turn.following = self._start(turn.callers)
        test = self._test(self._call(condition, values)[0])
        test.taken, test.following = turn, self._start(before.callers)
        for at, (value, output) in enumerate(zip(values, node.outputs, strict=True)):
            self._glue(Assign() if at in carried else Alias(), [value], [output], node)

    def _branch(self, node: Node[ops.If]) -> None:
        test, starts, ends = self._test(node.input(), node), [], []
        for graph in node.subgraphs:
            starts.append(self._start((*test.callers, node)))
            self._glue(Assign(), self._call(graph, node.op.arguments(node)), node.outputs)
            ends.append(self.blocks[-1])
        test.taken, test.following = starts
        ends[0].following = ends[1].following = self._start(test.callers)

    def _call(self, graph: Graph, arguments: Sequence[Tensor]) -> list[Tensor]:
        """Add the graph's nodes, and give its outputs. Each call has tensors of its own."""
        graph = self._rewrite(graph)
        own = {x: _like(x) for x in (*graph.inputs, *graph.producers) if not x.constant}
        for argument, parameter in zip(arguments, graph.inputs, strict=True):
            if parameter in own:
                self._glue(Alias(), [argument], [own[parameter]])
        self.add(
            replace(
                node,
                inputs=tuple(x and own.get(x, x) for x in node.inputs),
                outputs=tuple(map(own.__getitem__, node.outputs)),
            )
            for node in _needed(graph)
        )
        return [own.get(y, y) for y in graph.outputs]

    def _start(self, callers: tuple[Node, ...]) -> Block:
        self.blocks.append(Block(callers=callers))
        return self.blocks[-1]

    def _test(self, condition: Tensor, *owner: Node) -> Block:
        """End the last block with a test. Its flag is in the arena, wherever the condition is."""
        block = self.blocks[-1]
        block.flag = Tensor("flag", BOOL, condition.shape)
        self._glue(Assign(), [condition], [block.flag], *owner)
        return block

    def _glue(self, op: Glue, sources: Iterable[Tensor], targets: Iterable[Tensor], *owner: Node) -> None:
        """`owner` is the IF or WHILE that the work is for, where the block lies outside it."""
        self.blocks[-1].nodes += (Node(op, (x,), (y,), absorbed=owner) for x, y in zip(sources, targets, strict=True))


def _like(tensor: Tensor) -> Tensor:
    return replace(tensor, index=-1)


def _needed(graph: Graph) -> list[Node]:
    """The nodes that bear on the outputs or on a variable."""
    wanted, nodes = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if not node.op.pure or not wanted.isdisjoint(node.outputs):
            wanted.update(node.operands)
            nodes.append(node)
    return nodes[::-1]
