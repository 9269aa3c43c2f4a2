"""Which nodes are claimed, and their steps, with each node that can be fused joined to the one before it."""

from __future__ import annotations

from litejit.delegate.cpu.context import Context
from litejit.delegate.cpu.kernels import RULES
from litejit.delegate.cpu.steps import Step
from litejit.graph import STRING, Node


def refusal(node: Node) -> str | None:
    """Why this back end leaves a specialized node, or None if it claims it."""
    rule = RULES.get(type(node.op))
    if rule is None:
        return f"{node.op.name} has no kernel"
    if late := node.op.late(node):
        return f"input {late[0]} is known only at run time"
    if any(tensor is not None and tensor.size == 0 for tensor in (*node.inputs, *node.outputs)):
        return "it has an empty tensor"
    if any(tensor is not None and tensor.dtype == STRING for tensor in (*node.inputs, *node.outputs)):
        return "it has a string tensor"
    return rule.refusal(node)


def lower(context: Context) -> list[Step]:
    return [step for group in _groups(context) for step in RULES[type(group[0].op)].lower(group, context)]


def _groups(context: Context) -> list[list[Node]]:
    """Each group runs where its last node stood, by when the other operands of all its nodes are ready."""
    graph = context.graph
    results = set(graph.outputs)
    ending_at: dict[Node, list[Node]] = {}  # in the order of the nodes

    def joins(group: list[Node], node: Node) -> bool:
        absorbs, link = RULES[type(group[0].op)].absorbs, group[-1].output
        if absorbs is None or link in results or any(member.op.stateful(member) for member in (node, group[-1])):
            return False
        return all(reader is node for reader in graph.consumers[link]) and absorbs(group, node)

    for node in graph.nodes:
        if node in context.views:
            continue
        sources = (graph.producers.get(tensor) for tensor in node.operands)
        before = next((last for last in sources if last in ending_at and joins(ending_at[last], node)), None)
        ending_at[node] = [*ending_at.pop(before), node] if before else [node]
    return list(ending_at.values())
