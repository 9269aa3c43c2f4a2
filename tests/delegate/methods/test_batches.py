"""Very many images, matrices or rows take a few calls that loop."""

import numpy as np
import pytest

from litejit import ops
from litejit.delegate.cpu import compiler
from litejit.delegate.cpu.kernels.matmul import rows, step
from litejit.format import Builder
from litejit.graph import Quantization
from tests.delegate import harness
from tests.delegate.networks import Network
from tests.delegate.targets import BEST


def _residual(batch):
    net = Network((batch, 3, 5, 8), "int8")
    x = net.x
    return net.conv(16, (3, 3)).depthwise().conv(8, (2, 1)).apply(ops.Add(), x).graph()


def _dynamic_range(batch):
    net = Network((batch, 3, 2, 5), "float32")
    weights = net.builder.constant(net.random.integers(-127, 128, (9, 2, 2, 5), np.int8), Quantization.of(0.01))
    return net.apply(ops.Conv2D(), weights).graph()


def _matrices(batch, constant):
    builder, second = Builder(), np.random.default_rng(0).standard_normal((19, 3, 5), np.float32)
    b = second if constant else builder.input(second.shape)
    return builder.graph(builder.apply(ops.BatchMatmul(), builder.input((batch, 19, 2, 3)), b))


def _volumes(batch):
    weights = np.random.default_rng(0).standard_normal((3, 2, 1, 2, 3), np.float32)
    return Network((batch, 39, 2, 2, 2), "float32").apply(ops.Conv3D(stride_d=2), weights).graph()


GRAPHS = {
    "padded, with a residual": _residual,
    "dynamic range": _dynamic_range,
    "Winograd": lambda batch: Network((batch, 7, 8, 48), "float32").conv(64, (3, 3)).graph(),
    "a cycle of constant matrices": lambda batch: _matrices(batch, True),
    "a cycle of run-time matrices": lambda batch: _matrices(batch, False),
    "volumes": _volumes,
}


@pytest.mark.parametrize("build", GRAPHS.values(), ids=GRAPHS)
def test_looped_calls_equal_the_reference(build, monkeypatch):
    monkeypatch.setattr(rows, "MOST_BANDS", 1)
    graph = build(43)
    assert any(symbol.startswith("repeated") for symbol in compiler.compile_graph(_part(graph), BEST).symbols)
    harness.check(graph, BEST, threads=(1, 2), tolerance=1e-4)


def test_looped_chunks_of_rows_with_prefetching(isa, monkeypatch):
    monkeypatch.setattr(step, "CHUNK_SHARE", 0)
    harness.check(Network((2011, 40), "float32").dense(90).graph(), isa, threads=1)


def test_a_looped_call_has_room_for_all_its_operands():
    net = Network((20, 40, 2, 2, 2), "float32").apply(ops.Conv3D(), np.ones((2, 1, 1, 2, 3), np.float32))
    for _ in range(8):
        net.apply(ops.AddN(), *(net.builder.input(net.x.shape) for _ in range(4)))
    harness.check(net.graph(), BEST, threads=1)


def _part(graph):
    (part,) = compiler.split(harness.specialize(graph))
    return part


@pytest.mark.parametrize("build", GRAPHS.values(), ids=GRAPHS)
def test_the_schedule_does_not_grow_with_the_batch(build):
    graph = build(30_000)
    assert harness.refusals(graph) == []
    assert compiler.plan(_part(graph), BEST, 2, "float32")[1].words.size < 40_000
