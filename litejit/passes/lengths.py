"""The true sizes of a bucket's tensors at any length, with no need to specialize the graph for that length.

The graph is specialized twice, for the bucket and for a sample of other lengths. An axis is open if its size differs
between the two, and axes with the same pair of sizes are taken to be equal at every length. Each node then either
carries its open axes through unchanged, which needs no more thought, or becomes a rule that is applied at each length
and that checks this assumption. Equal nodes, such as those of a transformer's layers, share one rule.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from litejit.graph import Graph, Node, Shape, Tensor
from litejit.ops.base import evaluate, with_shapes
from litejit.ops.checks import require
from litejit.ops.control import ControlFlow
from litejit.ops.creation import ShapeOf
from litejit.ops.fitting import Fit
from litejit.ops.joining import Joining
from litejit.ops.reshaping import Movement

Size = tuple[int, int]  # of an axis: in the bucket, and in the sample
Form = tuple[Size, ...]
Rounding = Callable[[Graph, Node, Sequence[int]], Callable[[Node], Hashable] | None]  # see `Backend.rounding`

_COMPARED = 16  # elements, up to which constants are told apart by value


@dataclass(eq=False)
class Rule:
    node: Node  # the first of those that it stands for
    carries: bool  # `axis_map` accounts for all of its open axes
    rounding: Callable[[Node], Hashable] | None
    rounds_as: Hashable  # what that gives for the bucket


class Solution(NamedTuple):
    """What is true at one set of lengths."""

    sizes: dict[Size, int]  # of the open axes
    values: dict[Hashable, np.ndarray]  # of the constants that are computed from shapes, by key
    fits: dict[Rule, Fit]

    def shape(self, form: Form) -> Shape:
        return tuple([self.sizes.get(size, size[0]) for size in form])

    def settle(self, form: Form, shape: Shape) -> None:
        """An open axis is never 1 long, at which it would broadcast or be squeezed away."""
        require(len(form) == len(shape), "a rank depends on the length")
        for size, found in zip(form, shape, strict=True):
            expected = size[0] if size[0] == size[1] else self.sizes.setdefault(size, max(found, 2))
            require(found == expected, "a size does not follow the length as it did in the sample")


class Lengths:
    """A ValueError, here or from `solve`, means that the bucket cannot stand in for the true shapes."""

    def __init__(self, bucket: Graph, sample: Graph, rounding: Rounding) -> None:
        require(not bucket.cut and not sample.cut, "a shape depends on values")
        require(len(bucket.trace) == len(sample.trace), "the nodes depend on the length")
        self._inputs = bucket.inputs
        self.forms: dict[Tensor, Form] = {}  # of the tensors that have an open axis, or are in `keys`
        self.keys: dict[Tensor, Hashable] = {}  # of the constants that are computed from open axes; equal if they are
        self.rules: dict[Node, Rule] = {}  # for each node that reads either kind
        self._lists: dict[Tensor, Form] = {}  # the elements of those constants that only list sizes
        self._add_forms(bucket.inputs, sample.inputs)
        known: dict[Hashable, Rule] = {}
        for node, other in zip(bucket.trace, sample.trace, strict=True):
            require(node.op == other.op and not node.op.stateful(node), f"{node} has state")
            require(not isinstance(node.op, ControlFlow), f"{node} runs other graphs")
            folded = node.output.constant
            require(folded == other.output.constant and (folded or node.operands), f"{node} is too large to fold")
            if self.forms.keys().isdisjoint(node.inputs):
                continue
            if folded and self._lists_sizes(node):
                self._add_sizes(node.outputs, other.outputs)
                continue
            self._add_forms(node.outputs, other.outputs, folded)
            key = node.op, tuple(map(self._key, node.inputs)), tuple(map(self._key, node.outputs))
            measure = None if folded else rounding(bucket, node, self.open_axes(node.input()))
            if key not in known:
                known[key] = Rule(node, self._carries(node), measure, measure and measure(node))
            rule = self.rules[node] = known[key]
            if folded:
                self.keys.update({y: (rule, position) for position, y in enumerate(node.outputs)})
        self._applied = [
            rule for rule in known.values() if rule.rounding or not rule.carries or rule.node.output.constant
        ]

    def solve(self, shapes: Sequence[Shape]) -> Solution:
        solution = Solution({}, {}, {})
        for tensor, shape in zip(self._inputs, shapes, strict=True):
            solution.settle(self.form(tensor), shape)
        for rule in self._applied:
            bucket = rule.node
            node = Node(bucket.op, tuple([self._at(x, solution) for x in bucket.inputs]), bucket.outputs)
            if bucket.output.constant:
                self._fold(rule, node, solution)
                continue
            if not rule.carries:
                fit = bucket.op.fit(node, bucket)
                if fit is None:
                    raise ValueError(f"{bucket} cannot run on padded tensors")
                solution.fits[rule] = fit
                solution.settle(self.form(bucket.output), fit.shape)
            if rule.rounding:
                node = with_shapes(node, [solution.shape(self.form(y)) for y in bucket.outputs])
                require(rule.rounding(node) == rule.rounds_as, "floats would be rounded differently")
        return solution

    def form(self, tensor: Tensor) -> Form:
        return self.forms.get(tensor) or tuple(zip(tensor.shape, tensor.shape, strict=True))

    def value(self, tensor: Tensor, solution: Solution) -> np.ndarray:
        """Of a constant that is in `keys`."""
        if tensor in self._lists:
            return np.array(solution.shape(self._lists[tensor]), tensor.dtype).reshape(tensor.shape)
        return solution.values[self.keys[tensor]]

    def open_axes(self, tensor: Tensor) -> list[int]:
        return [axis for axis, size in enumerate(self.forms.get(tensor, ())) if size[0] != size[1]]

    def _add_forms(self, tensors: Sequence[Tensor], samples: Sequence[Tensor], always: bool = False) -> None:
        for tensor, sample in zip(tensors, samples, strict=True):
            if always or tensor.shape != sample.shape:
                self.forms[tensor] = form = tuple(zip(tensor.shape, sample.shape, strict=True))
                require(all(a == b or min(a, b) > 1 for a, b in form), f"an open axis of {tensor!r} is too short")

    def _lists_sizes(self, node: Node) -> bool:
        """Whether it is a SHAPE, or only moves the elements of shapes and of the file's constants."""
        if isinstance(node.op, ShapeOf):
            return True
        data = range(len(node.inputs)) if isinstance(node.op, Joining) else [node.op.data_input]
        moved = (at in data and x in self._lists for at, x in enumerate(node.inputs) if x in self.forms)
        return isinstance(node.op, Movement) and all(moved) and node.output.size <= _COMPARED

    def _add_sizes(self, tensors: Sequence[Tensor], samples: Sequence[Tensor]) -> None:
        """Such a constant needs no rule, since its elements are known by their pairs of values."""
        for tensor, sample in zip(tensors, samples, strict=True):
            sizes = tuple(zip(tensor.value.ravel().tolist(), sample.value.ravel().tolist(), strict=True))
            if any(a != b for a, b in sizes):
                self._add_forms([tensor], [sample], always=True)
                self._lists[tensor], self.keys[tensor] = sizes, (tensor.dtype, tensor.shape, sizes)

    def _key(self, tensor: Tensor | None) -> Hashable:
        """All that a rule may ask of it."""
        if tensor is None or tensor in self.keys:
            return tensor and self.keys[tensor]
        if tensor.constant and tensor not in self.forms:
            small = tensor.size <= _COMPARED and not tensor.quantization and not tensor.dtype.hasobject
            return (tensor.dtype, tensor.shape, tensor.value.tobytes()) if small else tensor
        return self.form(tensor), tensor.dtype, tensor.quantization

    def _carries(self, node: Node) -> bool:
        if any(node.optional(position) in self.keys for position in node.op.parameters):
            return False
        mapping, given = node.op.axis_map(node), [(at, x) for at, x in enumerate(node.inputs) if x]
        carried = {(mapping.get((at, axis)), self.forms[x][axis]) for at, x in given for axis in self.open_axes(x)}
        return all({(axis, self.forms[y][axis]) for axis in self.open_axes(y)} == carried for y in node.outputs)

    def _at(self, tensor: Tensor | None, solution: Solution) -> Tensor | None:
        """The tensor at its true shape, with its open axes marked."""
        if tensor is None or (form := self.forms.get(tensor)) is None:
            return tensor
        signature = tuple([a if a == b else -1 for a, b in form])
        data = self.value(tensor, solution) if tensor in self.keys else None
        return Tensor(tensor.name, tensor.dtype, solution.shape(form), tensor.quantization, data, signature=signature)

    def _fold(self, rule: Rule, node: Node, solution: Solution) -> None:
        """Compute the true values of a node's constants."""
        outputs = rule.node.outputs
        if not rule.carries:
            node = with_shapes(node, node.op.infer(node))
            for y, sized in zip(outputs, node.outputs, strict=True):
                solution.settle(self.forms[y], sized.shape)
                require(sized.size <= math.prod(map(max, self.forms[y])), "a constant outgrows the bucket")
        elif any(map(self.open_axes, outputs)):
            node = with_shapes(node, [solution.shape(self.forms[y]) for y in outputs])
        arrays = evaluate(node, [x and x.data for x in node.inputs])
        solution.values.update(zip((self.keys[y] for y in outputs), arrays, strict=True))
