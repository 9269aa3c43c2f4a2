"""A back end's table of the operators that it claims, and of how each becomes steps."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, Generic, TypeVar

from litejit.delegate.common.grouping import Absorbs
from litejit.delegate.common.views import Move
from litejit.graph import Node, Operation, Tensor
from litejit.graph.frozen import frozen
from litejit.ops.dtypes import ANY, Types
from litejit.passes.nodes import Refusal

Moves = Callable[[Node], Iterable[Move]]
Pitched = Callable[[Sequence[Node]], Container[Tensor]]
Lowered = TypeVar("Lowered")
Function = TypeVar("Function", bound=Callable[..., Any])


@frozen
class Rule(Generic[Lowered]):
    lower: Callable[[Sequence[Node], Any], Lowered]  # takes the node, followed by those that it absorbed, and a context
    refusal: Refusal  # why this node has no kernel, or None if it has one
    absorbs: Absorbs | None
    moves: Moves  # the node's plain copies, which its steps leave out where one end lies inside the other
    pitched: Pitched  # the tensors that a group's steps can read or write with room between the pixels
    in_place: bool  # its first input is copied to its output, and the two may be made one buffer


def no_refusal(node: Node) -> str | None:
    return None


class Rules(dict[type[Operation], Rule[Lowered]]):
    """An operator that has no rule yet makes it import `modules`, in order, until one of them has given it one."""

    def __init__(self, modules: Sequence[str] = ()) -> None:
        self.modules = modules

    def __missing__(self, operator: type[Operation]) -> Rule[Lowered]:
        for module in self.modules:
            importlib.import_module(module)
            if operator in self:
                return self[operator]
        raise KeyError(operator)

    def lowers(
        self,
        *operators: type[Operation],
        refusal: Refusal = no_refusal,
        absorbs: Absorbs | None = None,
        dtypes: Types = ANY,
        moves: Moves = lambda node: (),
        pitched: Pitched = lambda group: (),
        in_place: bool = False,
    ) -> Callable[[Function], Function]:
        """Claim these operators for the decorated function. `refusal` sees only nodes with all tensors of `dtypes`."""

        def typed_refusal(node: Node) -> str | None:
            other = next((x for x in filter(None, (*node.inputs, *node.outputs)) if x.dtype not in dtypes), None)
            return refusal(node) if other is None else f"it works on {other.type_name}"

        def register(lower: Function) -> Function:
            self.update(dict.fromkeys(operators, Rule(lower, typed_refusal, absorbs, moves, pitched, in_place)))
            return lower

        return register

    def refusal(self, node: Node) -> str | None:
        try:
            rule = self[type(node.op)]
        except KeyError:
            return f"{node.op.name} has no kernel"
        if late := node.op.late(node):
            return f"input {late[0]} is known only at run time"
        return rule.refusal(node)


def has_empty_tensor(node: Node) -> bool:
    data = (x for at, x in enumerate(node.inputs) if x and at not in node.op.shape_inputs)  # a scalar's shape is empty
    return any(tensor.size == 0 for tensor in (*data, *node.outputs))
