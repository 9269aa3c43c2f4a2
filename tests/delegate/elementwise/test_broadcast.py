import itertools
import math

import numpy as np
import pytest

from litejit import ops
from litejit.codegen import isa as isas
from litejit.delegate.common.broadcast import Broadcasting, positions
from litejit.delegate.cpu import compiler
from litejit.delegate.cpu.kernels.elementwise.loops import BroadcastLoop, FlatLoop
from litejit.format import Builder
from tests.delegate import harness
from tests.delegate.elementwise.chains import kernels, single

BEST = isas.runnable()[-1]
OPERATORS = [ops.Add(), ops.Sub(), ops.Mul(), ops.Div(), ops.Minimum(), ops.Maximum(), ops.SquaredDifference()]
SHAPES = {
    "three channels": ((1, 37, 41, 3), (3,)),
    "one value for three channels": ((1, 37, 41, 1), (1, 37, 41, 3)),
    "channels end inside a vector": ((2, 5, 7, 72), (2, 1, 1, 72)),
    "channels longer than any tile": ((1, 1, 1, 961), (1, 3, 3, 961)),
    "an outer product": ((67, 1), (1, 19)),
    "less than one vector": ((2, 1), (1, 3)),
    "an input wraps inside a vector": ((5, 3, 7, 2), (5, 1, 7, 1)),
    "rank 12": ((2, 1) * 6, (1, 3) * 6),
}


def _patterns(rank, side=8):
    """Each axis is whole in both operands, or broadcast in the second."""
    return [((side,) * rank, shape) for shape in itertools.product((side, 1), repeat=rank)]


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("rank", range(1, 6))
def test_every_pattern_gets_one_kernel_of_full_vectors(rank, dtype):
    for number, shapes in enumerate(_patterns(rank)):
        graph = single(ops.Sub(), *shapes[:: (-1) ** number.bit_count()], dtype=dtype)
        harness.check(graph, BEST, threads=1)
        (kernel,) = kernels(graph, BEST)
        assert kernel.lanes * np.dtype(dtype).itemsize == BEST.vector_size
        if math.prod(shapes[1]) in (1, 8**rank):
            assert type(kernel) is FlatLoop
        else:
            assert type(kernel) is BroadcastLoop
            assert math.prod(kernel.tile) % kernel.lanes == 0


@pytest.mark.parametrize("rank", range(1, 6))
def test_layout_of_every_pattern_with_either_operand_broadcast(rank):
    output = (2, 3, 4, 3, 2)[:rank]
    for roles in itertools.product(range(3), repeat=rank):
        shapes = [tuple(1 if role == own else size for role, size in zip(roles, output, strict=True)) for own in (0, 1)]
        broadcasting = Broadcasting.of(output, shapes)
        for shape, pattern in zip(shapes, broadcasting.patterns, strict=True):
            wanted = np.broadcast_to(np.arange(math.prod(shape)).reshape(shape), output)
            assert positions(broadcasting.sizes, pattern).tolist() == wanted.ravel().tolist()


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
@pytest.mark.parametrize("shapes", SHAPES.values(), ids=SHAPES)
def test_awkward_shapes(shapes, dtype, isa):
    harness.check(single(ops.Sub() if dtype == "float32" else ops.Maximum(), *shapes, dtype=dtype), isa)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
@pytest.mark.parametrize("op", OPERATORS, ids=lambda op: op.name)
def test_each_operator_with_both_operands_broadcast(op, dtype):
    harness.check(single(op, (1, 8, 1, 8), (3, 1, 8, 1), dtype=dtype), BEST, threads=1, tolerance=0)


@pytest.mark.parametrize("gate", [(3, 1, 1, 24), (3, 61, 1, 1), (1, 1, 47, 1), (3, 61, 47, 1)], ids=str)
def test_steps_run_together_in_bands_of_image_rows(gate, isa):
    builder = Builder()
    x = builder.apply(ops.Abs(), builder.input((3, 61, 47, 24)))
    gated = builder.apply(ops.Mul(), x, builder.apply(ops.Neg(), builder.input(gate)))
    summed = builder.apply(ops.Add(), builder.apply(ops.Square(), gated), builder.apply(ops.Sub(), gated, x))
    graph = builder.graph(summed)
    harness.check(graph, isa, threads=(1, 3))
    steps, _ = compiler.plan(harness.specialize(graph), isa, 1, "float32")
    assert (steps[-1].banded, steps[-1].rows) == (True, 3 * 61)


def test_a_long_vector_is_shared_among_threads():
    graph = single(ops.Exp(), (1, 1_000_003))
    harness.check(graph, BEST, threads=2)
    assert compiler.compile_graph(harness.specialize(graph), BEST, 2).threads == 2
