"""Packed weights: one form for all batch sizes, made in pieces, and of any size."""

import gc
import tracemalloc

import numpy as np
import pytest

from litejit import ops
from litejit.codegen.isa import arm, x86
from litejit.delegate.common.context import Context
from litejit.delegate.cpu import compiler, lowering
from litejit.delegate.cpu.blocks import Block
from litejit.delegate.cpu.kernels.matmul import dots, packing, weights
from litejit.delegate.cpu.weights import WeightStore
from litejit.graph import Quantization
from tests.delegate import harness
from tests.delegate.methods.layers import labels
from tests.delegate.networks import Network
from tests.delegate.targets import BEST

KINDS = "float32", "float16 values", "int8", "uint8", "dynamic range", "int16"


def _dense(kind, rows, depth, channels, op=None):
    net = Network((rows, depth), kind if "int" in kind and kind != "int16" else "float32")
    if kind == "int16":
        net.x = net.builder.apply(ops.Quantize(), net.x, dtype="int16", quantization=Quantization.of(2e-4))
    if kind in ("dynamic range", "int16"):
        values = net.builder.constant(net.random.integers(-127, 128, (channels, depth), np.int8), Quantization.of(1e-3))
        if kind == "dynamic range":
            return net.apply(op or ops.FullyConnected(), values).graph()
        bias = net.builder.constant(np.arange(channels, dtype=np.int64), Quantization.of(2e-7))
        return net.builder.graph(
            net.builder.apply(ops.FullyConnected(), net.x, values, bias, quantization=Quantization.of(1e-3))
        )
    if "float" in kind:
        values = net.random.standard_normal((channels, depth), np.float32)
        values = values if kind == "float32" else np.float32(np.float16(values))
        return net.apply(op or ops.FullyConnected(), values).graph()
    return net.dense(channels).graph()


def _plan(graph, isa):
    (part,) = compiler.split(harness.specialize(graph))
    return compiler.plan(part, isa, 1, "float32", WeightStore())[1].weights


def _digests(graph, isa):
    return frozenset(_plan(graph, isa).places)


