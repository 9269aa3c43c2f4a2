"""Small graphs of elementwise operators, and what the delegate makes of them."""

import numpy as np

from litejit.codegen.isa import ISAS
from litejit.delegate.cpu import compiler
from litejit.format import Builder
from litejit.graph import Quantization
from tests.delegate import harness


def single(op, *shapes, dtype="float32", scales=None):
    """`scales` holds a (scale, zero point) for each input and for the output."""
    builder = Builder()
    if scales is None and dtype in ("int8", "uint8"):
        scales = [(0.031, 100), (0.047, 121), (0.059, 93)][-len(shapes) - 1 :]
    *sources, result = [Quantization.of(*pair) for pair in scales] if scales else [None] * (len(shapes) + 1)
    inputs = [builder.input(shape, dtype, source) for shape, source in zip(shapes, sources, strict=True)]
    return builder.graph(builder.apply(op, *inputs, quantization=result))


def kernels(graph, isa, threads=1):
    return list(compiler.plan(harness.specialize(graph), isa, threads, "float32")[1].kernels)


def labels(graph, isa=ISAS["avx2"]):
    return [step.label for step in compiler.plan(harness.specialize(graph), isa, 1, "float32")[0]]


def formulas(graph, isa):
    """The names of the formulas in the graph's one kernel, changes of signedness aside."""
    (kernel,) = kernels(graph, isa)
    return [
        name
        for instruction in kernel.expression.instructions
        if (name := type(instruction.formula).__name__) != "Restore"
    ]


def every_pair(dtype):
    values = np.arange(256, dtype=np.uint8).view(dtype)
    return [np.repeat(values, 256), np.tile(values, 256)]
