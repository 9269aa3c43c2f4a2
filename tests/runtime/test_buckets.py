"""New lengths run on a bucket's plan, and give the same bits as their own plans."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import litejit
from litejit import ops
from litejit.delegate.cpu import objects
from litejit.format import Builder, read, write
from litejit.graph import Quantization
from litejit.passes import buckets
from litejit.runtime.instance import Instance
from tests.cases.case import assert_matches
from tests.runtime import sequences
from tests.runtime.sequences import ANY_TYPE, FLOAT_ONLY, UNFIT, VALID, conv, depthwise, graph_of, samples, step

LENGTHS = 64, 41, 42, 43, 63  # the first gets a plan of its own; then a bucket serves each remainder by the strides


def on_bucket(model):
    (part, *_) = model._idle[0]._workspace.plan.partitions or [None]
    return hasattr(part and part.executable, "bucket")


def check(graph, lengths=LENGTHS, height=1, longest=None, **options):
    """Compare each length with the reference and with its own plan. Gives whether each ran on a bucket."""
    model, reference = litejit.load(graph, cache=False, **options), litejit.load(graph, reference=True)
    dtype, used = graph.inputs[0].dtype, []
    for length in lengths:
        x = samples(length, dtype, height)
        if used:  # leaves the worst in the padding
            model(
                np.full_like(
                    samples(longest or max(lengths) + 1, dtype, height), np.nan if dtype == np.float32 else 127
                )
            )
        found = model.run([x])
        used.append(on_bucket(model))
        assert_matches(found, reference.run([x]), 1e-4)
        assert [y.tobytes() for y in found] == [y.tobytes() for y in Instance(model.engine).call(0, [x])]
    return used[1:]


@pytest.fixture(autouse=True)
def never_steady(monkeypatch):
    monkeypatch.setattr(buckets, "STEADY_CALLS", buckets.RECENT_CALLS)


@pytest.mark.parametrize("dtype", [np.float32, np.int8])
@pytest.mark.parametrize("steps", ANY_TYPE.values(), ids=ANY_TYPE)
def test_a_bucket_equals_the_lengths_own_plan(steps, dtype):
    assert all(check(graph_of(steps, dtype)))


@pytest.mark.parametrize("steps", FLOAT_ONLY.values(), ids=FLOAT_ONLY)
def test_a_bucket_moves_values_and_follows_shapes(steps):
    assert all(check(graph_of(steps), LENGTHS[:3]))


@pytest.mark.parametrize("steps", UNFIT.values(), ids=UNFIT)
def test_what_padding_would_change_gets_its_own_plan(steps):
    assert not any(check(graph_of(steps), LENGTHS[:2]))


@pytest.mark.parametrize("seed", range(16))
def test_random_graphs_give_the_same_bits_on_any_plan(seed):
    generator = np.random.default_rng(seed)
    dtype, height = (np.float32, np.int8)[seed % 2], (1, 1, 6)[seed % 3]
    lengths = generator.choice(range(100, 200), 3, replace=False).tolist()
    check(graph_of(sequences.random_steps(generator), dtype, height), lengths, height)


def test_a_quantized_product_keeps_an_open_last_axis():
    assert all(check(graph_of([sequences.LAST, step(ops.ReduceProd(), [2])], np.int8), LENGTHS[:3]))


def test_a_row_too_short_for_the_buckets_vectors_gets_its_own_plan():
    assert check(graph_of(ANY_TYPE["a softmax over time"]), [64, 40, 3, 1]) == [True, False, False]


@pytest.mark.parametrize("after", [[], [depthwise(3)]], ids=["alone", "fused with a depthwise layer"])
def test_winograd_is_chosen_as_in_the_lengths_own_plan(after):
    layers = [conv(1, channels=32), conv(3, padding=VALID, height=3, channels=32), *after]
    assert check(graph_of(layers, height=10), [50, 41, 3], height=10) == [not after, False]


def test_a_layer_of_few_channels_rounds_as_it_does_when_fused():
    assert check(graph_of([conv(3), depthwise(3)], height=2), LENGTHS[:2], height=2) == [False]


def test_a_model_that_takes_only_multiples_gets_such_a_bucket():
    assert all(check(graph_of([step(ops.Reshape(), [1, 1, -1, 3 * 8]), conv(3)]), [63, 39, 54], longest=66))


def test_two_lengths_may_come_apart():
    builder = Builder()
    a, b = (builder.input((1, 4, 8), signature=(1, -1, 8)) for _ in range(2))
    graph = builder.graph(builder.apply(ops.BatchMatmul(adj_y=True), a, b))
    model, reference = litejit.load(graph), litejit.load(graph, reference=True)
    for lengths in (20, 20), (30, 30), (30, 21), (17, 31):
        inputs = [sequences.noise(1, length, 8) for length in lengths]
        assert_matches(model.run(inputs), reference.run(inputs), 1e-5)
        assert on_bucket(model) == (lengths != (20, 20))


def test_a_dynamic_range_convolution_takes_its_scale_from_the_true_length():
    weights = np.int8(sequences.noise(8, 1, 3, 8) * 30)

    def layer(builder, x):
        stored = builder.constant(weights, Quantization.of(0.01))
        return builder.apply(ops.Conv2D(padding=VALID), x, stored, sequences.noise(8))

    assert all(check(graph_of([layer]), LENGTHS[:3]))


def test_threads_share_a_long_bucket():
    assert all(check(graph_of([conv(5, channels=32), conv(3, 2)], np.int8), [9000, 20_001, 5000], threads=2))


def test_a_hundred_lengths_take_one_bucket_and_no_more_code(compiles, monkeypatch):
    model = litejit.load(graph_of([*ANY_TYPE["attention"], *ANY_TYPE["a pooled head"]]))
    for length in 100, 130:
        model(samples(length))
    monkeypatch.setattr(objects, "generate", None)
    for length in range(131, 231):
        model(samples(length))
    assert len(compiles) == 2


def test_a_length_in_steady_use_gets_its_own_plan(compiles, monkeypatch):
    monkeypatch.setattr(buckets, "STEADY_CALLS", 3)
    model, x = litejit.load(graph_of(ANY_TYPE["a pooled head"])), samples(5000)
    model(samples(4000))
    results, counts = zip(*((model(x).tobytes(), len(compiles)) for _ in range(6)), strict=True)
    assert counts == (2, 2, 2, 3, 3, 3)
    assert len(set(results)) == 1


def test_a_profile_is_of_the_lengths_own_plan():
    model = litejit.load(graph_of([conv(3)]))
    for length in 100, 130:
        model(samples(length))
    assert "MASK" not in str(model.profile(samples(90), runs=1))


def test_the_interpreter_shows_the_true_shapes_and_intermediates(allocated):
    graph = graph_of(ANY_TYPE["a pooled head"], np.int8)
    content = write(graph)
    interpreter, features = allocated(content), read(content).main.nodes[0].output.index
    expected = litejit.load(content, outputs=[features], reference=True)
    for length in 300, 277, 311:
        x = samples(length, np.int8)
        interpreter.resize_tensor_input(interpreter.get_input_details()[0]["index"], x.shape)
        interpreter.allocate_tensors()
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
        interpreter.invoke()
        assert interpreter.get_tensor_details()[features]["shape"].tolist() == [1, 1, (length + 1) // 2, 8]
        assert_array_equal(interpreter.get_tensor(features), expected(x), strict=True)


def test_each_row_of_a_batch_runs_on_the_bucket():
    graph = graph_of(ANY_TYPE["strided"], np.int8)
    model, reference = litejit.load(graph), litejit.load(graph, reference=True)
    for length in 300, 277:
        x = np.concatenate([samples(length, np.int8), samples(length + 1, np.int8)[:, :, 1:]])
        assert_array_equal(model(x), reference(x), strict=True)
    assert on_bucket(model)


def test_a_length_that_the_model_refuses_is_refused():
    model = litejit.load(graph_of(FLOAT_ONLY["a table of positions"]))
    for length in 50, 99:
        model(samples(length))
    with pytest.raises(ValueError, match="the slice 0:101 is out of range"):
        model(samples(101))


def test_only_a_true_index_can_be_out_of_range():
    builder = Builder()
    ids = builder.input((1, 4), np.int32, signature=(1, -1))
    table = sequences.noise(5, 3)
    model = litejit.load(builder.graph(builder.apply(ops.Gather(), table, builder.apply(ops.Sub(), ids, np.int32(1)))))
    for length in 20, 21:  # the padding's zeros become -1
        assert_array_equal(model(np.full((1, length), 3, np.int32)), np.broadcast_to(table[2], (1, length, 3)))
    with pytest.raises(RuntimeError, match="out of range"):
        model(np.full((1, 22), 6, np.int32))


def test_a_model_with_state_gets_its_own_plans():
    def recurrent(builder, x):
        weights = sequences.noise(3, 8), sequences.noise(3, 3), sequences.noise(3), builder.variable((1, 3))
        return builder.apply(ops.UnidirectionalSequenceRnn(), step(ops.Reshape(), [1, -1, 8])(builder, x), *weights)

    graph = graph_of([recurrent])
    model, reference = litejit.load(graph), litejit.load(replace(graph), reference=True)
    for length in 6, 7, 5:
        assert_matches(model.run([samples(length)]), reference.run([samples(length)]), 1e-4)
    assert not on_bucket(model)
