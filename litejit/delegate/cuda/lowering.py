"""Which nodes the GPU claims, and their steps."""

from __future__ import annotations

from collections.abc import Sequence

from litejit import ops
from litejit.delegate.common.grouping import groups
from litejit.delegate.common.moves import MOVERS
from litejit.delegate.common.rules import has_empty_tensor
from litejit.delegate.cuda.kernels import bottleneck
from litejit.delegate.cuda.steps import RULES, Context, Step
from litejit.graph import Node


def refusal(node: Node) -> str | None:
    """Why the GPU leaves a specialized node, or None if it claims it."""
    if has_empty_tensor(node):
        return "it has an empty tensor"
    if type(node.op) in RULES and node.op.stateful(node):
        return "it has state, which stays in the host's memory"
    if reason := RULES.refusal(node):
        return reason
    # Only these kernels can read one copy of their data for all rows.
    repeats = type(node.op) in MOVERS or isinstance(node.op, ops.Elementwise)
    return (
        None
        if node.operands and (repeats or not node.input(node.op.data_input).constant)
        else "its input is a constant"
    )


def lower(context: Context, sizes: Sequence[int]) -> list[Step]:
    """In running order. Three layers are fused if that pays for each of these numbers of rows."""
    found = groups(context.graph.nodes, context, lambda node: RULES[type(node.op)].absorbs)
    making = {group[-1].output: group for group in found}
    fused: dict[Node, Step | None] = {}  # by the first node of each group; the step runs where the last group stood
    for third in found:
        second = making.get(third[0].input())
        first = second and making.get(second[0].input())
        if (
            first
            and second
            and first[0] not in fused
            and (step := bottleneck.fuse([first, second, third], context, sizes))
        ):
            fused |= {first[0]: None, second[0]: None, third[0]: step}
    steps = (fused[g[0]] if g[0] in fused else RULES[type(g[0].op)].lower(g, context) for g in found)
    return [step for step in steps if step]
