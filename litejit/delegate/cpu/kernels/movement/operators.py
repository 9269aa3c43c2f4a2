"""The steps of the operators that are moves between views."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from litejit import ops
from litejit.delegate.common.context import Context
from litejit.delegate.common.moves import MOVERS
from litejit.delegate.common.views import Move, pitchable
from litejit.delegate.cpu.kernels.movement.step import move_steps
from litejit.delegate.cpu.kernels.rules import lowers
from litejit.delegate.cpu.steps import Step
from litejit.graph import Node, Tensor
from litejit.ops.dtypes import FIXED_SIZE


def _moves(node: Node) -> Iterable[Move]:
    return MOVERS[type(node.op)].describe(node)


def _pitched(nodes: Sequence[Node]) -> set[Tensor]:
    if isinstance(nodes[0].op, ops.Bitcast):  # whose view is not in its source's own elements
        return set()
    return pitchable(view for move in _moves(nodes[0]) for view in move[:2])


def _lower(nodes: Sequence[Node], context: Context) -> list[Step]:
    return move_steps(nodes, _moves(nodes[0]), context)


for _operator, _mover in MOVERS.items():
    lowers(_operator, refusal=_mover.refusal, dtypes=FIXED_SIZE, moves=_moves, pitched=_pitched)(_lower)
