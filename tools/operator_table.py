"""Write docs/operators.md from the operators' declarations and from what the delegate claims of the test cases.

Run it from the project's root as `python -m tools.operator_table`.
"""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path

import numpy as np

from litejit import ops
from litejit.delegate import partition
from litejit.delegate.kernels import RULES
from litejit.graph import Node
from tests.cases import CASES

PAGE = Path(__file__).parents[1] / "docs/operators.md"
TYPES = ("float32", "float16", "uint8", "int8", "int16", "int32", "int64", "bool")
HYBRID = "hybrid"
AT_LOAD = (ops.CallOnce, ops.Densify, ops.Rank, ops.ShapeOf, ops.VarHandle)

INTRODUCTION = """\
# Operators

The type is that of the input that carries the data; *hybrid* is float data with 8-bit or 4-bit weights.

| Mark | The operator |
|---|---|
| JIT | Is compiled |
| part | Is compiled with some options or shapes, and otherwise runs on its reference |
| ref | Runs on its NumPy reference, between the compiled parts |
| load | Is resolved when the model is loaded, as is any operator whose inputs are all constants |

`litejit inspect` gives the reason for each node of a model that is not compiled. A model with an operator that is not
listed is refused, with all such names in one message; you can [supply it in Python](api.md#custom-operators).
`python -m tools.operator_table` writes this page.
"""


def column(node: Node) -> str:
    if isinstance(node.op, ops.Weighted) and node.op.hybrid(node):
        return HYBRID
    return node.input(node.op.data_input).dtype.name


def claims() -> dict[tuple[str, str], set[bool]]:
    """Whether the delegate took the cases of each operator and type."""
    found = defaultdict(set)
    for case in CASES.values():
        for node in ops.specialize(case.module).nodes:
            found[node.op.name, column(node)].add(partition.refusal(node) is None)
    return found


def mark(operator: type[ops.Operator], kind: str, claimed: set[bool]) -> str:
    if not claimed and (kind == HYBRID or np.dtype(kind) not in operator.types):
        return ""
    if operator in AT_LOAD:
        return "load"
    return "ref" if True not in claimed else "JIT" if False not in claimed else "part"


def page() -> str:
    found, kinds = claims(), (*TYPES, HYBRID)
    rows = [["Operator", *kinds], ["---"] * (1 + len(kinds))]
    for name, operator in sorted(ops.OPERATORS.items()):
        rows.append([name, *(mark(operator, kind, found[name, kind]) for kind in kinds)])
    return INTRODUCTION + "\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
