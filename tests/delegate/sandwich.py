"""Running one operator between others, where it meets the arena's storage and is cut into bands of single rows."""

from unittest import mock

import numpy as np

from litejit import ops
from litejit.delegate.cpu import bands, chains
from litejit.delegate.cpu.kernels.movement import step
from litejit.graph import Tensor
from tests.cases.case import Maker
from tests.delegate import harness


def check(isa, op, shapes, dtype, *constants, outputs=1, output_type=None, values=None):
    """Check `op` on inputs of these shapes, then constants: once reading the arena, and once writing it."""
    for reads in True, False:
        maker = Maker(0)
        builder, quantization = maker.builder, maker.quantization(dtype)

        arrays = values or [maker.values(shape, dtype) for shape in shapes]
        inputs = [builder.input(shape, dtype, quantization) for shape in shapes]
        pattern = Tensor("", np.dtype(output_type or dtype), (), None if output_type else quantization)
        if isinstance(op, ops.Softmax | ops.LogSoftmax | ops.L2Normalization) and quantization:
            pattern = Tensor("", pattern.dtype, (), op.output_quantization(pattern.dtype, pattern.dtype))
        operands = [_copy(builder, x) for x in inputs] if reads else inputs
        results = builder.node(op, [*operands, *map(np.int32, constants)], [pattern] * outputs)
        graph = builder.graph(results if reads else [_copy(builder, y) for y in results])
        with (
            mock.patch.object(bands, "BAND_SHARE", 0),
            mock.patch.object(chains, "SPILLED_BYTE", 100),
            mock.patch.object(step, "LEAST_ROW", 1 if dtype == "float32" else 64),
        ):
            harness.check(graph, isa, arrays, threads=1 if reads else 3, tolerance=2e-3 if dtype == "float16" else 1e-5)


def _copy(builder, tensor):
    return builder.apply(ops.Tile(), tensor, np.ones(len(tensor.shape), np.int32))
