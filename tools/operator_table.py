"""Renew the table that ends docs/operators.md, from the operators' declarations and what is compiled of the test cases.

Run it from the project's root as `python -m tools.operator_table`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from litejit import format, ops
from litejit.delegate.cpu import lowering
from litejit.graph import STRING, Module, Node, is_8_bit
from litejit.ops.dtypes import FIXED_SIZE, FLOAT32
from litejit.passes.bounds import bound_sizes
from litejit.passes.specialize import specialize
from litejit.quant.editing import substitute
from tests.cases import CASES, stablehlo
from tests.format import seeds

PAGE = Path(__file__).parents[1] / "docs/operators.md"
HEADING = "| Operator | float32 |"
TYPES = ("float32", "float16", "uint8", "int8", "int16", "int32", "int64", "bool")
HYBRID = "hybrid"
# The page describes these in words, since what becomes of them does not depend on a type.
UNTYPED = {
    *("CALL_ONCE", "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE", "DENSIFY", "RANK", "SHAPE"),
    *("IF", "WHILE", "STABLEHLO_CASE", "STABLEHLO_COMPOSITE"),
    *("HASHTABLE", "HASHTABLE_FIND", "HASHTABLE_IMPORT", "HASHTABLE_SIZE"),
}


def kind(node: Node) -> str:
    data = node.optional(node.op.data_input) or node.output
    weights = (tensor for tensor in node.inputs if tensor and tensor.quantization and is_8_bit(tensor))
    return HYBRID if data.dtype == FLOAT32 and any(weights) else data.dtype.name


def examples() -> dict[str, dict[str, list[Module]]]:
    """Valid models of one node, without empty tensors, by operator and kind."""
    files = seeds.models()["upsampling"], *(file for file, _ in stablehlo.modules().values())
    found: dict[str, dict[str, list[Module]]] = defaultdict(lambda: defaultdict(list))
    for module in *(case.module for case in CASES.values()), *map(format.read, files):
        if all(tensor.size for tensor in module.main.tensors):
            node = module.main.nodes[0]
            found[node.op.name][kind(node)].append(module)
    return found


def retyped(module: Module, old: str, new: str) -> Module:
    """The main graph with every tensor of one type changed to another."""
    with np.errstate(all="ignore"):
        tensors = {
            x: replace(x, dtype=np.dtype(new), data=None if x.data is None else x.data.astype(new))
            for x in module.main.tensors
            if x.dtype == old
        }
    main = substitute(module.main, tensors)
    return replace(module, graphs=(main, *module.graphs[1:]))


def verdicts(modules: list[Module]) -> Iterator[bool]:
    """For each model that is valid and leaves work for run time, whether all of that is compiled."""
    for module in modules:
        with suppress(ValueError):
            graph = bound_sizes(specialize(module), lowering.refusal)
            if graph.nodes:
                yield all(lowering.refusal(node) is None for node in graph.nodes)


def mark(operator: type[ops.Operator], wanted: str, known: dict[str, list[Module]]) -> str:
    if not known[wanted] and (wanted == HYBRID or np.dtype(wanted) not in operator.types):
        return ""
    modules = known[wanted] or [retyped(like, old, wanted) for old in ("float32", "int8") for like in known[old][:8]]
    compiled = set(verdicts(modules))
    return "ref" if True not in compiled else "JIT" if False not in compiled else "part"


def other_types(operator: type[ops.Operator]) -> str:
    others = [dtype for dtype in operator.types if dtype.name not in TYPES and dtype != STRING]
    names = ["all numbers"] if set(FIXED_SIZE) <= set(operator.types) else sorted({dtype.name for dtype in others})
    return ", ".join(names + ["string"] * (STRING in operator.types))


def page() -> str:
    found, kinds = examples(), (*TYPES, HYBRID)
    rows = [["Operator", *kinds, "Other types"], ["---"] * (2 + len(kinds))]
    for name in sorted(ops.OPERATORS.keys() - UNTYPED, key=str.upper):
        operator = ops.OPERATORS[name]
        rows.append([name, *(mark(operator, wanted, found[name]) for wanted in kinds), other_types(operator)])
    text = PAGE.read_text(encoding="utf-8").partition(HEADING)[0]
    return text + "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
