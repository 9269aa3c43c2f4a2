"""Layer and RMS norms: finding them however they are spelled, and writing them in a form that suits the type."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from litejit import ops
from litejit.graph import Graph, Node, Tensor
from litejit.graph.frozen import frozen
from litejit.ops.dtypes import FLOAT32, INT32
from litejit.quant.editing import Editor

_MOST_NODES = 32  # in the spelling of one norm
_TOLERANCE = 1e-4
_ALGEBRAIC = ops.Arithmetic | ops.SquaredDifference | ops.Square | ops.Pow | ops.Neg | ops.Sqrt | ops.Rsqrt


@frozen
class Norm(ops.Operator):
    """d / sqrt(mean(d * d) + epsilon) along the last axis, where d is the input, less its mean if `centres`.

    It exists only between `recognize_norms` and `lower_norms`.
    """

    name = "NORM"
    centres: bool = False
    epsilon: float = 0

    def real(self, x: np.ndarray) -> np.ndarray:
        d = x - x.mean(-1, keepdims=True) if self.centres else x
        return d / np.sqrt((d * d).mean(-1, keepdims=True) + self.epsilon)


class _Match(NamedTuple):
    """The nodes compute gamma * norm(source) + beta, and only the last one's result is read by others."""

    nodes: list[Node]
    source: Tensor
    norm: Norm
    gamma: np.ndarray
    beta: np.ndarray


def recognize_norms(graph: Graph) -> Graph:
    """The graph with a `Norm`, a MUL and an ADD in place of the nodes that spell each norm."""
    matches: dict[Node, _Match] = {}
    for node in graph.nodes:
        if isinstance(node.op, ops.Rsqrt | ops.Sqrt):
            match = next((m for x in _sources(graph, node) for m in _matches(graph, x, node)), None)
            if match and matches.keys().isdisjoint(match.nodes):
                matches |= dict.fromkeys(match.nodes, match)
    editor = Editor(graph)
    for node in graph.nodes:
        if node not in matches:
            editor.nodes.append(node)
        elif node is (match := matches[node]).nodes[-1]:
            steps = [(ops.Mul(), match.gamma, 1), (ops.Add(), match.beta, 0)]
            steps = [step for step in steps if not np.allclose(step[1], step[2], rtol=0, atol=_TOLERANCE / 10)]
            results = [*(editor.like(node.output, name) for name in ("normal", "scaled")[: len(steps)]), node.output]
            editor.apply(match.norm, match.source, result=results[0])
            for (op, values, _), x, y in zip(steps, results, results[1:], strict=False):
                editor.apply(op, x, values, result=y)
    return editor.finish()


def _sources(graph: Graph, root: Node) -> list[Tensor]:
    """The tensors whose norm may be what takes this square root: the nearest wide ones before it, furthest first."""
    found, met = [], list(root.operands)
    for tensor in met:
        if (
            tensor.dtype == FLOAT32
            and tensor.shape
            and tensor.size == root.output.size * tensor.shape[-1] > root.output.size
        ):
            found.append(tensor)
        if len(found) < 3 and len(met) < _MOST_NODES and (node := graph.producers.get(tensor)) and _smooth(node):
            met += [x for x in dict.fromkeys(node.operands) if x not in met]
    return found[:0:-1]  # the nearest holds the squares


def _smooth(node: Node) -> bool:
    """Functions made of such nodes have no corners, so two that agree on random inputs are the same."""
    if isinstance(node.op, ops.Fused) and node.op.fused_activation_function:
        return False
    return isinstance(node.op, _ALGEBRAIC | ops.Sum | ops.Reshaping) and node.output.dtype == FLOAT32


