"""The built-in models."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import litejit
from litejit import models, ops
from litejit.format import read
from litejit.models.names import TYPES, parse
from litejit.models.network import assemble
from litejit.quant.running import stored
from tests import oracle

# The published counts, in millions, which include two batch-norm parameters where ours have one bias.
PARAMETERS = {
    "mobilenet_v1": 4.23,
    "mobilenet_v2": 3.50,
    "mobilenet_v3_large": 5.48,
    "mobilenet_v3_small": 2.54,
    "mobilenet_v4_small": 3.77,
}


@pytest.mark.parametrize(("family", "millions"), PARAMETERS.items())
def test_architectures_have_their_published_sizes(family, millions):
    graph = assemble(parse(f"{family}_fp32"), lambda slot: (np.zeros(slot.shape), np.zeros(slot.shape[0])))
    count = sum(tensor.size for tensor in graph.tensors if tensor.constant)
    assert count / 1e6 == pytest.approx(millions, abs=0.02)


@pytest.mark.parametrize("family", PARAMETERS)
def test_types_agree_and_logits_follow_the_input(family):
    x = np.random.default_rng(1).uniform(-1, 1, (2, 64, 64, 3)).astype(np.float32)
    found = {}
    for kind in TYPES:
        content = models.build(f"{family}_0.35_64_{kind}")
        graph = read(content).main
        logits = graph.nodes[-1].input()
        [y] = oracle.run(content, stored(x, graph.inputs[0]), tensors=[logits.index])
        found[kind] = ops.dequantize(y, logits)
    exact = found["fp32"]
    assert exact.std() > 0.5 and (exact[0] - exact[1]).std() > 0.1
    assert_allclose(found["fp16"], exact, atol=0.05 * exact.max())
    assert min(np.corrcoef(found[kind].ravel(), exact.ravel())[0, 1] for kind in ("qs8", "qu8")) > 0.8


def test_activations_use_their_range():
    content = models.build("mobilenet_v2_0.35_96_qs8")
    layers = [node.output.index for node in read(content).main.nodes if isinstance(node.op, ops.Weighted)]
    x = np.random.default_rng(1).integers(-128, 128, (1, 96, 96, 3), np.int8)
    for y in litejit.load(content, outputs=layers, reference=True)(x):
        assert len(np.unique(y)) > 64 and (y == 127).mean() < 0.02


def test_building_is_repeatable():
    assert models.build("mobilenet_v3_small_0.5_33_qu8") == models.build("mobilenet_v3_small_0.5_33_qu8")


def test_names():
    assert len(models.NAMES) == 20 and all(map(models.is_name, models.NAMES))
    assert str(parse("mobilenet_v2_1.4_qs8")) == "mobilenet_v2_1.4_224_qs8"
    assert not any(map(models.is_name, ["mobilenet_v2", "mobilenet_v2_qs8.tflite", "mobilenet_v4_qs8"]))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet", "not a built-in model"),
        ("mobilenet_v2_224_qs8", "width must"),
        ("mobilenet_v1_1_8_fp32", "size must"),
    ],
)
def test_bad_names(name, message):
    with pytest.raises(ValueError, match=message):
        models.build(name)
