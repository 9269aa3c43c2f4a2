"""A bucket's graph, made to give the results of any shorter lengths.

Each tensor lies in the corner of the bucket's, and what lies beyond is arbitrary. A node that mixes positions has its
inputs masked, or is told how many values count. The numbers for both are one more input of the graph, and so is each
constant that is computed from a shape.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from litejit import ops
from litejit.graph import Graph, Node, Shape, Tensor
from litejit.graph.frozen import frozen
from litejit.graph.graph import Extent
from litejit.graph.sizes import with_size
from litejit.ops.checks import require
from litejit.ops.fitting import Fit, Masking
from litejit.ops.weighted import Product
from litejit.passes.folding import fold_into_producers
from litejit.passes.lengths import Lengths, Rounding, Rule, Solution
from litejit.passes.nodes import reshape

_NO_FIT = Fit(())


@frozen
class Mask(ops.Operator):
    """y[i] = x[i - shift] along the axis where 0 <= i - shift < size, and `fill` elsewhere.

    Input 1 holds the size at `place`, and then the shift, which is at most `reach` either way.
    """

    name = "MASK"
    axis: int = 0
    fill: float = 0
    reach: int = 0
    place: int = 0


@frozen
class Counted(ops.Operator):
    """`inner` on only the first so many of the values that it combines. The last input has `Fit.counted` at `place`."""

    inner: ops.Operator
    place: int

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.inner.name

    def whole(self, node: Node) -> Node:
        """The node that combines all of the values."""
        return replace(node, op=self.inner, inputs=node.inputs[:-1])


class Placement(NamedTuple):
    """How one set of shapes runs on a bucket."""

    graph: Graph  # the bucket's
    extras: list[np.ndarray]  # its inputs after the caller's; like those, each goes in a corner
    inputs: tuple[Tensor, ...]  # the caller's, at their true shapes
    outputs: tuple[Tensor, ...]
    shapes: dict[int, Shape]  # of all the tensors that are made, by index


class Bucket:
    """A ValueError, here or from `place`, means that it cannot give exactly what the true shapes' own plan does."""

    def __init__(self, bucket: Graph, sample: Graph, rounding: Rounding) -> None:
        self.shapes = tuple(x.shape for x in bucket.inputs)
        self._lengths = lengths = Lengths(bucket, sample, rounding)
        self._fits = lengths.solve([x.shape for x in sample.inputs]).fits
        self._places: dict[Rule, int] = {}  # where each one's numbers begin
        count = 0
        for rule, fit in self._fits.items():
            self._places[rule] = count
            count += 2 * len(fit.masks) + len(fit.counted)
        sizes = dict.fromkeys(
            lengths.form(y)[axis] for y in (*bucket.inputs, *bucket.producers) for axis in lengths.open_axes(y)
        )
        self._sizes = {size: place for place, size in enumerate(sizes, count)}  # whose true values come last
        self._numbers = Tensor("lengths", np.dtype(np.int32), (count + len(sizes),))
        self._constants: dict[Hashable, tuple[Tensor, Tensor]] = {}  # each with the input that takes its place
        self._sources: dict[tuple[Rule, str], Tensor] = {}  # the indices of each gathering
        self._masked: dict[Hashable, Tensor] = {}
        self._nodes: list[Node] = []
        # Those that must be compiled: NumPy may round floats differently at each shape, and ours have no reference.
        self.compiled: list[Node] = []
        for node in bucket.nodes:
            first = len(self._nodes)
            if node in lengths.rules:
                self._rewrite(node, bucket)
                self.compiled += filter(_needs_kernel, self._nodes[first:])
            else:
                self._nodes.append(node)
        require(not any(y.variable for y in bucket.outputs), "an output is a variable")
        outputs = tuple(map(self._as_input, bucket.outputs))
        extras = self._numbers, *(x for _, x in self._constants.values()), *self._sources.values()
        self.graph = Graph(tuple(self._nodes), (*bucket.inputs, *extras), outputs)
        self._ends = bucket.inputs, bucket.outputs
        self._forms = {y.index: lengths.form(y) for y in bucket.producers}
        self._distinct = set(self._forms.values())

    def place(self, shapes: Sequence[Shape]) -> Placement:
        solution = self._lengths.solve(shapes)
        require(all(found <= size[0] for size, found in solution.sizes.items()), "a tensor outgrows the bucket")
        numbers = [number for rule in self._fits for number in self._numbers_of(rule, solution)]
        numbers += [solution.sizes[size] for size in self._sizes]
        extras = [np.array(numbers, np.int32), *(self._lengths.value(x, solution) for x, _ in self._constants.values())]
        extras += [getattr(solution.fits[rule], side).sources for rule, side in self._sources]
        found = {form: solution.shape(form) for form in self._distinct}
        made = {index: found[form] for index, form in self._forms.items()}
        inputs, outputs = (
            tuple([replace(x, shape=solution.shape(self._lengths.form(x)), data=None) for x in end])
            for end in self._ends
        )
        return Placement(self.graph, extras, inputs, outputs, made)

    def _numbers_of(self, rule: Rule, solution: Solution) -> list[int]:
        planned, fit, numbers = self._fits[rule], solution.fits[rule], list[int]()
        require(fit.masks.keys() <= planned.masks.keys(), "an input needs a mask that it did not in the sample")
        require(
            (fit.before is None, fit.after is None) == (not planned.before, not planned.after), "a gather has changed"
        )
        for (position, axis), expected in planned.masks.items():
            masking = fit.masks.get((position, axis)) or expected._replace(shift=0)
            require(masking[:-1] == expected[:-1] and abs(masking.shift) <= masking.reach, "a mask has changed")
            numbers += solution.shape(self._lengths.form(rule.node.input(position)))[axis], masking.shift
        return [*numbers, *fit.counted]

    def _rewrite(self, node: Node, bucket: Graph) -> None:
        rule, inputs = self._lengths.rules[node], {at: x for at, x in enumerate(node.inputs) if x}
        for position, x in inputs.items():
            if x in self._lengths.keys and position not in node.op.parameters:
                require(x.dtype.kind != "f" or self._rounds_alike(node, x, bucket), f"{node} treats constants apart")
                inputs[position] = self._as_input(x)
        fit, place = self._fits.get(rule, _NO_FIT), self._places.get(rule, 0)
        for (position, axis), masking in fit.masks.items():
            inputs[position] = self._mask(node, inputs[position], axis, masking, place)
            place += 2
        if fit.before:
            inputs[0] = self._gather(node, "before", inputs[0], replace(inputs[0], data=None, index=-1))
        operands = tuple(map(inputs.get, range(len(node.inputs))))
        new = replace(node, inputs=operands, extent=self._extent(node))
        if fit.counted:
            new = replace(new, op=Counted(node.op, place), inputs=(*operands, self._numbers))
        self._nodes.append(replace(new, outputs=(replace(node.output, index=-1),)) if fit.after else new)
        if fit.after:
            self._gather(node, "after", self._nodes[-1].output, node.output)

    def _gather(self, node: Node, side: str, x: Tensor, y: Tensor) -> Tensor:
        """`side` is the field of the node's `Fit` that says how."""
        rule = self._lengths.rules[node]
        axes = getattr(self._fits[rule], side).axes
        count = math.prod(x.shape[axes.start : axes.stop])
        sources = self._sources.setdefault((rule, side), Tensor("sources", np.dtype(np.int32), (count,)))
        merged = *x.shape[: axes.start], count, *x.shape[axes.stop :]
        given, taken = (replace(x, shape=merged, data=None, index=-1) for _ in range(2))
        self._nodes += [
            reshape(x, given, node.index),
            Node(ops.Gather(axis=axes.start), (given, sources), (taken,), node.index),
            reshape(taken, y, node.index),
        ]
        return y

    def _extent(self, node: Node) -> Extent | None:
        """Only products get one: they take most of the time, and no rewrite changes the order of their axes."""
        axes = self._lengths.open_axes(node.output)
        if not isinstance(node.op, Product) or not axes or axes[0] == len(node.output.shape) - 1:
            return None
        return Extent(axes[0], self._numbers, self._sizes[self._lengths.form(node.output)[axes[0]]])

    def _rounds_alike(self, node: Node, constant: Tensor, bucket: Graph) -> bool:
        """Whether a node gives the same floats if the constant is known only at run time."""
        if self._lengths.open_axes(constant):
            return not isinstance(node.op, Product)
        taken = (part for producer in fold_into_producers(bucket).nodes for part in producer.absorbed)
        return isinstance(node.op, ops.Arithmetic) and node not in taken

    def _as_input(self, tensor: Tensor) -> Tensor:
        if (key := self._lengths.keys.get(tensor)) is None:
            return tensor
        return self._constants.setdefault(key, (tensor, replace(tensor, data=None)))[1]

    def _mask(self, reader: Node, x: Tensor, axis: int, masking: Masking, place: int) -> Tensor:
        key = x, axis, repr(masking), place if masking.reach else None  # with no shift, readers can share one
        if key not in self._masked:
            y = replace(x, shape=with_size(x.shape, axis, masking.room or x.shape[axis]), data=None, index=-1)
            op, self._masked[key] = Mask(axis, masking.fill, masking.reach, place), y
            self._nodes.append(Node(op, (x, self._numbers), (y,), reader.index))
        return self._masked[key]


def _needs_kernel(node: Node) -> bool:
    return isinstance(node.op, Mask | Counted) or any(y.dtype.kind not in "biu" for y in node.outputs)
