import numpy as np
import pytest

from litejit import ops
from litejit.codegen import isa as isas
from litejit.delegate.cpu import compiler
from litejit.delegate.cpu.executable import CpuExecutable
from litejit.delegate.formulas import real
from litejit.format import Builder
from litejit.graph import Module
from tests.delegate import harness
from tests.delegate.elementwise.chains import kernels, single
from tests.reference import Reference

SPECIAL = np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 0.5, -0.5, 2, -2.5, 3, -3, 88.6, 89, -90, 1e30, -1e30])
FLOAT_OPERATORS = [kind() for kind in real.OPERATORS if np.dtype("float32") in kind.types]
UNARY = [*(op for op in FLOAT_OPERATORS if isinstance(op, ops.Unary)), ops.Gelu(True), ops.LeakyRelu(0.2)]
BINARY = [op for op in FLOAT_OPERATORS if isinstance(op, ops.Binary)]
BINARY.append(ops.Add(fused_activation_function=ops.Activation.RELU6))
HARD_SWISH_ERRORS = {"float32": (1e-7, 1e-6), "float16": (1e-3, 1e-2)}


def _assert_close(graph, isa, inputs, rtol, atol):
    (actual,), (expected,) = harness.run(graph, isa, inputs), Reference(Module((graph,)))(*inputs)
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol)


@pytest.mark.parametrize("op", UNARY, ids=repr)
def test_unary_is_accurate_and_treats_nan_and_infinities_as_the_reference_does(op, isa):
    magnitudes = np.geomspace(1e-18, 1e18, 1000)
    x = np.concatenate([SPECIAL, np.linspace(-20, 20, 2001), magnitudes, -magnitudes]).astype("float32")
    cancels = isinstance(op, ops.Gelu | ops.HardSwish)  # so does the reference, in their negative tails
    _assert_close(single(op, x.shape), isa, [x], rtol=2e-6, atol=3e-7 if cancels else 1e-37)


@pytest.mark.parametrize("op", [ops.Sin(), ops.Cos()], ids=repr)
def test_sines_are_accurate_beside_their_zeros(op, isa):
    x = (np.arange(-9000, 9000) * (np.pi / 2)).astype("float32")
    _assert_close(single(op, x.shape), isa, [x], rtol=2e-6, atol=0)


@pytest.mark.parametrize("op", BINARY, ids=repr)
def test_binary_treats_nan_and_infinities_as_the_reference_does(op, isa):
    a, b = np.repeat(SPECIAL, len(SPECIAL)), np.tile(SPECIAL, len(SPECIAL))
    builder = Builder()
    dtype = "bool" if type(op) in real.COMPARISONS else "float32"
    graph = builder.graph(builder.apply(op, builder.input(a.shape), builder.input(b.shape), dtype=dtype))
    _assert_close(graph, isa, [a, b], rtol={ops.Pow: 2e-5, ops.Atan2: 4e-7}.get(type(op), 0), atol=1e-37)


@pytest.mark.two_isas
@pytest.mark.parametrize(("op", "rtol"), [(ops.FloorMod(), 0), (ops.FloorDiv(), 0), (ops.Atan2(), 4e-7)], ids=repr)
def test_quotients_of_any_size_are_accurate(op, rtol, isa):
    random, builder = np.random.default_rng(0), Builder()
    a, b = np.float32(random.standard_normal((2, 4000)) * 10.0 ** random.choice([-12, -3, 0, 0, 1, 14], (2, 4000)))
    graph = builder.graph(builder.apply(op, builder.input(a.shape), builder.input(b.shape)))
    _assert_close(graph, isa, [a, b], rtol=rtol, atol=0)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "int32", "int64", "bool", "float16"])
def test_cast_saturates(dtype, isa):
    x = np.concatenate([SPECIAL, np.float32([127.9, 255.5, -128.9, 2**31, -(2**31), 2**31 - 128, 2**63, 70000])])
    builder = Builder()
    harness.check(builder.graph(builder.apply(ops.Cast(), builder.input(x.shape), dtype=dtype)), isa, [x], tolerance=0)


@pytest.mark.two_isas
@pytest.mark.parametrize(
    ("op", "dtype"),
    [(ops.Div(), "int32"), (ops.FloorDiv(), "int32"), (ops.FloorDiv(), "int64"), (ops.FloorMod(), "int64")],
    ids=str,
)
def test_integer_division_at_the_ends_of_its_range(op, dtype, isa):
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    a, b = np.array([least, -49, -48, -1, 0, 1, 47, 48, most], dtype), np.array([least, -7, -1, 1, 48, most], dtype)
    with np.errstate(over="ignore"):
        harness.check(single(op, (9, 1), (6,), dtype=dtype), isa, [a[:, None], b], threads=1)


