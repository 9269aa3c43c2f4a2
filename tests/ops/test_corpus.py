"""Real models on the references, against the oracle."""

import os
from pathlib import Path

import pytest
import tflite

from litejit import format, ops
from litejit.ops.tolerances import FLOAT
from litejit.passes.specialize import specialize
from tests import oracle
from tests.cases.case import Maker, assert_matches
from tests.reference import Reference

FOLDER = Path(os.environ.get("LITEJIT_SHARED", "unset"))
MODELS = [*sorted(FOLDER.glob("corpus/models/*.tflite")), *sorted(FOLDER.glob("mobilenets/*_q[su]8.tflite"))]
NAMES = [str(path.relative_to(FOLDER)) for path in MODELS] or ["corpus"]

SMALLER = {"edsr_f32b5_qs8": (1, 24, 32, 3)}  # at its own size it takes the oracle minutes
DYNAMIC_RANGE = 0.1  # the tolerance of docs/exactness.md


def with_bias_axes_mended(model):
    """The oracle refuses a vector whose quantized dimension is 3."""
    copy = bytearray(model)
    graph = tflite.Model.GetRootAs(copy).Subgraphs(0)
    for tensor in map(graph.Tensors, range(graph.TensorsLength())):
        quantization = tensor.Quantization()
        if tensor.ShapeLength() == 1 and quantization and quantization.QuantizedDimension():
            copy[quantization._tab.Pos + quantization._tab.Offset(16)] = 0
    return bytes(copy)


@pytest.mark.parametrize("name", NAMES)
def test_model_matches_oracle(shared, name):
    path = shared / name
    module, maker = format.read(path.read_bytes()), Maker(0)
    graph = specialize(module)

    def draw(tensor):
        return maker.values(
            SMALLER.get(path.stem, tensor.shape), tensor.dtype.name, (0, 99 if tensor.dtype == "int32" else 1)
        )

    stateful = any(tensor.variable for tensor in graph.consumers)
    calls = [[draw(tensor) for tensor in graph.inputs] for _ in range(4 if stateful else 1)]
    logits = [node.input().index for node in graph.nodes if isinstance(node.op, ops.Softmax)]
    wanted = [tensor.index for tensor in graph.outputs] + logits

    model = oracle.with_outputs(path.read_bytes(), wanted)
    reference = Reference(format.read(model))
    for inputs, expected in zip(calls, oracle.run_calls(with_bias_axes_mended(model), calls), strict=True):
        assert_matches(reference(*inputs), expected, DYNAMIC_RANGE if "hybrid" in path.stem else FLOAT)