def _matches(graph: Graph, x: Tensor, root: Node) -> Iterator[_Match]:
    """The norms of `x` that take this square root, longest first. They are told by what they give for random inputs."""
    known, region = {x}, list[Node]()
    for node in graph.nodes:
        if len(region) < _MOST_NODES and _smooth(node) and node.operands and known.issuperset(node.operands):
            known.add(node.output)
            region.append(node)
    if root not in region:
        return
    adder = graph.producers[root.input()]
    while isinstance(adder.op, ops.Reshaping):
        adder = graph.producers[adder.input()]
    added = [
        t.value for t in filter(None, adder.inputs) if isinstance(adder.op, ops.Add) and t.constant and t.size == 1
    ]
    epsilon = max(added[0].item(), 0) if added else 0
    sizes = enumerate((1, 3, 1, 2, 1, epsilon**0.5 or 0.01))
    probes = [size * (np.random.default_rng(at).standard_normal(x.shape, FLOAT32) + 1) for at, size in sizes]
    runs = [{x: probe} for probe in probes]
    for node in region:
        for values in runs:
            [values[node.output]] = ops.evaluate(node, [t and values.get(t, t.data) for t in node.inputs])
    for last in reversed(region):
        nodes = _ancestors(region, last)
        inner = [node.output for node in nodes[:-1]]
        private = all(y not in graph.outputs and set(nodes).issuperset(graph.consumers[y]) for y in inner)
        if private and root in nodes and last.output.shape == x.shape:
            for norm in Norm(True, epsilon), Norm(False, epsilon):
                if line := _fit_affine(norm.real(np.stack(probes)), np.stack([values[last.output] for values in runs])):
                    yield _Match(nodes, x, norm, *line)


def _ancestors(nodes: list[Node], last: Node) -> list[Node]:
    needed = {last.output}
    for node in reversed(nodes):
        if node.output in needed:
            needed.update(node.operands)
    return [node for node in nodes if node.output in needed]


def _fit_affine(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """The slope and the offset of each channel, if y = slope * x + offset.

    They come from each probe's first row, so that signatures of other lengths find the very same, and share weights.
    """
    x, y = (values.reshape(len(values), -1, values.shape[-1]) for values in (x, y))
    first_x, first_y = x[:, 0].astype(float), y[:, 0].astype(float)
    with np.errstate(all="ignore"):
        centred = first_x - first_x.mean(0)
        slope = (centred * first_y).sum(0) / (centred * centred).sum(0)
        offset = first_y.mean(0) - slope * first_x.mean(0)
        return (slope, offset) if np.abs(slope * x + offset - y).max() < _TOLERANCE * np.abs(y).max() else None


def lower_norms(graph: Graph, by_product: bool) -> Graph:
    """The graph in TFLite's operators.

    With `by_product`, a row's sum of squares is its product with itself. The squares are then summed in a wide
    accumulator; stored as a tensor of 8 bits, most of them would be zero.
    """
    editor = Editor(graph)
    for node in graph.nodes:
        if not isinstance(node.op, Norm):
            editor.nodes.append(node)
            continue
        x, y = node.input(), node.output
        last, width, name = np.array([len(x.shape) - 1], INT32), x.shape[-1], y.name
        if node.op.centres:
            mean = editor.apply(ops.Mean(keep_dims=True), x, last, result=f"{name}.mean")
            x = editor.apply(ops.Sub(), x, mean, result=editor.like(y, "centred"))
        if by_product:
            rows = editor.apply(ops.Reshape(), x, np.array([-1, 1, width], INT32), result=f"{name}.rows")
            columns = editor.apply(ops.Reshape(), x, np.array([-1, width, 1], INT32), result=f"{name}.columns")
            sums = editor.apply(ops.BatchMatmul(), rows, columns, result=f"{name}.products")
            sums = editor.restore_rows(sums, x, editor.like(y, "sums", shape=(*x.shape[:-1], 1), signature=None))
            variance = editor.apply(ops.Mul(), sums, np.array(1 / width), result=f"{name}.variance")
        else:
            squares = editor.apply(ops.Mul(), x, x, result=f"{name}.squares")
            variance = editor.apply(ops.Mean(keep_dims=True), squares, last, result=f"{name}.variance")
        floored = editor.apply(ops.Add(), variance, np.array(node.op.epsilon, float), result=f"{name}.floored")
        editor.apply(ops.Mul(), x, editor.apply(ops.Rsqrt(), floored, result=f"{name}.factor"), result=y)
    return editor.finish()


def uncentred(node: Node) -> Node:
    """A norm for inputs whose mean is known to be zero."""
    return replace(node, op=replace(node.op, centres=False))
