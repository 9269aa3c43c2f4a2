"""`litejit verify` must pass right models, and find each kind of fault that is put into a compiled one."""

import numpy as np
import pytest

import litejit
from litejit import ops
from litejit.api.model import Model
from litejit.cli.checking import tflite
from litejit.cli.checking.model import check
from litejit.cli.checking.nodes import Disagreement, Mismatch, Subject
from litejit.cli.checking.tflite_bugs import known_bug
from litejit.format import Builder, read, write
from litejit.graph import Quantization, Tensor
from litejit.ops.sampling import RandomUniform
from litejit.ops.tolerances import FLOAT
from tests import oracle
from tests.runtime import graphs

ONE = np.float32([1])


@pytest.fixture
def fault(monkeypatch):
    """Gives a function that takes `change(results by tensor index, inputs)`, which then alters every compiled run."""
    run = Model.run

    def install(change):
        def faulty(model, inputs):
            results = run(model, inputs)
            if not model.engine.options.reference:
                change({y.index: result for y, result in zip(model.outputs, results, strict=True)}, inputs)
            return results

        monkeypatch.setattr(Model, "run", faulty)

    return install


@pytest.fixture
def in_this_process(monkeypatch):
    monkeypatch.setattr(tflite, "in_new_process", lambda function, *arguments: function(*arguments))


def verdict(content, rows=None, by_tflite=False):
    model = litejit.load(content)
    return "\n".join(check(model, graphs.inputs_for(model, rows), content if by_tflite else None))


def adding(amount, index, unless=None):
    def change(results, _inputs):
        if index in results and unless not in results:
            results[index].flat[-1] += amount

    return change


def arg_max():
    builder = Builder()
    x = builder.apply(
        ops.Mul(), builder.input((1, 1000)), np.linspace(0, 9, 1000, dtype=np.float32) ** 4, name="n" * 99
    )
    return write(builder.graph(builder.apply(ops.ArgMax(), x, np.int32(1), dtype=np.int64, name="best;" * 99)))


def requantizing():
    builder = Builder()
    x = builder.apply(ops.Mul(), builder.input((1, 8)), np.float32([3]))
    x = builder.apply(ops.Quantize(), x, dtype=np.int8, quantization=Quantization.of(0.05))
    x = builder.apply(ops.Reshape(), x, np.int32([1, 8]))
    return write(builder.graph(x))


def noisy():
    builder = Builder()
    noise = builder.apply(RandomUniform(), np.int32([1, 4]), dtype=np.float32)
    return write(builder.graph(builder.apply(ops.Add(), builder.input((1, 4)), noise)))


SOUND = [graphs.classifier, graphs.accumulator, graphs.branching, graphs.calculator, arg_max, requantizing, noisy]


@pytest.mark.parametrize("build", SOUND)
def test_sound_models_agree(build):
    assert verdict(build()).startswith("litejit agrees with the reference: ")


def test_one_step_in_one_integer_is_found_at_its_node(fault):
    fault(adding(1, read(graphs.classifier()).main.nodes[1].output.index))
    with pytest.raises(Disagreement, match=r"differ at node 1 \(MAX_POOL_2D\): 1 of the 16 values"):
        verdict(graphs.classifier())


@pytest.mark.parametrize("error", [1e-2, np.nan, np.inf])
def test_a_float_past_its_tolerance_is_found(error, fault):
    fault(adding(error, 2))
    with pytest.raises(Disagreement, match=r"differ at node 0 \(SUB\)"):
        verdict(graphs.calculator())


def test_an_error_within_the_tolerance_is_not_held_against_later_nodes(fault):
    # The second node subtracts nearly all of the first one's result, of which a small share is then a large one.
    content = graphs.chain((1, 4), (ops.Add(), ONE * 1000), (ops.Sub(), ONE * 1000))
    first, second = (node.output.index for node in read(content).main.nodes)

    def change(results, _inputs):
        for index in {first, second} & set(results):
            results[index] += 0.5 * (first in results)

    fault(change)
    model = litejit.load(content)
    subject = Subject(model.module, 0, graphs.inputs_for(model), model.engine.options)
    found = subject.compiled(subject.tensors)
    assert not list(subject.mismatches(found, subject.reference(found)))
    assert Mismatch.of(subject.tensors[1], found[subject.tensors[1]], subject.inputs[subject.graph.inputs[0]], FLOAT)


