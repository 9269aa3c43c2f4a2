"""Layer norm and RMS norm of float32 along the last axis, in the forms that converters write, become one node."""

from __future__ import annotations

import math

import numpy as np

from litejit.graph import Graph, Node, Tensor
from litejit.graph.frozen import frozen
from litejit.ops import Add, Div, Maximum, Mean, Mul, Pow, Relu, Rsqrt, Sqrt, Square, SquaredDifference, Sub, Sum
from litejit.ops.dtypes import FLOAT32
from litejit.passes.matching import Fusion, Match, Pattern, matches, sole_reader, substitute


def _average(name: str, x: Pattern) -> list[Pattern]:
    """A MEAN, or a SUM and a constant."""
    total = (f"{name} total", Sum, x)
    return [(name, Mean, x), (name, Mul, total, f"{name} share"), (name, Div, total, f"{name} count")]


def _squares(name: str, x: Pattern) -> list[Pattern]:
    return [(name, Mul, x, x), (name, Square, x), (name, Pow, x, "two")]


def _norms(x: Pattern, variances: list[Pattern]) -> tuple[Pattern, list[Pattern], Pattern]:
    """The inverse root of a variance, the ways to divide `x` by that root, and the way that takes in gamma first."""
    spread = ("Spread", Add, variances, "epsilon")
    inverse = ("Inverse", Rsqrt, spread)
    normal: list[Pattern] = [("normal", Mul, x, inverse), ("normal", Div, x, ("Root", Sqrt, spread))]
    return inverse, normal, ("weighted", Mul, x, ("gain", Mul, inverse, "gamma"))


# A capital marks a tensor with one value for each row. Constants aside, the others have the size of x.
_CONSTANTS = ("epsilon", "gamma", "beta", "zero", "two", "share", "count")  # by the last word of a name
_MEAN = _average("Mean", "x")
_CENTRED = ("centred", Sub, "x", _MEAN)
_VARIANCE = _average("Variance", [("squares", SquaredDifference, "x", _MEAN), *_squares("squares", _CENTRED)])
_CORRECTED = ("Corrected+", Sub, _VARIANCE, _squares("Error", _average("Drift", _CENTRED)))  # Keras 3: the error is 0
_MOMENTS = ("Moments+", Sub, _average("Power", _squares("squares", "x")), _squares("Square", _MEAN))  # Flax
_HELD = [("Held", Maximum, _MOMENTS, "zero"), ("Held", Maximum, "zero", _MOMENTS), ("Held", Relu, _MOMENTS)]
_INVERSE, _LAYER, _LAYER_GAIN = _norms(_CENTRED, [*_VARIANCE, _CORRECTED, _MOMENTS, *_HELD])
_, _RMS, _RMS_GAIN = _norms(
    "x", [*_average("Variance", _squares("squares", "x")), ("Total", Sum, _squares("squares", "x"))]
)
_PYTORCH = ("normal", Add, ("scaled", Mul, "x", _INVERSE), ("Offset", Sub, "zero", ("Shift", Mul, _INVERSE, _MEAN)))
_GAIN = ("gain", Mul, _INVERSE, "gamma")
_KERAS = ("y", Add, ("scaled", Mul, "x", _GAIN), ("offset", Sub, "beta", ("shift", Mul, _MEAN, _GAIN)))
_NORMAL = [_PYTORCH, *_LAYER, *_RMS]
_WEIGHTED = [("weighted", Mul, _NORMAL, "gamma"), _LAYER_GAIN, _RMS_GAIN]
PATTERN: Pattern = [_KERAS, ("y", Add, _WEIGHTED, "beta"), *_WEIGHTED, *_NORMAL]


@frozen(eq=False, kw_only=True)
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
    share = 1 if "Total" in found else _share(found, "Variance", channels)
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
        if name.rpartition(" ")[2] in _CONSTANTS:
            by_channel = name in ("gamma", "beta") and tensor.size == channels and tensor.shape[-1] == channels
            if not tensor.constant or not (tensor.size == 1 or by_channel):
                return False
            continue
        size = rows if name[0].isupper() else y.size
        if tensor.size != size or (name != "x" and not _works_by_row(graph.producers[tensor], y)):
            return False
    if any(found[name].value.item() != value for name, value in (("zero", 0), ("two", 2)) if name in found):
        return False
    if not all(
        math.isclose(_share(found, name, channels) * channels, 1, rel_tol=1e-6) for name in ("Mean", "Power", "Drift")
    ):
        return False
    # A norm that others read too is better made once, and weighted afterwards.
    return all(found[name] is y or sole_reader(graph, found[name]) for name in ("normal", "weighted") if name in found)


def _share(found: Match, name: str, channels: int) -> float:
    """What an `_average` multiplies its sum by."""
    if count := found.get(f"{name} count"):
        return 1 / count.value.item() if count.value.item() else math.inf
    return share.value.item() if (share := found.get(f"{name} share")) else 1 / channels


def _works_by_row(node: Node, y: Tensor) -> bool:
    channels = y.shape[-1]
    if isinstance(node.op, Sum):
        x = node.input()
        return node.operands == [x] and x.shape[-1] == channels and len(x.shape) - 1 in node.op.axes(node)
    if node.output.size < y.size:
        return True
    widths = [((x.shape or (1,))[-1], channels if x.size == y.size else 1) for x in (*node.operands, node.output)]
    return all(width == wanted for width, wanted in widths)
