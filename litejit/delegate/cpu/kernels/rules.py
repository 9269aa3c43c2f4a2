"""The table of which operators the delegate claims, and how each becomes steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from litejit.delegate.common.context import Context
from litejit.delegate.cpu.steps import Step
from litejit.graph import Node, Operation
from litejit.ops.dtypes import ANY, Types

Lower = Callable[[Sequence[Node], Context], Sequence[Step]]
Refusal = Callable[[Node], str | None]
L = TypeVar("L", bound=Lower)


@dataclass(frozen=True)
class Rule:
    lower: Lower  # takes the node, followed by those that it absorbed
    refusal: Refusal  # why this node has no kernel, or None if it has one
    absorbs: Callable[[Sequence[Node], Node], bool] | None  # whether the sole reader of a group's result may join it


RULES: dict[type[Operation], Rule] = {}


def no_refusal(node: Node) -> str | None:
    return None


def lowers(
    *operators: type[Operation],
    refusal: Refusal = no_refusal,
    absorbs: Callable[[Sequence[Node], Node], bool] | None = None,
    dtypes: Types = ANY,
) -> Callable[[L], L]:
    """Claim these operators for the decorated function. `refusal` sees only nodes whose tensors are all of `dtypes`."""

    def typed_refusal(node: Node) -> str | None:
        other = next((x for x in filter(None, (*node.inputs, *node.outputs)) if x.dtype not in dtypes), None)
        return refusal(node) if other is None else f"it works on {other.type_name}"

    def register(lower: L) -> L:
        RULES.update(dict.fromkeys(operators, Rule(lower, typed_refusal, absorbs)))
        return lower

    return register
