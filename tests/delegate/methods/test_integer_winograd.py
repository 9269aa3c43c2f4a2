"""Winograd's method in integers, whose results equal the reference's for every input."""

from dataclasses import replace

import numpy as np
import pytest

from litejit import ops
from litejit.codegen.isa import arm, x86
from litejit.delegate.cpu import bands, compiler
from litejit.delegate.cpu.kernels.convolution.winograd import choice
from litejit.delegate.cpu.kernels.convolution.winograd.kernels import Patches
from litejit.delegate.cpu.kernels.matmul.inner_product import InnerProductDot
from litejit.format import Builder
from litejit.graph import Quantization
from tests.cases.weighted import Layer
from tests.delegate import harness
from tests.delegate.methods.layers import check, labels, layer_case
from tests.delegate.networks import Network
from tests.delegate.targets import BEST

VALID = ops.Padding.VALID
LAYERS = {
    "whole tiles": ("int8", Layer(size=(8, 12), depth=32, channels=16, activation=ops.Activation.RELU6)),
    "partial tiles and vectors": ("uint8", Layer(size=(15, 11), depth=19, channels=21, batch=2)),
    "less than a tile": ("int8", Layer(size=(5, 4), depth=16, channels=17, padding=VALID, batch=19)),
    "less than a vector": ("int8", Layer(size=(14, 13), depth=16, channels=3)),
    "stride 2 on odd sides": ("int8", Layer(size=(19, 13), depth=17, channels=19, stride=(2, 2), batch=2)),
    "stride 2 on even sides": ("uint8", Layer(size=(16, 16), depth=16, channels=16, stride=(2, 2))),
    "the inner product, on a partial vector": ("int8", Layer(size=(9, 8), depth=40, channels=33, stride=(2, 2))),
    "4 bits": ("int8", Layer(size=(9, 8), depth=24, channels=70, bits=4)),
    "4 bits, half a vector": ("int8", Layer(size=(9, 9), depth=48, channels=8, stride=(2, 2), bits=4)),
    "dynamic range": ("hybrid", Layer(size=(9, 8), depth=19, channels=21, batch=3)),
    "dynamic range, valid": ("hybrid", Layer(size=(9, 17), depth=16, channels=16, stride=(2, 2), padding=VALID)),
}
LARGEST_TOTAL = (2**25 - 1) // 255  # of the weights of one sign, in one part


@pytest.fixture
def always(monkeypatch):
    """Whatever it costs, so that small layers take it, and so does every ISA."""
    monkeypatch.setattr(choice, "_pays", lambda *_: True)


def _layer(shape, weights, zero_points=(0, 0), bias=0, step=1, stride=1):
    """Each step of the output is `step` of the sum."""
    builder, dtype = Builder(), weights.dtype
    x = builder.input(shape, dtype, Quantization.of(1, zero_points[0]))
    operands = (
        builder.constant(weights, Quantization.of(1, zero_points[1])),
        builder.constant(np.full(len(weights), bias, np.int32), Quantization.of(1)),
    )
    op, middle = ops.Conv2D(stride_h=stride, stride_w=stride), np.iinfo(dtype).min + 128
    return builder.graph(builder.apply(op, x, *operands, quantization=Quantization.of(step, middle)))


def _parts(graph, isa):
    """Of the depth, or 0 for the direct method."""
    (part,) = compiler.split(harness.specialize(graph))
    return max(getattr(kernel, "parts", 0) for kernel in compiler.plan(part, isa, 1, "float32")[1].kernels)


def test_images_of_any_size_share_the_input_transform(always):
    def transforms(size):
        (part,) = compiler.split(harness.specialize(_layer((1, *size, 64), np.ones((16, 3, 3, 64), np.int8))))
        return {kernel for kernel in compiler.plan(part, BEST, 1, "float32")[1].kernels if isinstance(kernel, Patches)}

    assert len(transforms((8, 8))) == 1
    assert transforms((8, 8)) == transforms((13, 21))


@pytest.mark.parametrize(("kind", "layer"), LAYERS.values(), ids=LAYERS)
def test_equals_the_oracle(always, isa, kind, layer):
    case = layer_case("conv", kind, layer)
    assert "Winograd" in labels(case.graph, isa)
    if kind == "hybrid":
        harness.check(case.graph, isa, case.inputs, tolerance=0)
    else:
        check(case, isa)


@pytest.mark.two_isas
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_fused_operators_in_bands_that_end_inside_rows(always, monkeypatch, isa, dtype):
    monkeypatch.setattr(bands, "BAND_SHARE", 0)
    net = Network((2, 22, 28, 8), dtype)
    residual = net.conv(16).x
    graph = net.conv(16, (3, 3)).apply(ops.HardSwish()).apply(ops.Add(), residual).conv(4).graph()
    assert labels(graph, isa).count("Winograd") == 3
    harness.check(graph, isa, threads=(1, 2, 3, 7))