@pytest.mark.two_isas
@pytest.mark.parametrize("dtype", ["int8", "int32"])
def test_a_divisor_that_is_computed_is_checked_for_zero(dtype, isa):
    builder = Builder()
    a, b = builder.input((5,), dtype), builder.input((5,), dtype)
    graph = builder.graph(builder.apply(ops.FloorDiv(), a, builder.apply(ops.Maximum(), a, b)))
    harness.check(graph, isa, [np.array(x, dtype) for x in ([-128, 0, 9, -3, 0], [-128, 1, 4, -2, 5])], threads=1)
    with pytest.raises(IndexError):
        harness.run(graph, isa, [np.array(x, dtype) for x in ([1, 2, 3, 4, -1], [1, 2, 3, 4, 0])])


def _assert_hard_swish(x, y):
    absolute, relative = HARD_SWISH_ERRORS[x.dtype.name]
    wanted = x.astype(float) * np.clip(x.astype(float) + 3, 0, 6) / 6
    assert y.dtype == x.dtype
    assert (np.abs(y - wanted) <= np.maximum(absolute, relative * np.abs(wanted))).all()


@pytest.mark.parametrize("dtype", HARD_SWISH_ERRORS)
def test_hard_swish_at_every_length(dtype, isa):
    random = np.random.default_rng(0)
    for length in [*range(1, 4 * isa.lanes + 2), 100_000]:
        x = random.uniform(-4, 4, length).astype(dtype)
        _assert_hard_swish(x, *harness.run(single(ops.HardSwish(), x.shape, dtype=dtype), isa, [x]))


@pytest.mark.parametrize("dtype", HARD_SWISH_ERRORS)
@pytest.mark.parametrize("native", isas.runnable(), ids=str)
def test_hard_swish_in_place_at_every_length(dtype, native):
    random = np.random.default_rng(0)
    for length in range(1, 4 * native.lanes + 2):
        x = random.uniform(-4, 4, length).astype(dtype)
        graph, both = harness.specialize(single(ops.HardSwish(), x.shape, dtype=dtype)), harness.guarded(x)
        assert harness.bound_frame(CpuExecutable(compiler.compile_graph(graph, native)), [both, both]).run() == 0
        _assert_hard_swish(x, both)


def test_float16_overflows_between_fused_nodes_as_it_does_unfused(isa):
    builder = Builder()
    squared = builder.apply(ops.Square(), builder.input((3,), "float16"))
    graph = builder.graph(builder.apply(ops.Sqrt(), squared))
    harness.check(graph, isa, [np.float16([3, 300, -0.5])], [np.float16([3, np.inf, 0.5])])


def test_a_chain_of_mixed_types_is_one_kernel(isa):
    builder = Builder()
    x, counts = builder.input((2, 9, 11, 5)), builder.input((2, 9, 11, 5), "int32")
    scaled = builder.apply(ops.Mul(), builder.apply(ops.Cast(), counts, dtype="float32"), np.float32(2**-31))
    smaller = builder.apply(ops.Less(), builder.apply(ops.Tanh(), scaled), np.float32([0, 1, -1, 0.5, 0]), dtype="bool")
    graph = builder.graph(builder.apply(ops.SelectV2(), smaller, x, np.float32(7), dtype="float32"))
    harness.check(graph, isa)
    assert len(kernels(graph, isa)) == 1


def test_select_between_two_constants(isa):
    builder = Builder()
    choice = builder.apply(ops.SelectV2(), builder.input((3, 5), "bool"), np.int8(-7), np.int8(9), dtype="int8")
    harness.check(builder.graph(choice), isa)


def test_a_result_that_is_repeated_is_computed_once(isa):
    builder = Builder()
    gate = builder.apply(ops.Logistic(), builder.input((1, 1, 1, 32)))
    graph = builder.graph(builder.apply(ops.Mul(), builder.input((1, 9, 9, 32)), gate))
    harness.check(graph, isa)
    assert len(kernels(graph, isa)) == 2


REFUSED = {
    "it has more than 6 inputs": single(ops.AddN(), *[(4,)] * 7),
}


@pytest.mark.parametrize(("reason", "graph"), REFUSED.items(), ids=REFUSED)
def test_refusals_give_the_reason(reason, graph):
    assert harness.refusals(graph) == [reason]
