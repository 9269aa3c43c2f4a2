import csv
import io
import json

import numpy as np
import pytest

import litejit
from litejit.delegate.backend import ranges
from tests.runtime import graphs
from tests.runtime.graphs import inputs_for

MACS = 8 * 8 * 16 * 27 + 5 * 16


@pytest.mark.parametrize("rows", [1, 3])
def test_steps_carry_the_files_nodes_and_their_work(rows):
    model = litejit.load(graphs.classifier())
    profile = model.profile(*inputs_for(model, rows), runs=3)
    covered = {node: name for step in profile.steps for node, name in zip(step.nodes, step.operators, strict=True)}
    assert covered.items() >= {0: "CONV_2D", 1: "MAX_POOL_2D", 3: "FULLY_CONNECTED", 4: "SOFTMAX"}.items()
    assert sum(step.macs for step in profile.steps) == rows * MACS
    first = next(step for step in profile.steps if step.macs)
    assert first.gmacs_per_second == pytest.approx(first.macs / first.seconds / 1e9)
    assert first.share_of_ceiling > 0


def test_every_form_has_every_step_and_names_stay_text():
    litejit.register_operator("[bold]Copy", lambda x, options: x)
    profile = litejit.load(graphs.with_custom("[bold]Copy")).profile(np.ones((1, 4)), runs=2)
    names = ["ADD", "[bold]Copy", "MUL"]
    assert profile.steps[1].kernel.startswith("reference: ")

    assert [step["operators"][0] for step in json.loads(profile.to_json())["steps"]] == names
    assert [row["operators"] for row in csv.DictReader(io.StringIO(profile.to_csv()))] == names
    events = json.loads(profile.to_trace())["traceEvents"]
    assert [(event["name"], event["ph"]) for event in events] == [(name, "X") for name in names]
    assert events[-1]["ts"] + events[-1]["dur"] == pytest.approx(profile.seconds * 1e6)
    assert all(name in str(profile) for name in names) and "#" * 12 in str(profile)


@pytest.mark.parametrize(("numbers", "text"), [((), ""), ((4,), "4"), ((7, 1, 2, 3, 9, 10), "1-3 7 9-10")])
def test_ranges(numbers, text):
    assert ranges(numbers) == text