@pytest.mark.two_isas
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(("dtype", "zero"), [("int8", 0), ("uint8", 28), ("uint8", 227)])
def test_extreme_inputs_and_weights_in_any_pattern(always, isa, dtype, zero, stride):
    """The transforms' products wrap, and each channel has one of the patterns that make G w Gᵀ largest."""
    random, ends = np.random.default_rng(0), np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    signs = np.array([[1, 1, 1], [-1, -1, -1], [1, -1, 1], [-1, 1, -1]])
    weights = ends[(signs[:, None, :, None] * signs[None, :, None, :] > 0).astype(int)].reshape(16, 3, 3, 1)
    graph = _layer((1, 32, 32, 96), weights.repeat(96, 3), (int(ends[0]), zero), step=2**19, stride=stride)
    assert _parts(graph, isa)
    harness.check(graph, isa, [random.choice(ends, (1, 32, 32, 1)).repeat(96, 3)], threads=1)


@pytest.mark.two_isas
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("total", "depth", "parts"),
    [(LARGEST_TOTAL, 120, 1), (LARGEST_TOTAL + 1, 120, 2), (LARGEST_TOTAL + 1, 123, 3), (LARGEST_TOTAL + 1, 121, 0)],
)
def test_the_largest_sums_are_right_to_the_last_bit(always, isa, sign, total, depth, parts):
    each, more = divmod(total, 9 * depth)
    weights = np.tile(np.int8(sign * (each + (np.arange(9 * depth) < more))), 16).reshape(16, 3, 3, depth)
    graph = _layer((1, 6, 6, depth), weights, (-128, 0), bias=5 - sign * 255 * total)
    assert _parts(graph, isa) == parts
    (y,) = harness.run(graph, isa, [np.full((1, 6, 6, depth), 127, np.int8)])
    assert (y[0, 1:-1, 1:-1] == 5).all()


@pytest.mark.skipif(BEST.architecture != "x86_64", reason="only some x86 cores have spare adders")
@pytest.mark.parametrize(("total", "taken"), [(964, True), (-964, True), (965, False), (-965, False)])
def test_the_inner_product_is_taken_only_while_an_input_plus_a_weight_fits_16_bits(always, total, taken):
    """The second place of a tile gets the largest input, and 16 times the total of a window's weights."""
    isa = replace(BEST, spare_adders=True)
    window = np.int8((total + np.arange(9)) // 9).reshape(3, 3, 1)
    graph = _layer((1, 8, 8, 24), np.broadcast_to(window, (48, 3, 3, 24)), (-128, 0), step=2**16)
    signs = np.array([-1, -1, 1, 1] * 2)
    (part,) = compiler.split(harness.specialize(graph))
    dots = [getattr(kernel, "dot", None) for kernel in compiler.plan(part, isa, 1, "float32")[1].kernels]
    assert any(isinstance(dot, InnerProductDot) for dot in dots) == taken
    x = np.where(np.outer(signs, signs) > 0, 127, -128).astype(np.int8)
    harness.check(graph, isa, [x.reshape(1, 8, 8, 1).repeat(24, 3)], threads=1)


def test_weights_whose_transform_passes_16_bits_take_the_direct_method(always):
    graph = _layer((1, 8, 8, 16), np.full((16, 3, 3, 16), 228, np.uint8), step=2**16)
    assert _parts(graph, BEST) == 0
    harness.check(graph, BEST, threads=1)


def test_the_packed_weights_ignore_the_batch():
    def packed(batch):
        (part,) = compiler.split(harness.specialize(Network((batch, 12, 12, 64), "int8").conv(64, (3, 3)).graph()))
        return compiler.plan(part, x86.AVX2, 1, "float32")[1].weights.segments[0]

    assert packed(1).size > 36 * 64 * 64 * 2
    np.testing.assert_array_equal(packed(1), packed(7))


@pytest.mark.parametrize(
    ("target", "side", "channels", "stride", "chosen"),
    [
        (x86.AVX2, 80, 32, 1, True),
        (x86.AVX2, 5, 32, 1, False),  # most of each tile is wasted
        (x86.AVX2, 7, 512, 1, False),  # it would wait for its weights
        (x86.AVX2, 80, 128, 2, True),
        (x86.AVX2, 160, 16, 2, False),
        (x86.AVX512_VNNI, 80, 16, 1, False),
        (x86.AVX512_VNNI, 80, 32, 1, True),
        (x86.AVX512_VNNI, 14, 256, 1, False),
        (x86.AVX512_VNNI, 24, 24, 1, False),  # the direct method wastes no lanes on half a vector
        (x86.AVX512_VNNI, 4, 64, 1, False),  # one tile waits for its weights even from the second-level cache
        (x86.AVX512_VNNI, 80, 128, 2, False),
        (arm.NEON, 80, 32, 1, True),
        (arm.NEON_DOTPROD, 40, 128, 1, False),  # sdot has four times the products of any 16-bit instruction
        (arm.NEON_I8MM, 40, 128, 1, False),
    ],
    ids=str,
)
def test_the_cost_model_follows_shapes_and_the_dot(target, side, channels, stride, chosen):
    graph = Network((1, side, side, channels), "int8").conv(channels, (3, 3), stride=(stride, stride)).graph()
    assert bool(_parts(graph, target)) == chosen


def test_a_batch_repays_weights_that_one_image_would_wait_for():
    assert _parts(Network((16, 14, 14, 256), "int8").conv(256, (3, 3)).graph(), x86.AVX512_VNNI)
