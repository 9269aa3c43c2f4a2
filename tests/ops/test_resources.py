"""Hash tables, and the state of the random operators."""

from dataclasses import replace

import numpy as np
import pytest

import litejit
from litejit import format, ops
from litejit.graph import STRING, Module
from tests import oracle
from tests.cases import select
from tests.cases.case import assert_matches
from tests.cases.resources import NUMBERS, WORDS, handle, table_model

SEEDED = select("random_*/small seeds", "multinomial/*")


@pytest.mark.parametrize("case", SEEDED.values(), ids=SEEDED)
def test_a_seeded_stream_goes_on_from_call_to_call(case):
    model = litejit.load(case.model, cache=False)
    for expected in oracle.run_calls(case.model, [case.inputs] * 3):
        assert_matches([model(*case.inputs)], expected)
    model.reset()
    case.check(model(*case.inputs))


@pytest.mark.parametrize(
    ("op", "mean", "variance"), [(ops.RandomUniform(), 0.5, 1 / 12), (ops.RandomStandardNormal(), 0, 1)]
)
def test_without_a_seed_no_two_calls_or_models_agree(op, mean, variance):
    builder = format.Builder()
    content = format.write(builder.graph(builder.apply(op, np.int32([40000]), dtype="float32")))
    first, second = litejit.load(content), litejit.load(content)
    draws = np.stack([first(), first(), second()])
    np.testing.assert_allclose(draws.mean(1), mean, atol=0.04)
    np.testing.assert_allclose(np.cov(draws), variance * np.eye(3), atol=0.06 * variance)


@pytest.mark.parametrize(
    ("keys", "values", "wanted"),
    [
        (WORDS, NUMBERS, np.array([[b"apple", b"plum", b""], [b"\xff\x00", b"\xff", b"pear"]], STRING)),
        (NUMBERS, WORDS, np.int64([[5, 6, -(2**40)], [2**62, 9, 0]])),
    ],
    ids=["words", "numbers"],
)
def test_a_table_keeps_the_first_of_equal_keys_and_its_first_import(keys, values, wanted):
    model = table_model(keys, values)
    assert_matches(litejit.load(model, cache=False).run([wanted]), oracle.run(model, wanted))


def test_a_table_that_nothing_fills_is_refused():
    module = format.read(table_model(WORDS, NUMBERS))
    emptied = replace(module, graphs=(module.main, replace(module.graphs[1], nodes=())))
    with pytest.raises(ValueError, match=r"HASHTABLE_FIND.*nothing fills table 3"):
        litejit.load(format.write(emptied))


def test_a_table_must_be_filled_from_constants():
    builder = format.Builder()
    table = handle(builder, NUMBERS, WORDS)
    builder.node(ops.HashtableImport(), [table, builder.input(NUMBERS.shape, "int64"), WORDS], [])
    size = builder.apply(ops.HashtableSize(), table, dtype="int64")
    with pytest.raises(ValueError, match=r"HASHTABLE_IMPORT.*must be a constant"):
        litejit.load(format.write(Module((builder.graph(size),))))
