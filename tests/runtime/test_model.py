import io

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import litejit
from litejit import ops
from litejit.format import Builder, read
from litejit.graph import RESOURCE
from tests.reference import Reference
from tests.runtime import graphs
from tests.runtime.graphs import inputs_for


def reference(content, *arrays):
    return Reference(read(content))(*arrays)[0]


SOURCES = {
    "path": lambda path: path,
    "string": str,
    "bytes": lambda path: path.read_bytes(),
    "bytearray": lambda path: bytearray(path.read_bytes()),
    "memoryview": lambda path: memoryview(path.read_bytes()),
    "file": lambda path: io.BytesIO(path.read_bytes()),
    "module": lambda path: read(path.read_bytes()),
    "graph": lambda path: read(path.read_bytes()).main,
}


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_every_kind_of_source_loads(source, tmp_path):
    path = tmp_path / "model.tflite"
    path.write_bytes(graphs.classifier())
    model = litejit.load(source(path))
    (x,) = inputs_for(model)
    assert_array_equal(model(x), reference(graphs.classifier(), x), strict=True)


BAD_LOADS = {
    "missing file": ("nowhere.tflite", {}, ValueError, "cannot open 'nowhere.tflite'"),
    "not a model": (b"hello, world", {}, ValueError, "tflite"),
    "text file": (io.StringIO("text"), {}, TypeError, "binary mode"),
    "threads": (None, {"threads": 1.5}, ValueError, "threads"),
    "precision": (None, {"precision": "double"}, ValueError, "float32, half"),
    "isa": (None, {"isa": "z80"}, ValueError, "z80"),
    "signature": (None, {"signature": "other"}, ValueError, r"no signature 'other'.*\['classify'\]"),
    "output name": (None, {"outputs": ["other"]}, ValueError, "no tensors are named 'other'"),
    "output index": (None, {"outputs": [-1]}, ValueError, "no tensor -1"),
    "strict reference": (None, {"strict": True, "reference": True}, ValueError, "strict"),
}


@pytest.mark.parametrize(("source", "options", "error", "message"), BAD_LOADS.values(), ids=BAD_LOADS)
def test_a_bad_load_names_its_cause(source, options, error, message):
    with pytest.raises(error, match=message):
        litejit.load(source or graphs.classifier(), **options)


BAD_CALLS = {
    "floats for int8": ([np.zeros((1, 8, 8, 3))], r"float64; it takes round\(x / 0.0078125 \+ 0\) as int8"),
    "uint8 for int8": ([np.zeros((1, 8, 8, 3), np.uint8)], "was given uint8"),
    "integers out of range": ([np.full((1, 8, 8, 3), 200)], "values from 200 to 200"),
    "no batch dimension": ([np.zeros((8, 8, 3), np.int8)], r"x\[None\]"),
    "wrong channels": ([np.zeros((1, 8, 8, 4), np.int8)], r"node 0 \(CONV_2D\)"),
    "no input": ([], "takes the inputs"),
    "two inputs": ([np.zeros((1, 8, 8, 3), np.int8)] * 2, "2 by position"),
}


@pytest.mark.parametrize(("arrays", "message"), BAD_CALLS.values(), ids=BAD_CALLS)
def test_a_bad_call_names_its_cause_and_harms_nothing(arrays, message):
    model = litejit.load(graphs.classifier())
    with pytest.raises(ValueError, match=message):
        model(*arrays)
    (x,) = inputs_for(model)
    assert_array_equal(model(x), reference(graphs.classifier(), x))


def test_inputs_go_by_position_or_name_and_may_be_lists():
    subtract, multiply = (litejit.load(graphs.calculator(), signature=key) for key in ("subtract", "multiply"))
    x, y = [[1, 2, 3, 4]], np.full((1, 4), 2.5)
    assert (subtract.input_names, subtract.output_names) == (("x", "y"), ("result", "positive"))
    for results in subtract(x, y), subtract(y=y, x=x), subtract(x, y=y):
        assert_array_equal(results, np.float32([[[-1.5, -0.5, 0.5, 1.5]], [[0, 0, 0.5, 1.5]]]), strict=True)
    assert_array_equal(multiply(x, y)[0], [[2.5, 5, 7.5, 10]])
    with pytest.raises(ValueError, match=r"\['x', 'y'\], but was given 'x', 'z'"):
        subtract(x=x, z=y)


