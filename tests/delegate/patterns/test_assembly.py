import math

import numpy as np
import pytest

from litejit import ops
from litejit.delegate.cpu import compiler
from litejit.graph import Quantization
from tests.delegate import harness
from tests.delegate.elementwise.chains import kernels, labels
from tests.delegate.patterns.nets import Net

pytestmark = pytest.mark.two_isas


def heads(n, depth=32):
    """Three of the four heads in the rows of a projection."""
    x = n.Reshape(n.source(1, 7, 4 * depth), [1, 7, 4, depth])
    return n.Transpose(n.take(x, 2, 1, 4), [0, 2, 1, 3])


def halves(n, x):
    return n.take(x, 3, 0, x.shape[3] // 2), n.take(x, 3, x.shape[3] // 2, x.shape[3])


def rotary_by_halves(n):
    (a, b), cos, sin, scale = halves(n, heads(n)), n.source(1, 7, 16), n.source(1, 7, 16), n.scale()
    parts = n.Sub(n.Mul(a, cos), n.Mul(b, sin), scale=scale), n.Add(n.Mul(b, cos), n.Mul(a, sin), scale=scale)
    return n.Transpose(n.Concatenation(*parts, axis=3), [0, 2, 1, 3])


def rotary_by_rotation(n):
    a, b = halves(n, x := heads(n, 264))
    turned = n.Concatenation(n.Mul(b, n.weights(), scale=a.quantization), a, axis=-1)
    return n.Add(n.Mul(x, n.weights(7, 264)), n.Mul(turned, n.weights(7, 264)))


def gated(n):
    x = n.source(3, 50, 128)
    a, b = n.node(ops.Split(num_splits=2), [2, x], [x, x])
    return n.Mul(n.Mul(n.Mul(a, n.Relu(a)), b), n.source(3, 50, 1))


def patches(n):
    """As MobileViT unfolds an image."""
    x = n.Reshape(n.Transpose(n.source(1, 8, 6, 20), [0, 3, 1, 2]), [80, 2, 3, 2])
    return n.Transpose(n.Reshape(n.Transpose(x, [0, 2, 1, 3]), [1, 20, 12, 4]), [0, 3, 2, 1])


def rolled(n):
    x = n.source(2, 9, 5, 7)
    return n.Concatenation(n.take(x, 1, 3, 9), n.take(x, 1, 0, 3), axis=1)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("form", [rotary_by_halves, rotary_by_rotation, gated, patches, rolled])
def test_copies_and_what_is_computed_among_them_are_one_step(form, dtype, isa):
    net = Net(dtype)
    graph = net.graph(form(net))
    harness.check(graph, isa)
    assert len(labels(graph)) == 1


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_an_activation_joins_its_layer_across_transposes_which_then_cancel(dtype, isa):
    n = Net(dtype)
    x = n.Transpose(n.Reshape(n.FullyConnected(n.source(12, 9), n.weights(20, 9)), [3, 4, 20]), [2, 0, 1])
    x = n.Reshape(x, [20, 12])
    graph = n.graph(n.Reshape(n.Transpose(n.Mul(x, n.Gelu(x)), [1, 0]), [240]))
    harness.check(graph, isa, threads=1)
    assert len([label for label in labels(graph) if "stage" not in label]) == 1


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_product_with_a_constant_matrix_takes_an_activation_and_a_residual(dtype, isa):
    n = Net(dtype)
    y = n.Gelu(n.BatchMatmul(n.source(2, 7, 12), n.weights(1, 12, 21), scale=n.scale()))
    graph = n.graph(n.Add(n.Add(y, n.source(1, 2, 7, 21)), n.weights(21) if dtype == "float32" else n.weights()))
    harness.check(graph, isa)
    assert len([label for label in labels(graph) if "stage" not in label]) == 1


def test_an_activation_of_a_join_goes_to_the_layers_that_make_its_parts(isa):
    n = Net("int8")
    scale, weights = n.scale(), n.weights(20, 9)
    parts = (n.Transpose(n.FullyConnected(n.source(rows, 9), weights, scale=scale), [1, 0]) for rows in (17, 5))
    x = n.Concatenation(*parts, axis=1)
    graph = n.graph(n.Mul(x, n.Gelu(x)))
    harness.check(graph, isa, threads=1)
    assert not any("elementwise" in label for label in labels(graph))


@pytest.mark.parametrize(("cubic", "found"), [(0.044715, True), (0.05, False)])
def test_gelu_is_found_in_its_parts(cubic, found, isa):
    n = Net()
    x = n.source(40)
    angle = n.Mul(n.Add(x, n.Mul(cubic, n.Pow(x, 3.0))), math.sqrt(2 / math.pi))
    graph = n.graph(n.Mul(n.Mul(0.5, x), n.Add(1.0, n.Tanh(angle))))
    harness.check(graph, isa, threads=1)
    assert ("GeluByTanh" in repr(kernels(graph, isa))) == found


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_parts_that_are_runs_of_memory_are_not_copied(dtype, isa):
    n = Net(dtype)
    x, scale = n.Abs(n.source(1, 6, 37)), n.scale()
    a, b = n.node(ops.Split(num_splits=2), [1, x], [x, x])
    inner = n.Concatenation(
        *(n.Softmax(y, beta=1.0, scale=scale and Quantization.of(2**-8, -128)) for y in (b, a)), axis=1
    )
    graph = n.graph(n.Mean(n.Concatenation(inner, n.Softmax(a, beta=2.0, scale=inner.quantization), axis=1), [1]))
    harness.check(graph, isa)
    assert not any(label.startswith("copy") for label in labels(graph))


def test_a_view_keeps_its_values_when_its_source_is_updated(isa):
    n = Net()
    x = n.Abs(n.source(4, 8))
    top, doubled = n.take(x, 0, 0, 2), n.Concatenation(y := n.Neg(x), y, axis=0)
    updated = n.DynamicUpdateSlice(x, n.source(1, 8), n.input((2,), "int32"))
    graph = n.graph([n.Softmax(tensor, beta=1.0) for tensor in (updated, top, doubled)])
    harness.check(graph, isa, [*harness.random_inputs(graph)[:2], np.int32([1, 0])], threads=1)


@pytest.mark.parametrize(
    ("dtype", "order"), [("float32", [0, 2, 1, 3]), ("int8", [0, 2, 3, 1]), ("int16", [2, 0, 3, 1])]
)
def test_a_product_transposes_its_second_operand_as_it_packs_it(dtype, order, isa):
    n = Net(dtype)
    b = n.Transpose(n.Reshape(n.source(2, 19, 3 * 21), [2, 19, 3, 21]), order)
    graph = n.graph(n.BatchMatmul(n.source(*b.shape[:2], 5, b.shape[2]), b, scale=n.scale() and Quantization.of(4)))
    harness.check(graph, isa)
    steps = compiler.plan(harness.specialize(graph), isa, 1, "float32")[0]
    assert {node.op.name for step in steps for node in step.nodes} == {"BATCH_MATMUL"}


def random_graph(seed):
    random = np.random.default_rng(seed)
    n = Net(("float32", "int8", "int16")[seed % 3])
    scale = n.scale()
    made = [n.source(*random.choice([1, 2, 3, 4, 6], 3).tolist(), int(random.choice([4, 32, 48, 64])), scale=scale)]
    for _ in range(9):
        x, axis = made[-1 if random.random() < 0.8 else random.integers(len(made))], int(random.integers(4))
        others = [
            y for y in made if all(a == b for at, (a, b) in enumerate(zip(x.shape, y.shape, strict=True)) if at != axis)
        ]
        other, size = others[random.integers(len(others))], x.shape[axis]
        match random.integers(7):
            case 0:
                x = n.Transpose(x, [*random.permutation(3).tolist(), 3] if axis else random.permutation(4).tolist())
            case 1:
                x = n.Reshape(x, [*random.permutation(x.shape[:3]).tolist(), -1])
            case 2:
                x = n.take(x, axis, *[(size // 2, size), (0, size, 2), (size - 1, -size - 1, -1)][random.integers(3)])
            case 3 | 4:
                x = n.Concatenation(x, other, axis=axis)
            case _:
                x = n.Add(x, other if other.shape[axis] in (1, size) else x, scale=scale)
        made.append(n.MaxPool2D(x, filter_height=1, filter_width=1) if random.random() < 0.2 else x)
    return n.graph([made[-1], made[random.integers(1, 9)]])


@pytest.mark.parametrize("seed", range(9))
def test_random_copies_and_sums(seed, isa):
    harness.check(random_graph(seed), isa, threads=2)
