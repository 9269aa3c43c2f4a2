"""Weights that are known only at run time, and BATCH_MATMUL."""

from dataclasses import replace

import numpy as np
import pytest

from litejit import ops
from tests.cases.case import Case
from tests.cases.weighted import Layer, batch_matmul
from tests.delegate import harness
from tests.delegate.methods.layers import check, labels, layer_case

BOTH = (1, 2)
LAYERS = {
    "the last block overlaps": ("fully_connected", "float32", Layer(size=(1, 5), depth=9, channels=150), BOTH),
    "odd depth": ("fully_connected", "uint8", Layer(size=(1, 5), depth=7, channels=150), BOTH),
    "int16 by int8": ("fully_connected", "int16", Layer(depth=301), (1,)),
    "padded int16": ("conv", "int16", Layer(depth=5), (1,)),
    "only the bias": ("fully_connected", "int8", Layer(per_channel=False), (2,)),
    "padded": ("conv", "int8", Layer(depth=5, batch=2, activation=ops.Activation.RELU), (1,)),
    "dilated": ("conv", "float32", Layer(dilation=(2, 2), padding=ops.Padding.VALID), (1,)),
}
PRODUCTS = {
    "attention": ("float32", (2, 3, 20, 16), (2, 3, 70, 16), {"adj_y": True}),
    "both broadcast": ("int8", (2, 1, 7, 3), (1, 3, 7, 5), {"adj_x": True}),
    "vectors": ("float32", (4, 1, 6), (4, 6, 1), {}),
}


def with_inputs(case, positions):
    """The case with these constants of its node as inputs, and their values."""
    (node,) = case.graph.nodes
    late = {position: replace(node.input(position), data=None) for position in positions}
    changed = replace(node, inputs=tuple(late.get(at, tensor) for at, tensor in enumerate(node.inputs)))
    graph = replace(case.graph, nodes=(changed,), inputs=(*case.graph.inputs, *late.values()), tensors=())
    return graph, [*case.inputs, *(node.input(position).value for position in positions)]


@pytest.mark.parametrize(("family", "kind", "layer", "positions"), LAYERS.values(), ids=LAYERS)
def test_weights_as_inputs(isa, family, kind, layer, positions):
    graph, inputs = with_inputs(layer_case(family, kind, layer), positions)
    harness.check(graph, isa, inputs)


@pytest.mark.parametrize("name", PRODUCTS)
def test_batch_matmul(isa, name):
    check(Case(name, batch_matmul, *PRODUCTS[name]), isa)


def _by_constant(maker, kind, second):
    a, b = maker.input((2, 19, 5), kind), maker.constant(maker.values(second, kind))
    return maker.node(ops.BatchMatmul(adj_x=True), [a, b], maker.output(kind, 0.5 if kind == "int8" else 0.002))


@pytest.mark.parametrize(
    ("kind", "second"),
    [
        ("int8", (19, 9)),
        ("int16", (1, 19, 9)),
        ("float32", (19, 9)),
        ("float32", (2, 19, 9)),
        ("int8", (3, 1, 19, 9)),
        ("int16", (2, 19, 9)),
    ],
)
def test_constant_matrices_are_packed_while_compiling(isa, kind, second):
    case = Case(kind, _by_constant, kind, second)
    assert labels(case.graph, isa).count("copy") == 1  # it transposes the other operand
    harness.check(case.graph, isa, case.inputs)  # not the oracle, which gets adj_x wrong for int16


def _extreme_product(maker, depth):
    a = maker.feed(np.int16([[[-32768], [32767], [-1]]] * 2).repeat(depth, 2), 1e-4)
    b = maker.feed(np.int16([[[-32768, 32767, 255]]] * 2).repeat(depth, 1), 1e-4)
    return maker.node(ops.BatchMatmul(), [a, b], maker.output("int16", depth / 2560))


@pytest.mark.parametrize("depth", [256, 4096, 16384])
def test_int16_products_are_exact_up_to_the_depth_that_is_claimed(depth, isa):
    check(Case("deepest", _extreme_product, depth), isa)
    assert "44 bits" in harness.refusals(Case("too deep", _extreme_product, 16385).graph)[0]


@pytest.mark.parametrize(
    ("family", "kind", "reason"),
    [("depthwise", "int8", "groups"), ("conv", "float32", "padding")],
)
def test_what_is_left_has_a_reason(family, kind, reason):
    graph, _ = with_inputs(layer_case(family, kind, Layer()), (1,))
    assert reason in harness.refusals(graph)[0]