@pytest.mark.parametrize("side", [8, 256], ids=["copied", "bound"])
def test_results_belong_to_the_caller(side):
    model = litejit.load(graphs.classifier(side), outputs=["conv"])
    first = model(*inputs_for(model))
    kept = first.copy()
    model(*inputs_for(model, seed=1))[...] = 0
    assert_array_equal(first, kept)


def test_any_tensors_can_be_the_outputs():
    wanted = ["logits", "image", "conv", "conv/bias", "logits"]
    model, slow = (litejit.load(graphs.classifier(), outputs=wanted, reference=flag) for flag in (False, True))
    (x,) = inputs_for(model)
    results = model(x)
    assert [result.shape for result in results] == [(1, 5), (1, 8, 8, 3), (1, 8, 8, 16), (16,), (1, 5)]
    assert_array_equal(results[1], x)
    for result, expected in zip(results, slow(x), strict=True):
        assert_array_equal(result, expected)


def test_state_lasts_until_reset_and_belongs_to_one_model():
    model, other, x = litejit.load(graphs.accumulator()), litejit.load(graphs.accumulator()), np.ones((1, 4))
    assert [model(x)[0, 0], model(x)[0, 0], other(x)[0, 0]] == [22, 24, 22]
    model.profile(x, runs=2)
    assert model(x)[0, 0] == 26
    model.reset()
    assert model(x)[0, 0] == 22


@pytest.mark.parametrize(("flag", "expected"), [(True, 123), (False, 4)])
def test_control_flow(flag, expected):
    assert litejit.load(graphs.branching())([flag], [3.0]) == [expected]


def test_a_custom_operator_runs_between_partitions_and_follows_its_registration():
    content, x = graphs.with_custom("Scale"), np.ones((1, 4))
    with pytest.raises(ValueError, match="does not have: Scale"):
        litejit.load(content)
    litejit.register_operator("Scale", lambda x, options: x * options[0])
    first = litejit.load(content)
    litejit.register_operator("Scale", lambda x, options: -x)
    assert (first(x)[0, 0], litejit.load(content)(x)[0, 0]) == (12, -4)


def test_strict_mode_lists_what_the_delegate_leaves():
    litejit.register_operator("Same", lambda x, options: x)
    litejit.load(graphs.classifier(), strict=True)
    with pytest.raises(RuntimeError, match=r"strict mode.*\n  node 1 \(Same\): .+$"):
        litejit.load(graphs.with_custom("Same"), strict=True)


@pytest.mark.parametrize("slow", [False, True], ids=["delegate", "reference"])
def test_an_index_out_of_range_names_its_node(slow):
    model = litejit.load(graphs.lookup(), reference=slow)
    with pytest.raises(RuntimeError, match=r"node 0 \(GATHER\)"):
        model([[0, 10, 1]])
    assert_array_equal(model([[0, 9, 1]])[0], graphs.weights(10, 16)[[0, 9, 1]])


def test_an_open_length_is_compiled_at_the_first_call():
    model = litejit.load(graphs.audio())
    for length in 5, 77, 6:
        x = np.random.default_rng(length).integers(-128, 128, (1, 1, length, 4), np.int8)
        assert_array_equal(model(x), reference(graphs.audio(), x), strict=True)


def test_a_variables_handle_cannot_be_an_input_or_output():
    builder = Builder()
    handle = builder.input((), RESOURCE)
    for source, outputs in (builder.graph(handle), None), (graphs.accumulator(), ["handle"]):
        with pytest.raises(ValueError, match="a variable's handle"):
            litejit.load(source, outputs=outputs)


def test_an_arena_past_the_limit_is_refused_before_anything_is_compiled(compiles):
    builder = Builder()
    x = builder.input((1, 2**14, 2**14, 1))
    branches = [builder.apply(ops.Add(), x, np.float32([step])) for step in range(5)]
    with pytest.raises(ValueError, match=r"arena of [\d,]+ bytes.*the limit is 4,294,967,296"):
        litejit.load(builder.graph(builder.apply(ops.AddN(), *branches)))
    assert not compiles


def test_one_output_needs_no_list():
    assert litejit.load(graphs.accumulator(), outputs="total")(np.ones((1, 4))).tolist() == [[11] * 4]
