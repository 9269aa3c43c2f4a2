"""Which nodes are claimed, and their steps, with each node that can be fused joined to the one before it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from litejit import ops
from litejit.delegate.common.context import Context
from litejit.delegate.common.grouping import groups
from litejit.delegate.common.rules import has_empty_tensor
from litejit.delegate.cpu.blocks import Block
from litejit.delegate.cpu.kernels import RULES
from litejit.delegate.cpu.kernels.extremes import ClearStep
from litejit.delegate.cpu.nesting import nest
from litejit.delegate.cpu.steps import Kernel, Step
from litejit.graph import Node
from litejit.ops.control import is_resource
from litejit.ops.dtypes import ANY
from litejit.passes.decompositions import decompose

Expect = Callable[[Iterable[Kernel]], None]


def refusal(node: Node) -> str | None:
    """Why this back end leaves a specialized node, or None if it claims it."""
    if (parts := decompose(node)) != [node]:
        return next(filter(None, map(refusal, parts)), None)
    if has_empty_tensor(node):
        return "it has an empty tensor"
    if isinstance(node.op, ops.ControlFlow):
        return _inlining_refusal(node)
    return RULES.refusal(node)


def _inlining_refusal(node: Node) -> str | None:
    if not node.subgraphs:
        return "its graphs would make the program too long"
    for graph in node.subgraphs:
        for tensor in (*graph.inputs, *graph.outputs, *graph.consumers):
            if tensor.variable and not is_resource(tensor):
                return f"its graphs have state of their own, in tensor {tensor.name!r}"
        if other := next((x for x in (*graph.inputs, *graph.outputs) if x.dtype not in ANY), None):
            return f"it works on {other.type_name}"
        for inner in graph.nodes:
            if reason := "it has an empty tensor" if has_empty_tensor(inner) else refusal(inner):
                return f"in its graphs, {inner} is left, as {reason}"
    return None


def lower(blocks: Sequence[Block], context: Context, expect: Expect | None = None) -> None:
    """Give each block its steps. `expect` is told of their likely kernels as it goes."""
    grouped = [groups(block.nodes, context, lambda node: RULES[type(node.op)].absorbs) for block in blocks]
    nest([group for some in grouped for group in some], context)
    for block, some in zip(blocks, grouped, strict=True):
        steps: list[Step] = []
        context.forms.clear()
        for group in some:
            steps += (new := RULES[type(group[0].op)].lower(group, context))
            if expect:
                expect(step.likely_kernel for step in new if step.likely_kernel)
            for tensor in group[-1].outputs:  # a loop's state is written more than once
                context.forms[tensor] = {Step: steps[-1]} if steps and steps[-1].outputs == (tensor,) else {}
        if finders := [step for step in steps if step.extremes]:
            steps.insert(0, ClearStep(finders))
        block.steps = _merge_conversions(steps, context)


def _merge_conversions(steps: Sequence[Step], context: Context) -> list[Step]:
    """A tensor that is only ever converted to another type is stored so by the step that makes it, where it can be."""
    merged: list[Step] = []
    uses = Counter(context.home(tensor) for step in steps for tensor in (*step.inputs, *step.outputs))
    for step in steps:
        if step.converts and merged and merged[-1].outputs == step.inputs:
            (tensor,), (result,) = step.inputs, step.outputs
            private = len(context.graph.consumers[tensor]) == 1 and uses[context.home(tensor)] == 2
            if (
                private
                and not context.is_external(tensor)
                and (both := merged[-1].storing(result, step.converts, context))
            ):
                merged[-1] = both
                continue
        merged.append(step)
    return merged