def test_an_index_that_is_off_by_one_is_found_and_its_name_is_short(fault):
    fault(adding(-1, read(arg_max()).main.outputs[0].index))
    with pytest.raises(Disagreement, match=r"node 1 \(ARG_MAX\).*'(best;){7}be\.\.\.'.* by up to 1 where 0 is allowed"):
        verdict(arg_max())


def test_a_fault_that_shows_only_in_a_fused_step_is_found(fault):
    content = graphs.chain((1, 4), *[(ops.Add(), ONE), (ops.Abs(),)] * 2)
    *_, hidden, last = (node.output.index for node in read(content).main.nodes)
    fault(adding(1, last, unless=hidden))
    with pytest.raises(Disagreement, match=r"node 3 \(ABS\) is right alone, but not in the step of nodes 0-3"):
        verdict(content)


def test_a_fault_that_shows_only_in_the_real_call_is_found(fault):
    graph = read(graphs.classifier()).main
    fault(adding(1, graph.outputs[0].index, unless=graph.nodes[0].output.index))
    with pytest.raises(Disagreement, match="outputs differ from those of its steps"):
        verdict(graphs.classifier())


@pytest.mark.parametrize("build", [graphs.classifier, graphs.dense, graphs.accumulator, requantizing])
def test_rows_that_change_places_are_found(build, fault):
    assert verdict(build(), rows=3).endswith("Each of the 3 rows equals its single run.")

    def change(results, inputs):
        for result in results.values() if len(inputs[0]) > 1 else ():
            result[1:] = result[:0:-1].copy()

    fault(change)
    with pytest.raises(Disagreement, match=r"row 1 of the batch differs|differ at node"):
        verdict(build(), rows=3)


def test_a_model_that_combines_its_rows_as_tflite_does_is_told_apart():
    assert "takes them as a whole" in verdict(graphs.chain((1, 4), (ops.Cumsum(), np.int32(0))), rows=3)


def flat_softmax():
    builder = Builder()
    x = builder.input((1, 1001), np.int8, Quantization.of(1e-4))
    return write(builder.graph(builder.apply(ops.Softmax(beta=1), x, quantization=Quantization.of(1 / 256, -128))))


@pytest.mark.skipif(not oracle.HAS_TFLITE_RUNTIME, reason="the bug is tflite-runtime's")
def test_a_known_bug_of_tflite_is_named_and_hides_no_fault(fault, in_this_process):
    assert "node 0 (SOFTMAX), where litejit agrees with its own reference" in verdict(flat_softmax(), by_tflite=True)
    fault(adding(1, 1))
    with pytest.raises(Disagreement, match="litejit and the reference differ"):
        verdict(flat_softmax(), by_tflite=True)


def test_any_other_mismatch_with_tflite_is_a_fault(fault, in_this_process):
    fault(adding(1, 2))
    with pytest.raises(Disagreement, match=r"litejit and (tflite_runtime|ai_edge_litert) differ at node 0 \(SUB\)"):
        verdict(graphs.calculator(), by_tflite=True)


def test_a_file_that_litejit_misreads_is_found(in_this_process):
    model = litejit.load(graphs.chain((1, 4), (ops.Add(), ONE)))
    with pytest.raises(Disagreement, match="read the file differently"):
        check(model, graphs.inputs_for(model), graphs.chain((1, 4), (ops.Sub(), ONE)))


@pytest.mark.parametrize(
    ("package", "error", "known"),
    [("ai_edge_litert", 1, True), ("ai_edge_litert", 2, False), ("tflite_runtime", 1, False)],
)
def test_only_litert_may_round_differently_and_only_by_a_step(package, error, known):
    node = read(graphs.dense()).main.nodes[-1]
    mismatch = Mismatch(node.output, np.int8([5]), np.int8([5 + error]), 0)
    assert (known_bug(package, node, {}, mismatch) is not None) == known


def test_large_integers_are_compared_exactly():
    assert Mismatch.of(Tensor("count", np.dtype(np.int64), (1,)), np.int64([2**60]), np.int64([2**60 + 1]), 0)
