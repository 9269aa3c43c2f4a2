"""Custom operators that users supply as Python functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import field

import numpy as np

from litejit.graph import Node, Shape
from litejit.graph.frozen import frozen
from litejit.ops.base import MANY, OPERATORS, Arrays, Operator, Runner, Unknown
from litejit.ops.checks import require

Function = Callable[..., np.ndarray | Sequence[np.ndarray]]
ShapeFunction = Callable[..., Sequence[Shape]]

_REGISTERED: dict[str, tuple[Function, ShapeFunction | None]] = {}


def register_operator(name: str, function: Function, shapes: ShapeFunction | None = None) -> None:
    """Run the operator that files call `name` as `function(*inputs, options=bytes)`.

    The function takes read-only arrays and the node's custom options, and returns an array or a list of them.
    `shapes(*input_shapes, options=bytes)` returns a list of the output shapes; without it, they are the file's.
    """
    require(name not in OPERATORS, f"litejit already has the operator {name}")
    _REGISTERED[name] = function, shapes


@frozen
class Custom(Unknown):
    """An operator that litejit lacks, with the functions that a user registered for it."""

    arity = (0, MANY)
    pure = False
    function: Function = field(kw_only=True)
    shape_function: ShapeFunction | None = field(kw_only=True)

    def check_inputs(self, node: Node) -> None:
        """The user's function decides what it takes."""

    def shapes(self, node: Node) -> list[Shape]:
        if self.shape_function is None:
            return [tensor.shape for tensor in node.outputs]
        given = [None if tensor is None else tensor.shape for tensor in node.inputs]
        return [tuple(map(int, shape)) for shape in self.shape_function(*given, options=self.custom_options)]

    def run(self, node: Node, arrays: Arrays, runner: Runner | None) -> Sequence[np.ndarray]:
        read_only = [None if x is None else np.broadcast_to(x, x.shape) for x in arrays]
        returned = self.function(*read_only, options=self.custom_options)
        results = list(returned) if isinstance(returned, Sequence) else [returned]
        require(len(results) == len(node.outputs), f"its function gave {len(results)} outputs, not {len(node.outputs)}")
        return results


def resolve(op: Operator) -> Operator:
    """The operator itself, or what has been registered for an unknown one."""
    if not isinstance(op, Unknown) or op.name not in _REGISTERED:
        return op
    function, shapes = _REGISTERED[op.name]
    return Custom(op.label, op.custom_options, function=function, shape_function=shapes)
