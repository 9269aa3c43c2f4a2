"""Layer norm and RMS norm of float32 along the last axis, in the forms that converters write, become one node."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from litejit.graph import Graph, Node, Tensor
from litejit.ops import Add, Div, Mean, Mul, Pow, Rsqrt, Sqrt, Square, SquaredDifference, Sub, Sum
from litejit.ops.dtypes import FLOAT32
from litejit.passes.matching import Fusion, Match, Pattern, matches, sole_reader, substitute


def _norms(x: Pattern, squares: list[Pattern]) -> tuple[Pattern, list[Pattern]]:
    """The inverse root of the mean of the squares, and the ways to divide `x` by that root."""
    total = ("Total", Sum, squares)
    spread = ("Spread", Add, [("Variance", Mean, squares), ("Variance", Mul, total, "share"), total], "epsilon")
    inverse = ("Inverse", Rsqrt, spread)
    return inverse, [("normal", Mul, x, inverse), ("normal", Div, x, ("Root", Sqrt, spread))]


def _squares(x: Pattern) -> list[Pattern]:
    return [("squares", Mul, x, x), ("squares", Square, x), ("squares", Pow, x, "two")]


# A capital marks a tensor with one value for each row. `_CONSTANTS` aside, the others have the size of x.
_CONSTANTS = {"epsilon": None, "gamma": None, "beta": None, "share": None, "zero": 0, "two": 2}  # and any fixed values
_MEAN = ("Mean", Mean, "x")
_CENTRED = ("centred", Sub, "x", _MEAN)
_INVERSE, _LAYER_NORMS = _norms(_CENTRED, [("squares", SquaredDifference, "x", _MEAN), *_squares(_CENTRED)])
_PYTORCH = ("normal", Add, ("scaled", Mul, "x", _INVERSE), ("Offset", Sub, "zero", ("Shift", Mul, _INVERSE, _MEAN)))
_GAIN = ("gain", Mul, _INVERSE, "gamma")
_KERAS = ("y", Add, ("scaled", Mul, "x", _GAIN), ("offset", Sub, "beta", ("shift", Mul, _MEAN, _GAIN)))
_NORMAL = [_PYTORCH, *_LAYER_NORMS, *_norms("x", _squares("x"))[1]]
_WEIGHTED = ("weighted", Mul, _NORMAL, "gamma")
PATTERN: Pattern = [_KERAS, ("y", Add, _WEIGHTED, "beta"), _WEIGHTED, *_NORMAL]


@dataclass(frozen=True, eq=False, kw_only=True)
class RowNorm(Fusion):
    """(x - mean) / sqrt(share * sum of (x - mean)^2 + epsilon) * gamma + beta, along the last axis of its output."""

    name = "ROW_NORM"
    centred: bool  # if not, the mean counts as 0
    share: float
    epsilon: float
    affine: np.ndarray | None  # gamma and beta, as [2, channels]


def find_norm(graph: Graph, node: Node) -> list[Node] | None:
    """The match whose result `node` makes."""
    if not isinstance(node.op, Add | Mul | Div) or node.output.dtype != FLOAT32 or not node.output.shape:
        return None
    channels = node.output.shape[-1]
    found = next(
        (found for found in matches(graph, PATTERN, node.output, {}) if _fits(graph, found, node.output)), None
    )
    if found is None:
        return None
    parts = (found[name].value.ravel() if name in found else value for name, value in (("gamma", 1), ("beta", 0)))
    affine = np.array([np.broadcast_to(part, channels) for part in parts], FLOAT32) if "gamma" in found else None
    share = found["share"].value.item() if "share" in found else 1 if "Total" in found else 1 / channels
    op = RowNorm(centred="Mean" in found, share=share, epsilon=found["epsilon"].value.item(), affine=affine)
    return [Node(op, (found["x"],), node.outputs)]


def in_norms(graph: Graph) -> set[Node]:
    """The nodes that matches take the place of."""
    return {part for node in substitute(graph, find_norm, lambda node: None).nodes for part in node.absorbed}


def _fits(graph: Graph, found: Match, y: Tensor) -> bool:
    """A match sees through reshapes, so this checks that each row meets its own statistics."""
    channels = y.shape[-1]
    rows = y.size // channels
    if channels == 1 or found["x"].constant or any(tensor.dtype != FLOAT32 for tensor in found.values()):
        return False
    for name, tensor in found.items():
        if name in _CONSTANTS:
            by_channel = name in ("gamma", "beta") and tensor.size == channels and tensor.shape[-1] == channels
            if not tensor.constant or not (tensor.size == 1 or by_channel):
                return False
            if _CONSTANTS[name] is not None and tensor.value.item() != _CONSTANTS[name]:
                return False
            continue
        size = rows if name[0].isupper() else y.size
        if tensor.size != size or (name != "x" and not _works_by_row(graph.producers[tensor], y)):
            return False
    # A norm that others read too is better made once, and weighted afterwards.
    return all(found[name] is y or sole_reader(graph, found[name]) for name in ("normal", "weighted") if name in found)


def _works_by_row(node: Node, y: Tensor) -> bool:
    channels = y.shape[-1]
    if isinstance(node.op, Sum):
        x = node.input()
        return node.operands == [x] and x.shape[-1] == channels and len(x.shape) - 1 in node.op.axes(node)
    if node.output.size < y.size:
        return True
    widths = [((x.shape or (1,))[-1], channels if x.size == y.size else 1) for x in (*node.operands, node.output)]
    return all(width == wanted for width, wanted in widths)
