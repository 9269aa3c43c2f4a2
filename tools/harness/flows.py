"""Building modules with control flow from Python functions."""

import numpy as np

from litejit import ops
from litejit.format import Builder
from litejit.graph import RESOURCE, Module, Tensor


class Flow(Builder):
    """Each function that stands for a graph takes that graph's own `Flow`, and then its inputs."""

    def __init__(self, graphs=None):
        super().__init__()
        self._graphs = [None] if graphs is None else graphs

    def module(self, outputs):
        return Module((self.graph(outputs), *self._graphs[1:]))

    def loop(self, condition, body, *values):
        values = self._operands(values)
        return self.node(ops.While(self._call(condition, values), self._call(body, values)), values, _like(values))

    def repeat(self, turns, body, *values):
        """The body takes the counter and the values, and gives the new values."""
        limit = np.int32(turns)
        return self.loop(
            lambda f, i, *_: f.less(i, limit), lambda f, i, *xs: [f.add(i, 1), *body(f, i, *xs)], np.int32(0), *values
        )[1:]

    def branch(self, condition, then, otherwise, *values):
        values = self._operands(values)
        op = ops.If(self._call(then, values), self._call(otherwise, values))
        return self.node(op, [condition, *values], _like(self._graphs[-1].outputs))

    def add(self, a, b):
        return self.apply(ops.Add(), a, a.dtype.type(b) if isinstance(b, int) else b)

    def less(self, a, b):
        return self.apply(ops.Less(), a, b, dtype=bool)

    def indices(self, *values):
        return self.apply(
            ops.Pack(values_count=len(values)), *(np.int32(x) if isinstance(x, int) else x for x in values)
        )

    def handle(self, name):
        return self.apply(ops.VarHandle(shared_name=name), dtype=RESOURCE)

    def read(self, name, like):
        return self.apply(ops.ReadVariable(), self.handle(name), dtype=like.dtype, shape=like.shape)

    def assign(self, name, value):
        self.node(ops.AssignVariable(), [self.handle(name), value], [], infer=False)

    def set_item(self, x, i, item, axis=0, removed=1):
        """As the converter writes it: what comes before, the item, and what comes after."""
        rank = len(x.shape)
        counts = self.indices(*(i if at == axis else -1 for at in range(rank)))
        starts = self.indices(*(self.add(i, removed) if at == axis else 0 for at in range(rank)))
        open_shape = [Tensor("", x.dtype, (1,) * rank, x.quantization, signature=(-1,) * rank)]
        (before,) = self.node(ops.Slice(), [x, np.int32([0] * rank), counts], open_shape)
        (after,) = self.node(ops.Slice(), [x, starts, np.int32([-1] * rank)], open_shape)
        return self.apply(ops.Concatenation(axis=axis), before, item, after, shape=x.shape)

    def _call(self, function, values):
        inner = Flow(self._graphs)
        outputs = function(inner, *(inner.input(x.shape, x.dtype, x.quantization) for x in values))
        self._graphs.append(inner.graph(outputs))
        return len(self._graphs) - 1


def _like(tensors):
    return [Tensor("", x.dtype, x.shape, x.quantization) for x in tensors]
