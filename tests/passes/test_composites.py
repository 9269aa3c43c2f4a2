from dataclasses import replace

import numpy as np
import pytest

import litejit
from litejit import format, ops
from litejit.graph import Module, Quantization, Tensor
from litejit.ops.stablehlo.calls import Composite
from litejit.passes.composites import inline_composites
from tests import oracle
from tests.cases.case import assert_matches
from tests.reference import Reference

ATTRIBUTES = b"\0\0\1\0\0\x24\1"  # an empty FlexBuffer map
X = np.random.default_rng(0).normal(size=(1, 4)).astype(np.float32)


def call(builder, index, *inputs, outputs=1):
    patterns = [Tensor("", inputs[0].dtype, inputs[0].shape, inputs[0].quantization)] * outputs
    return builder.node(Composite(f"example.{index}", index, ATTRIBUTES), inputs, patterns)


def chain(*indices):
    """A graph that applies these graphs in turn."""
    builder = format.Builder()
    x = builder.input(X.shape)
    for index in indices:
        (x,) = call(builder, index, x)
    return builder.graph(x)


def affine():
    builder = format.Builder()
    scaled = builder.apply(ops.Mul(), builder.input(X.shape), np.float32([1, 2, 3, 4]))
    return builder.graph(builder.apply(ops.Tanh(), scaled))


def check(module, *inputs):
    model = format.write(module)
    assert_matches(Reference(format.read(model))(*inputs), oracle.run(model, *inputs))


def test_a_module_without_composites_is_left_alone():
    module = Module((affine(),))
    assert inline_composites(module) is module


def test_nested_uses_have_their_own_tensors_and_share_constants():
    module = Module((chain(1, 2), chain(2, 2), affine()))
    main = inline_composites(module).main
    assert [node.index for node in main.nodes] == [0, 0, 0, 0, 1, 1]
    origins = [[composite.op.name_ for composite in node.composites] for node in main.nodes[::2]]
    assert origins == [["example.1", "example.2"], ["example.1", "example.2"], ["example.2"]]
    assert len(main.producers) == 6
    assert len({id(node.input(1).data) for node in main.nodes[::2]}) == 1
    assert main.tensors[:3] == module.main.tensors
    assert [tensor.index for tensor in main.tensors] == list(range(len(main.tensors)))


@pytest.mark.parametrize("rows", [1, 3])
def test_nested_composites_match_the_oracle_at_any_size(rows):
    model, x = format.write(Module((chain(1, 2), chain(2, 2), affine()))), X * np.float32(range(1, rows + 1))[:, None]
    assert_matches(oracle.make_calls(litejit.Interpreter(model_content=model), [[x]])[0], oracle.run(model, x))


def test_a_result_may_be_an_input_a_constant_or_another_result():
    main, body = format.Builder(), format.Builder()
    x = body.input(X.shape)
    y = body.apply(ops.Neg(), x)
    module = Module(
        (main.graph(call(main, 1, main.input(X.shape), outputs=4)), body.graph([x, body.constant(X + 1), y, y]))
    )
    assert_matches(Reference(module)(X), [X, X + 1, -X, -X], 0)


def test_a_decomposition_reads_stored_values_with_its_own_scales():
    main, body = format.Builder(), format.Builder()
    x = body.input((8,), "int8", Quantization.of(0.1, -5))
    y = body.apply(ops.Tanh(), x, quantization=Quantization.of(1 / 128))
    outer = call(main, 1, main.input((8,), "int8", Quantization.of(0.5, 3)))
    check(Module((main.graph(main.apply(ops.Dequantize(), *outer, dtype="float32")), body.graph(y))), np.int8(range(8)))


def test_a_composite_runs_inside_a_branch():
    main = format.Builder()
    y = main.apply(ops.If(1, 2), main.input((), bool), main.input(X.shape), dtype="float32", shape=X.shape)
    check(Module((main.graph(y), chain(2, 2), affine())), np.array(True), X)


def _with_two_results():
    graph = affine()
    return replace(graph, outputs=graph.outputs * 2)


REFUSED = {
    "no graph 5": lambda: (chain(5),),
    "part of its own decomposition": lambda: (chain(1), chain(2), chain(1)),
    "nested more than 32 deep": lambda: (*(chain(level + 1) for level in range(40)), affine()),
    "expand past the limit": lambda: (*(chain(level + 1, level + 1) for level in range(30)), affine()),
    "its decomposition has": lambda: (chain(1), _with_two_results()),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_composites_are_refused(message):
    with pytest.raises(ValueError, match=message):
        inline_composites(Module(REFUSED[message]()))