@pytest.mark.parametrize("target", [x86.AVX2, x86.AVX512_VNNI, arm.NEON_I8MM], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_a_dense_layer_is_packed_alike_for_any_rows(kind, target):
    (found,) = {_digests(_dense(kind, rows, 512, 136), target) for rows in (1, 3, 9, 200)}
    assert found


@pytest.mark.parametrize("target", [x86.AVX2, x86.AVX512_VNNI], ids=str)
@pytest.mark.parametrize(
    ("size", "kernel"), [((1, 1), (1, 1)), ((3, 3), (1, 1)), ((5, 7), (1, 1)), ((8, 8), (3, 3)), ((1, 9), (1, 3))]
)
def test_a_convolution_is_packed_alike_for_any_batch(size, kernel, target):
    graphs = (Network((batch, *size, 256), "float32").conv(272, kernel).graph() for batch in (1, 2, 7))
    assert len({_digests(graph, target) for graph in graphs}) == 1


@pytest.mark.two_isas
@pytest.mark.parametrize("rows", [1, 2, 41])
@pytest.mark.parametrize("kind", ["float16 values", "int8", "uint8", "int16"])
def test_few_rows_join_blocks_and_many_widen_them(isa, kind, rows, monkeypatch):
    monkeypatch.setattr(dots, "LARGE", 0)
    monkeypatch.setattr(dots, "FEW_EXTRAS", 2)
    harness.check(_dense(kind, rows, 701, 100), isa, threads=3)


@pytest.mark.parametrize("rows", [1, 50])
def test_narrow_weights_of_channels_that_end_in_half_a_vector(isa, rows):
    harness.check(_dense("float16 values", rows, 6600, 5 * isa.lanes // 2), isa, threads=1)


def test_a_row_gives_the_same_bits_alone_and_among_many(isa):
    few, many = (_dense("float16 values", rows, 512, 130) for rows in (1, 40))
    (x,) = harness.random_inputs(many)
    np.testing.assert_array_equal(harness.run(few, isa, [x[:1]])[0], harness.run(many, isa, [x])[0][:1])


@pytest.mark.parametrize("kind", ["int8", "dynamic range", "int16"])
def test_large_weights_stay_in_8_bits_for_a_dot_that_takes_16(kind):
    graph = _dense(kind, 1, 1024, 512)
    assert ("high bytes" in labels(graph, x86.AVX2)) == (kind == "int16")
    assert sum(segment.size for segment in _plan(graph, x86.AVX2).segments) < 1.1 * 1024 * 512


def _transposed():
    net = Network((1, 2, 2, 512), "float32")
    values = net.random.standard_normal((512, 4, 4, 512), np.float32)
    return net.apply(ops.Convolution2DTransposeBias(ops.Padding.SAME, 2, 2), values, np.zeros(512, np.float32)).graph()


@pytest.mark.parametrize(
    "build",
    [
        lambda: _dense("dynamic range", 1, 4096, 4096),
        lambda: _dense("float32", 1, 4096, 1024),
        lambda: _dense("float32", 1, 2048, 2048, ops.BatchMatmul()),
        lambda: _dense("uint8", 1, 2**17, 16),
        _transposed,
    ],
    ids=["dynamic range", "in slices", "transposed matrix", "one deep block", "transposed convolution"],
)
def test_only_the_packed_copy_is_made_and_kept(build, monkeypatch):
    for module in weights, packing:
        monkeypatch.setattr(module, "PIECE", 2**15)
    (part,) = compiler.split(harness.specialize(build()))
    tracemalloc.start()
    try:
        lowering.lower([block := Block(list(part.nodes))], Context(part, x86.AVX2))
        packed = sum(step.weight_size for step in block.steps)
        del block
        gc.collect()
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert packed <= kept <= peak < packed + 3 * 2**20


LAYERS = {
    "extra steps": lambda: Network((1, 5, 6, 13), "uint8").conv(21, (3, 2), dilation=(1, 2)).depthwise((5, 3)),
    "groups": lambda: Network((1, 5, 6, 54), "int8").conv(40, (2, 3), groups=2),
    "Winograd": lambda: Network((1, 8, 12, 48), "float32").conv(64, (3, 3)),
}


@pytest.mark.parametrize("layers", LAYERS.values(), ids=LAYERS)
@pytest.mark.parametrize("piece", [150, 2000])
def test_pieces_may_end_anywhere(layers, piece, monkeypatch):
    whole = _plan(layers().graph(), x86.AVX2).segments[0]
    for module in weights, packing:
        monkeypatch.setattr(module, "PIECE", piece * (20 if layers is LAYERS["Winograd"] else 1))
    pieces = _plan(layers().graph(), x86.AVX2).segments[0]
    if layers is LAYERS["Winograd"]:  # BLAS may round a narrower product differently
        np.testing.assert_allclose(pieces.view(np.float32), whole.view(np.float32), atol=1e-6)
    else:
        np.testing.assert_array_equal(pieces, whole)


@pytest.mark.parametrize("layers", LAYERS.values(), ids=LAYERS)
def test_a_table_of_64_bit_offsets(layers, monkeypatch):
    monkeypatch.setattr(packing, "LARGEST_INT32_OFFSET", 0)
    harness.check(layers().graph(), BEST, threads=1)


def test_a_dense_layer_is_claimed_up_to_the_limit_for_a_tensor():
    net = Network((1, 2**16), "int8")
    values = net.builder.constant(np.zeros((1, 2**16), np.int8), Quantization.of(1e-3))
    object.__setattr__(values, "data", np.broadcast_to(values.data, (2**15 - 1, 2**16)))
    object.__setattr__(values, "shape", values.data.shape)
    assert harness.refusals(net.apply(ops.FullyConnected(), values).graph()) == []
