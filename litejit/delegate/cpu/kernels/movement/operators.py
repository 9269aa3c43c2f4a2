"""The steps of the operators that are moves between views."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from litejit.delegate.common.context import Context
from litejit.delegate.common.moves import MOVERS
from litejit.delegate.common.views import Move
from litejit.delegate.cpu.kernels.movement.step import ViewStep
from litejit.delegate.cpu.kernels.rules import lowers
from litejit.delegate.cpu.steps import Step
from litejit.graph import Node, Tensor
from litejit.ops.dtypes import ANY, UINT16, UINT64


def _lower(nodes: Sequence[Node], context: Context) -> list[Step]:
    by_output: dict[Tensor, list[Move]] = defaultdict(list)
    for move in MOVERS[type(nodes[0].op)].describe(nodes[0]):
        by_output[move.target.tensor].append(move)
    return [ViewStep(nodes, moves, context) for moves in by_output.values()]


for _operator, _mover in MOVERS.items():
    lowers(_operator, refusal=_mover.refusal, dtypes=(*ANY, UINT16, UINT64))(_lower)
