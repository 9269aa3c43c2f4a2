"""precision="half"."""

import numpy as np
import pytest

import litejit
from litejit import ops
from litejit.codegen.isa import x86
from litejit.delegate.cpu import compiler
from tests.delegate import emulator, harness
from tests.delegate.methods.bfloat import EMULATED
from tests.delegate.methods.layers import labels
from tests.delegate.networks import Network
from tests.delegate.targets import BEST, TESTABLE


@pytest.fixture(params=["bfloat16", "float16"])
def half(request):
    if request.param == "bfloat16":
        return EMULATED
    return TESTABLE.get("neon-dotprod") or pytest.skip(emulator.MISSING)


def _block():
    net = Network((1, 12, 13, 3), "float32")
    residual = net.conv(18, (3, 3), activation="RELU").x
    net.conv(40, activation="RELU6").depthwise().apply(ops.HardSwish()).conv(18).apply(ops.Add(), residual)
    return net.conv(6, (3, 3), stride=(2, 2)).dense(5).graph()


def test_the_error_is_that_of_16_bits(half):
    graph = _block()
    inputs = harness.random_inputs(graph)
    (exact,), (rounded,) = (harness.run(graph, half, inputs, 2, precision) for precision in ("float32", "half"))
    assert 1e-4 < np.abs(rounded - exact).max() / np.abs(exact).max() < 2e-2


def test_values_that_16_bits_hold_give_exact_sums(half):
    random, net = np.random.default_rng(0), Network((2, 5, 6, 10), "float32")
    weights, bias = random.integers(-3, 4, (21, 3, 3, 10)), random.integers(-9, 9, 21)
    graph = net.apply(ops.Conv2D(), np.float32(weights), np.float32(bias)).graph()
    x = np.float32(random.integers(-4, 5, (2, 5, 6, 10)))
    x[0, 0, 0, 0], x[1, 4, 5, 9] = np.nan, np.inf
    harness.check(graph, half, [x], precision="half", tolerance=0)


@pytest.mark.parametrize(("kernel", "stride", "groups"), [(3, 1, 19), (5, 2, 19), (3, 2, 1)])
@pytest.mark.parametrize(
    "target", [EMULATED, BEST] if BEST.half_dot else [EMULATED], ids=lambda isa: repr(isa.half_dot)
)
def test_half_a_pair_lets_no_other_input_in(target, kernel, stride, groups):
    random, net = np.random.default_rng(0), Network((1, 9, 11, 19), "float32")
    weights = np.float32(random.integers(1, 4, (19, kernel, kernel, 19 // groups)))
    graph = net.apply(ops.Conv2D(stride_h=stride, stride_w=stride), weights, np.ones(19, np.float32)).graph()
    x = np.float32(random.integers(-4, 5, (1, 9, 11, 19)))
    x[0, 1, 2, 0], x[0, 7, 7, 0], x[0, 4, 10, 18] = np.nan, np.inf, -np.inf
    harness.check(graph, target, [x], threads=1, precision="half", tolerance=0)


def test_a_tensor_that_only_a_layer_reads_is_stored_in_16_bits():
    net = Network((2, 8, 8, 6), "float32")
    graph = net.apply(ops.Abs()).conv(24).depthwise().conv(10).conv(4).graph()
    assert labels(graph, EMULATED, "half").count("stage") == 0
    harness.check(graph, EMULATED, precision="half", tolerance=3e-2)


def test_bfloat16_operands_round_to_the_nearest_with_ties_to_even():
    values = np.float32([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-20, -(1 + 2**-9)])
    nearest = np.float32([1, 1 + 2**-6, 1 + 2**-7, -1])
    graph = Network((4, 4), "float32").apply(ops.FullyConnected(), np.diag(values)).graph()
    harness.check(graph, EMULATED, [np.diag(values)], [np.diag(nearest**2)], precision="half", tolerance=0)


def test_the_rounded_weights_of_a_window_keep_their_total():
    weights = np.float32([1 + 2**-9] * 7 + [0, 2**-4]).reshape(1, 3, 3, 1).repeat(4, 3)
    op = ops.DepthwiseConv2D(padding=ops.Padding.VALID)
    graph = Network((1, 3, 3, 4), "float32").apply(op, weights, np.zeros(4, np.float32)).graph()
    x = np.ones((1, 3, 3, 4), np.float32)
    x[0, 2, 1] = 2**100
    harness.check(graph, EMULATED, [x], threads=1, precision="half", tolerance=0)


def test_the_real_instructions_are_emitted():
    isa = x86.AVX512_VNNI.using(frozenset(x86.AVX512_VNNI.options))
    (part,) = compiler.split(harness.specialize(_block()))
    text = "".join(compiler.assembly(part, isa, precision="half").values())
    assert "vdpbf16ps" in text
    assert "vcvtneps2bf16" in text
    assert not any(map(harness.undefined_symbols, compiler.compile_graph(part, isa, precision="half").objects))


def test_a_cpu_without_either_says_so():
    with pytest.raises(ValueError, match=r"needs bfloat16 .* or float16"):
        litejit.load(_block(), precision="half", isa="portable", cache=False)


@pytest.mark.parametrize(("kernel", "depth"), [(1, 1), (1, 3), (1, 5), (1, 7), (3, 1)])
def test_a_short_run_that_ends_on_half_a_pair(kernel, depth):
    random, net = np.random.default_rng(0), Network((1, 5, 6, depth), "float32")
    weights = np.float32(random.integers(1, 4, (19, kernel, kernel, depth)))
    graph = net.apply(ops.Conv2D(), weights, np.ones(19, np.float32)).graph()
    x = np.float32(random.integers(-4, 5, (1, 5, 6, depth)))
    x[0, 1, 2, 0] = np.nan
    harness.check(graph, EMULATED, [x], threads=1, precision="half", tolerance=0)
