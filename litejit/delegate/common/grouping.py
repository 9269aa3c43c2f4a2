"""Which nodes run in one kernel: a node, and those that its rule absorbs."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from litejit import ops
from litejit.delegate.common.context import Context
from litejit.graph import Node

Absorbs = Callable[[Sequence[Node], Node], bool]  # whether a reader of a group's result may join it

_MOST_INPUTS = 16  # of a node that a rule is asked about; a long join would be gone over for each of its parts


def groups(nodes: Sequence[Node], context: Context, rule: Callable[[Node], Absorbs | None]) -> list[list[Node]]:
    """Each group runs where its last node stood, by when the other operands of all its nodes are ready.

    Only the last node's result is read outside the group.
    """
    graph = context.graph
    results = set(graph.outputs)
    free = {node: place for place, node in enumerate(nodes) if node not in context.views}  # in no group yet
    ending_at: dict[Node, list[Node]] = {}

    def continuation(group: list[Node]) -> list[Node]:
        """The fewest nodes that hold all the readers of the group's result and leave one result; none if none can.

        That is its sole reader, or the elementwise nodes up to where the paths meet again, as in x * LOGISTIC(x).
        """
        absorbs = rule(group[0])
        run: list[Node] = []
        last, readers = group[-1], set[Node]()
        while absorbs and last.output not in results and not last.op.stateful(last) and graph.consumers[last.output]:
            readers.update(graph.consumers[last.output])
            if not all(reader in free for reader in readers):
                break
            readers.remove(last := min(readers, key=free.__getitem__))
            if (run or readers) and not all(isinstance(node.op, ops.Elementwise) for node in (*run, last)):
                break
            if len(last.inputs) > _MOST_INPUTS or last.op.stateful(last) or not absorbs([*group, *run], last):
                break
            run.append(last)
            if not readers:
                return run
        return []

    for node in nodes:
        if node not in free:
            continue
        group, run = [], [node]
        for source in filter(ending_at.__contains__, map(graph.producers.get, node.operands)):
            if source and (joining := continuation(ending_at[source])) and joining[0] is node:
                group, run = ending_at.pop(source), joining
                break
        ending_at[run[-1]] = [*group, *run]
        for member in run:
            del free[member]
    return [ending_at[node] for node in nodes if node in ending_at]
