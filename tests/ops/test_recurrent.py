"""What one call of a case cannot show of the recurrent operators."""

from dataclasses import replace

import numpy as np
import pytest

from litejit import format, ops
from litejit.graph import Graph, Module, Quantization
from litejit.ops.tolerances import ROUNDED, is_hybrid
from tests import oracle
from tests.cases import CASES, select
from tests.cases.case import TOLERANCE, Case, assert_matches
from tests.cases.recurrent import BIDIRECTIONAL, lstm
from tests.reference import Reference

STATEFUL = select("lstm_step/*", "basic_lstm/*variables", "bidirectional_*", "rnn/*", "svdf/*")


@pytest.mark.parametrize("case", STATEFUL.values(), ids=STATEFUL)
def test_state_carries_over(case):
    calls = [[np.roll(x, shift) for x in case.inputs] for shift in range(7)]
    reference = Reference(case.module)
    # A hybrid layer quantizes its own state, where a last bit of NumPy's tanh can move a value by a whole step.
    tolerance = ROUNDED if is_hybrid(case.graph.nodes[0]) else TOLERANCE
    for inputs, expected in zip(calls, oracle.run_calls(case.model, calls), strict=True):
        assert_matches(reference(*inputs), expected, tolerance)


def with_inputs(case, changes):
    (node,) = case.graph.nodes
    inputs = tuple(replace(x, **changes[at]) if at in changes else x for at, x in enumerate(node.inputs))
    return Graph((replace(node, inputs=inputs),), case.graph.inputs, case.graph.outputs)


@pytest.mark.parametrize("scale", [2.0**-8, 2.0**-7, 3e-4, 7e-3])
def test_an_unusual_cell_scale_gives_nearly_what_a_usual_one_does(scale):
    case = CASES["lstm/int8/plain"]
    (y,) = Reference(Module((with_inputs(case, {19: {"quantization": Quantization.of(scale)}}),)))(*case.inputs)
    assert np.abs(y.astype(int) - case.expected[0]).max() <= 3


def test_a_cell_scale_too_fine_for_tanh_is_the_finest_that_is_not():
    case = CASES["lstm/int8/cell scale 2^-15"]
    case.check(Reference(Module((with_inputs(case, {19: {"quantization": Quantization.of(2**-19)}}),)))(*case.inputs))


def test_the_output_gate_of_8x8_8_sees_the_last_output():
    """The same layer in floats is the measure, since TFLite drops that term."""
    case = Case("8x8_8", lstm, ops.Lstm(), "int8", ("8x8_8", "coupled", "projection", "norm"), 2**-15)
    (node,) = case.graph.nodes
    real, x = format.Builder(), case.inputs[0]
    constants = [t and t.constant and t.data * (t.quant.scale if t.quantization else 1) for t in node.inputs]
    for at in range(13, 16):
        constants[at] = constants[at] * node.inputs[at + 8].quant.scale / 1024
    constants[17] = constants[17] * node.inputs[16].quant.scale / 2**15
    inputs = [
        None if t is None else np.float32(c) if t.constant else real.variable(t.shape)
        for t, c in zip(node.inputs, constants, strict=True)
    ]
    inputs[0] = real.input(x.shape)
    floats = Reference(Module((real.graph(real.apply(ops.Lstm(), *inputs)),)))
    integers = Reference(case.module)
    blind = Reference(Module((with_inputs(case, {8: {"data": 0 * node.inputs[8].data}}),)))
    errors = []
    for _ in range(6):
        wanted = ops.quantize(floats(ops.dequantize(x, node.input()))[0], node.output).astype(int)
        errors.append([np.abs(run(x)[0] - wanted).mean() for run in (integers, blind)])
    ours, without_the_term = np.mean(errors, 0)
    assert ours < 1
    assert ours < without_the_term


@pytest.mark.parametrize("purpose", ["auxiliary", "backward"])
@pytest.mark.parametrize("kind", ["float32", "hybrid"])
@pytest.mark.parametrize("family", BIDIRECTIONAL)
def test_both_ways_give_one_result_in_every_layout(family, kind, purpose):
    """TFLite gets each of these layers right in some layouts, which are cases, and wrong in others."""
    recipe, op = BIDIRECTIONAL[family]
    case = Case("layouts", recipe, op(time_major=True), kind, purpose)
    (node,) = case.graph.nodes
    expected = np.dstack(Reference(case.module)(*case.inputs))
    for time_major in True, False:
        merged = replace(node, op=op(time_major=time_major, merge_outputs=True), outputs=node.outputs[:1])
        reference = Reference(Module((Graph((merged,), case.graph.inputs, merged.outputs),)))
        axes = (0, 1, 2) if time_major else (1, 0, 2)
        assert_matches(reference(*(x.transpose(axes) for x in case.inputs)), [expected.transpose(axes)])


def test_an_auxiliary_input_of_another_depth():
    recipe, op = BIDIRECTIONAL["lstm"]
    case = Case("depths", recipe, op(), "float32", "auxiliary", (), 5)
    assert_matches(Reference(case.module)(*case.inputs), *oracle.ask(oracle.PLAIN, case.model, [case.inputs]))


def test_float16_weights():
    case = CASES["lstm/float32/plain"]
    halves = {at: case.graph.nodes[0].inputs[at].data.astype("float16") for at in range(1, 9)}
    narrow, wide = (
        with_inputs(case, {at: {"data": data.astype(dtype), "dtype": np.dtype(dtype)} for at, data in halves.items()})
        for dtype in ("float16", "float32")
    )
    assert_matches(Reference(Module((narrow,)))(*case.inputs), oracle.run(format.write(wide), *case.inputs))


def test_keyword_spotter(shared):
    model = (shared / "public/keyword_svdf.tflite").read_bytes()
    calls = [[x] for x in np.random.default_rng(0).integers(-3000, 3000, (12, 1, 96), "int16")]
    reference = Reference(format.read(model))
    for inputs, expected in zip(calls, oracle.run_calls(model, calls), strict=True):
        assert_matches(reference(*inputs), expected)
