"""A node whose table of options is absent, or of another kind."""

from functools import partial

import numpy as np
import pytest

from litejit import format, ops
from litejit.format import schema
from tests import oracle
from tests.cases import CASES
from tests.cases.case import assert_matches
from tests.format.editing import made, pack, unpack
from tests.reference import Reference


def _one_case_for_each_setting():
    """For each built-in operator that has options, the first few cases whose options differ."""
    found = {}
    for name, case in CASES.items():
        if "/float32/" in name or "/int32/" in name:
            node = case.graph.nodes[0]
            # A seed of 0 asks for a random one. With no activation, TFLite's LSTMs read scratch memory unwritten.
            repeatable = "seed" not in vars(node.op) and "LSTM" not in node.op.name
            if vars(node.op) and repeatable and node.op.name in schema.numbers("BuiltinOperator"):
                found.setdefault(node.op.name, {}).setdefault(node.op, name)
    return {operator: list(names.values())[:3] for operator, names in found.items()}


SETTINGS = _one_case_for_each_setting()


def _with_table(model, kind):
    model = unpack(model)
    node = model.subgraphs[0].operators[0]
    node.builtinOptionsType = schema.numbers("BuiltinOptions")[kind or "NONE"]
    node.builtinOptions, node.builtinOptions2Type, node.builtinOptions2 = kind and made(kind), 0, None
    return pack(model)


def _answer(run, failures):
    try:
        return run()
    except failures:
        return None


@pytest.mark.parametrize("operator", SETTINGS)
def test_a_node_without_options_gives_tflites_answer_if_it_has_one(operator):
    for case in map(CASES.get, SETTINGS[operator]):
        absent, foreign = (_with_table(case.model, kind) for kind in (None, "CallOptions"))
        for model in absent, foreign:
            expected = _answer(partial(oracle.run, model, *case.inputs), (oracle.Refused, oracle.Died))
            ours = _answer(partial(_run, model, case.inputs), ValueError)
            # A convolution's stride of 0 gives an empty tensor, and FAKE_QUANT's range of 0 gives NaN.
            if expected and all(np.isfinite(y).any() for y in expected):
                assert ours is not None
                assert_matches(ours, expected)


def _run(model, inputs):
    return Reference(format.read(model))(*inputs)


@pytest.mark.parametrize("kind", [None, "CallOptions"])
@pytest.mark.parametrize(
    "op",
    [
        ops.OneHot(axis=0),
        ops.Softmax(beta=0.0),
        ops.Add(pot_scale_int16=False),
        ops.MirrorPad(ops.MirrorMode.SYMMETRIC),
    ],
)
def test_the_options_are_zeros_and_not_defaults(op, kind):
    assert format.read(_with_table(CASES[SETTINGS[op.name][0]].model, kind)).main.nodes[0].op == op
