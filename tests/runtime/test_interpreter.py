"""What the Interpreter does beyond TFLite's. test_differential.py has what they do alike."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import litejit
from litejit import ops
from litejit.delegate.cpu import pool
from litejit.format import Builder, write
from litejit.graph import Module
from tests.runtime import graphs


def indices(interpreter):
    return {entry["name"]: entry["index"] for entry in interpreter.get_tensor_details()}


def expected(name, x):
    return litejit.load(graphs.classifier(), outputs=[name], reference=True)(x)


def image(rows=1, seed=0):
    return np.random.default_rng(seed).integers(-128, 128, (rows, 8, 8, 3), np.int8)


@pytest.mark.parametrize("rows", [1, 3])
def test_an_intermediate_is_that_of_the_last_invoke_whatever_has_changed_since(rows, allocated):
    interpreter = allocated(graphs.classifier())
    at = indices(interpreter)
    interpreter.resize_tensor_input(0, [rows, 8, 8, 3])
    interpreter.allocate_tensors()
    first, second = image(rows), image(rows, seed=1)
    interpreter.set_tensor(0, first)
    interpreter.invoke()
    interpreter.tensor(0)()[...] = second
    for name in "features", "conv", "scores":
        assert_array_equal(interpreter.get_tensor(at[name]), expected(name, first), strict=True)
    assert_array_equal(interpreter.get_tensor(0), second)
    interpreter.invoke()
    for name in "features", "conv", "logits", "scores":
        assert_array_equal(interpreter.get_tensor(at[name]), expected(name, second))
    assert interpreter.get_tensor_details()[at["conv"]]["shape"].tolist() == [rows, 8, 8, 16]


@pytest.mark.parametrize("through_view", [False, True])
def test_a_large_input_keeps_both_its_last_and_its_next_value(through_view, allocated):
    content = graphs.chain((1, 40_000), *[(ops.Add(), np.float32([1]))] * 5)
    interpreter = allocated(content)
    for turn, intermediate in enumerate((2, 2, 4, 6, 6, 8), start=1):
        interpreter.invoke()
        interpreter.invoke()
        if through_view:
            interpreter.tensor(0)()[...] += 10
        else:
            interpreter.set_tensor(0, interpreter.get_tensor(0) + 10)
        before = 10 * (turn - 1)
        found = [np.unique(interpreter.get_tensor(index)).tolist() for index in (0, intermediate, 10)]
        assert found == [[before + 10], [before + intermediate // 2], [before + 5]]


def test_an_intermediate_is_computed_again_only_the_first_time(compiles, allocated):
    interpreter = allocated(graphs.classifier())
    features = indices(interpreter)["features"]
    for _ in range(3):
        interpreter.resize_tensor_input(0, [1, 8, 8, 3])
        interpreter.allocate_tensors()
        interpreter.invoke()
        interpreter.get_tensor(features)
    assert len(compiles) == 2
    assert [tensor.index for tensor in interpreter._interpreter.main.workspace.plan.outputs[1:]] == [features]


def test_preserving_all_tensors_takes_one_plan(compiles, allocated):
    interpreter = allocated(graphs.classifier(), experimental_preserve_all_tensors=True)
    interpreter.set_tensor(0, image())
    interpreter.invoke()
    for name in "conv", "pool", "logits":
        assert_array_equal(interpreter.get_tensor(indices(interpreter)[name]), expected(name, image()))
    assert len(compiles) == 1


def test_walking_the_whole_graph_takes_few_plans(compiles, allocated):
    interpreter = allocated(graphs.chain((1, 4), *[(ops.Add(), np.float32([1]))] * 40))
    interpreter.invoke()
    assert [interpreter.get_tensor(index)[0, 0] for index in range(2, 81, 2)] == list(range(1, 41))
    assert len(compiles) == 10


def test_an_intermediate_of_a_stateful_model_does_not_advance_the_state(allocated):
    interpreter = allocated(graphs.accumulator())
    at, output = indices(interpreter), interpreter.get_output_details()[0]["index"]
    interpreter.set_tensor(0, np.ones((1, 4), np.float32))
    interpreter.invoke()
    interpreter.invoke()
    assert [interpreter.get_tensor(index)[0, 0] for index in (at["before"], at["total"], output)] == [11, 12, 24]
    interpreter.invoke()
    assert [interpreter.get_tensor(index)[0, 0] for index in (at["before"], at["total"], output)] == [12, 13, 26]
    with pytest.raises(ValueError, match="no value that can be read"):
        interpreter.get_tensor(at["handle"])


def test_a_constant_can_be_read_but_not_changed(allocated):
    interpreter = allocated(graphs.classifier())
    bias = indices(interpreter)["conv/bias"]
    assert not interpreter.tensor(bias)().flags.writeable
    with pytest.raises(ValueError, match="is a constant"):
        interpreter.set_tensor(bias, interpreter.get_tensor(bias))


def test_shapes_that_do_not_propagate_are_named_and_can_be_put_right(allocated):
    interpreter = allocated(graphs.classifier())
    interpreter.resize_tensor_input(0, [1, 16, 16, 3])
    with pytest.raises(RuntimeError, match=r"node 2 \(RESHAPE\).*\[1, 2, 2, 16\].*\[1, 16\]"):
        interpreter.allocate_tensors()
    interpreter.resize_tensor_input(0, [1, 8, 8, 3])
    interpreter.allocate_tensors()
    interpreter.invoke()


def test_a_live_runner_does_not_block_invoke(allocated):
    interpreter = allocated(graphs.classifier())
    runner = interpreter.get_signature_runner()
    interpreter.invoke()
    assert_array_equal(runner(picture=image(4))["classes"], expected("scores", image(4)))


@pytest.mark.parametrize(("given", "used"), [(None, 1), (0, 1), (np.int64(1), 1), (-1, None), (64, None)])
def test_thread_counts(given, used, allocated):
    engine = allocated(graphs.classifier(), num_threads=given)._interpreter.instance.engine
    assert engine.backend.threads == (used or pool.available_threads())


def test_setting_the_threads_keeps_values_and_state(allocated):
    interpreter = allocated(graphs.accumulator())
    output = interpreter.get_output_details()[0]["index"]
    interpreter.set_tensor(0, np.ones((1, 4), np.float32))
    interpreter.invoke()
    interpreter._interpreter.SetNumThreads(2)
    assert interpreter.get_tensor(output)[0, 0] == 22
    interpreter.invoke()
    assert interpreter.get_tensor(output)[0, 0] == 24


@pytest.mark.parametrize(
    ("resolver", "partitions"), [("AUTO", 1), ("BUILTIN_WITHOUT_DEFAULT_DELEGATES", 1), ("BUILTIN_REF", 0)]
)
def test_each_partition_is_listed_as_a_delegate(resolver, partitions, allocated):
    interpreter = allocated(graphs.classifier(), experimental_op_resolver_type=litejit.OpResolverType[resolver])
    assert [entry["op_name"] for entry in interpreter._get_ops_details()[5:]] == ["DELEGATE"] * partitions


def test_strict_mode_and_custom_operators(allocated):
    content = graphs.with_custom("Negate")
    interpreter = litejit.InterpreterWithCustomOps(model_content=content)
    litejit.register_operator("Negate", lambda x, options: -x, lambda shape, options: [shape])
    interpreter.resize_tensor_input(0, [2, 4])
    interpreter.allocate_tensors()
    interpreter.invoke()
    assert_array_equal(interpreter.get_tensor(interpreter.get_output_details()[0]["index"]), np.full((2, 4), -2))
    with pytest.raises(RuntimeError, match=r"strict mode(?s:.*)node 1 \(Negate\)"):
        allocated(content, strict=True)


REFUSALS = {
    "a missing delegate": (lambda: litejit.load_delegate("libmissing.so.1"), OSError, "cannot use the delegate"),
    "a library that loads": (
        lambda: litejit.load_delegate(np.random.mtrand.__file__),
        ValueError,
        "cannot use the delegate",
    ),
    "delegates": (lambda: litejit.Interpreter(None, graphs.classifier(), [object()]), ValueError, "its own delegate"),
    "registerers": (lambda: litejit.InterpreterWithCustomOps(["f"]), ValueError, "register_operator"),
    "the native handle": (lambda: litejit.Interpreter(None, graphs.classifier())._native_handle(), RuntimeError, "C"),
}


@pytest.mark.parametrize(("action", "error", "message"), REFUSALS.values(), ids=REFUSALS)
def test_native_extensions_are_refused_clearly(action, error, message):
    with pytest.raises(error, match=message):
        action()


def test_a_subclass_may_use_any_attribute_names():
    class Mine(litejit.Interpreter):
        def __init__(self):
            super().__init__(model_content=graphs.classifier())
            for name in [*vars(self), "_lock", "_main", "_core", "_views", "_subgraph"]:
                if not name.startswith("_Interpreter__"):
                    setattr(self, name, None)

    interpreter = Mine()
    runner = interpreter.get_signature_runner()
    assert_array_equal(runner(picture=image())["classes"], expected("scores", image()))
    assert runner._subgraph_index == 0
    assert_array_equal(interpreter.get_tensor(indices(interpreter)["pool"]), expected("pool", image()))


def test_preserved_tensors_include_those_inside_a_composite(allocated):
    inner, main = Builder(), Builder()
    doubled = inner.apply(ops.Mul(), inner.input((3,)), np.float32(2))
    composite = ops.OPERATORS["STABLEHLO_COMPOSITE"]("example.twice", 1)
    y = main.apply(composite, main.apply(composite, main.input((3,)), shape=(3,)), shape=(3,))
    content = write(Module((main.graph(y), inner.graph(inner.apply(ops.Neg(), doubled)))))
    interpreter = allocated(content, experimental_preserve_all_tensors=True)
    for x in np.float32([[1, 2, 3], [4, 5, 6]]):
        interpreter.set_tensor(0, x)
        interpreter.invoke()
        assert_array_equal(interpreter.get_tensor(doubled.index, 1), -4 * x)


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_large_input_may_be_set_again_before_the_last_results_are_read(nodes):
    x = np.arange(40_000, dtype=np.float32)
    interpreter = litejit.Interpreter(model_content=graphs.chain(x.shape, *[(ops.Neg(),)] * nodes))
    interpreter.allocate_tensors()
    for turn in range(3):
        interpreter.set_tensor(0, x + turn)
        interpreter.invoke()
        interpreter.tensor(0)()[...] = 7
        assert_array_equal(interpreter.get_tensor(nodes), (x + turn) * (-1) ** nodes)
    assert_array_equal(interpreter.get_tensor(1), -(x + 2))


def test_a_huge_input_of_a_light_model_has_one_buffer():
    builder = Builder()
    inner = builder.apply(ops.Neg(), builder.input((2**19,)))
    interpreter = litejit.Interpreter(model_content=write(builder.graph(builder.apply(ops.Abs(), inner))))
    interpreter.allocate_tensors()
    source, (index,) = interpreter.get_input_details()[0]["index"], interpreter._get_op_details(0)["outputs"]
    for value in 1, 2:
        interpreter.set_tensor(source, np.full(2**19, value, np.float32))
        if value == 2:
            with pytest.raises(ValueError, match="read it before set_tensor"):
                interpreter.get_tensor(index)
        interpreter.invoke()
    assert (interpreter.get_tensor(index) == -2).all()
