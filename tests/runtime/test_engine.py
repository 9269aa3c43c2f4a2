"""Plans are made once: shared in the process, bounded in number, and kept on the disk."""

import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import litejit
from litejit import ops
from litejit.delegate.cpu import objects
from litejit.runtime import cache
from tests.runtime import graphs
from tests.runtime.graphs import inputs_for


def samples(length):
    return np.zeros((1, 1, length, 4), np.int8)


def test_instances_share_code_and_weights(compiles, allocated):
    interpreters = [allocated(bytearray(graphs.classifier())) for _ in range(8)]
    model = litejit.load(graphs.classifier())
    plans = {interpreter._interpreter.main.workspace.plan for interpreter in interpreters}
    assert plans == {model.plan_for([(1, 8, 8, 3)])[0]}
    assert len(compiles) == 1


@pytest.fixture
def only_plans(monkeypatch):
    """Which kernels are stored depends on those that earlier tests left in memory."""
    monkeypatch.setattr(objects.StoredObjects, "store", lambda *_: None)


def test_known_shapes_compile_nothing_and_passing_ones_are_forgotten(compiles, only_plans):
    model = litejit.load(graphs.audio())
    for length in [*range(10, 20)] * 2:
        model.plan_for([samples(length).shape])
    assert len(compiles) == 10
    for length in [*range(20, 32), *range(5, 10), 10, 11, 12, 13, 19]:
        model.plan_for([samples(length).shape])
    assert len(compiles) == 28
    assert len(cache.entries()) == 1 + 4  # its outline and its first plans


MODELS = {
    "native": graphs.classifier,
    "stateful": graphs.accumulator,
    "reference nodes between partitions": lambda: graphs.chain(
        (1, 4),
        (ops.Add(), np.float32([1])),
        (ops.AddN(), *np.ones((6, 1, 4), np.float32)),
        (ops.Mul(), np.float32([2])),
    ),
}


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_a_stored_plan_compiles_nothing_and_gives_the_same(make, compiles):
    def run():
        model = litejit.load(make())
        ends = [
            (x.name, x.index, x.shape, x.dtype, x.quantization and x.quant.scale) for x in model.inputs + model.outputs
        ]
        return ends, [model(*inputs_for(model)) for _ in range(2)]

    cold_ends, cold = run()
    assert compiles
    compiles.clear()
    warm_ends, warm = run()
    assert not compiles
    assert warm_ends == cold_ends
    assert_array_equal(warm, cold)


def test_each_target_has_its_own_entry_and_cache_false_has_none(compiles, only_plans):
    litejit.load(graphs.classifier(), cache=False)
    assert not cache.entries()
    litejit.load(graphs.classifier(), isa="portable")
    litejit.load(graphs.classifier(9), isa="portable")
    litejit.load(graphs.classifier(), isa="portable")
    assert len(cache.entries()) == 2 * 2  # an outline and a plan each
    assert len(compiles) == 3


WARM_START = """
import sys, numpy as np, litejit
model = litejit.load(sys.argv[1])
x = np.ones(model.inputs[0].shape, model.inputs[0].dtype)
print(model(x).tolist())
interpreter = litejit.Interpreter(sys.argv[1])
interpreter.allocate_tensors()
interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
interpreter.invoke()
print(interpreter.get_tensor(interpreter.get_output_details()[0]["index"]).tolist())
print([name for name in ("litejit.format", "litejit.ops", "litejit.delegate.cpu.kernels") if name in sys.modules])
"""


@pytest.mark.parametrize("make", [graphs.classifier, graphs.accumulator])
def test_a_warm_start_neither_parses_the_model_nor_imports_the_kernels(make, compiles, tmp_path):
    path = tmp_path / "model.tflite"
    path.write_bytes(make())
    model = litejit.load(path)
    expected = str(model(np.ones(model.inputs[0].shape, model.inputs[0].dtype)).tolist())
    printed = subprocess.check_output([sys.executable, "-c", WARM_START, path], text=True)
    assert printed.splitlines() == [expected, expected, "[]"]
