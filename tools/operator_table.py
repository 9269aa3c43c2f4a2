"""Write docs/operators.md from the operators' declarations and from what the delegate claims of the test cases.

Run it from the project's root as `python -m tools.operator_table`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from litejit import ops
from litejit.delegate.cpu import lowering
from litejit.format import Builder
from litejit.graph import Node, Tensor
from litejit.passes.specialize import specialize
from tests.cases import CASES

PAGE = Path(__file__).parents[1] / "docs/operators.md"
TYPES = ("float32", "float16", "uint8", "int8", "int16", "int32", "int64", "bool", "complex64")
HYBRID = "hybrid"
AT_LOAD = (ops.CallOnce, ops.Densify, ops.Rank, ops.ShapeOf, ops.VarHandle)

INTRODUCTION = """\
# Operators

The type is that of the input that carries the data; *hybrid* is float data with 8-bit or 4-bit weights.

| Mark | The operator |
|---|---|
| JIT | Is compiled, given constant shapes, axes and paddings |
| part | Is compiled with some options or shapes, and otherwise runs on its reference |
| ref | Runs on its NumPy reference, between the compiled parts |
| load | Is resolved when the model is loaded, as is any operator whose inputs are all constants |

`litejit inspect` gives the reason for each node of a model that is not compiled. A model with an operator that is not
listed is refused, with all such names in one message; you can [supply it in Python](api.md#custom-operators).
`python -m tools.operator_table` writes this page.
"""


def examples() -> dict[str, dict[str, list[Node]]]:
    """Valid nodes by operator and type: those of the test cases, and some for the operators that have none."""
    builder = Builder()
    image, state = builder.input((1, 4, 4, 8)), builder.variable((1, 4, 4, 8))
    builder.node(ops.AssignVariable(), [state, builder.apply(ops.ReadVariable(), state)], [])
    weights, bias = np.ones((8, 2, 2, 8), np.float32), np.ones(8, np.float32)
    builder.apply(ops.Convolution2DTransposeBias(stride_h=2, stride_w=2), image, weights, bias)
    found = defaultdict(lambda: defaultdict(list))
    for graph in builder.graph([]), *(specialize(case.module) for case in CASES.values()):
        for node in graph.nodes:
            hybrid = isinstance(node.op, ops.Weighted | ops.BatchMatmul) and node.op.hybrid(node)
            found[node.op.name][HYBRID if hybrid else node.input(node.op.data_input).dtype.name].append(node)
    return found


def retyped(nodes: list[Node], old: str, new: str) -> Iterator[Node]:
    """Those of the nodes that are still valid with every tensor of one type changed to another."""

    def convert(tensor: Tensor | None) -> Tensor | None:
        if tensor is None or tensor.dtype != old:
            return tensor
        return replace(tensor, dtype=np.dtype(new), data=None if tensor.data is None else tensor.data.astype(new))

    for node in nodes:
        changed = replace(node, inputs=tuple(map(convert, node.inputs)), outputs=tuple(map(convert, node.outputs)))
        with suppress(ValueError):
            changed.op.infer(changed)
            yield changed


def mark(operator: type[ops.Operator], kind: str, known: dict[str, list[Node]]) -> str:
    if not known[kind] and (kind == HYBRID or np.dtype(kind) not in operator.types):
        return ""
    if operator in AT_LOAD:
        return "load"
    nodes = known[kind] or [node for like in ("float32", "int8") for node in retyped(known[like], like, kind)]
    claimed = {lowering.refusal(node) is None for node in nodes if not node.op.late(node)}
    return "ref" if True not in claimed else "JIT" if False not in claimed else "part"


def page() -> str:
    found, kinds = examples(), (*TYPES, HYBRID)
    rows = [["Operator", *kinds], ["---"] * (1 + len(kinds))]
    for name, operator in sorted(ops.OPERATORS.items()):
        rows.append([name, *(mark(operator, kind, found[name]) for kind in kinds)])
    return INTRODUCTION + "\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
