"""Whole networks against TFLite's reference kernels."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import litejit
from litejit import models, ops
from litejit.format import read, write
from litejit.graph import RESOURCE
from litejit.media import images
from litejit.media.samples import random_input
from tests import oracle

FILES = sorted(Path(os.environ.get("LITEJIT_SHARED", "unset")).glob("**/*.tflite"))
CALLS_WITH_STATE = 4
SMALLER = {"edsr_f32b5_qs8": (1, 37, 61, 3)}  # the oracle takes minutes at the file's own size

# The largest error allowed, as a share of the largest value. Integer models that are not listed have none.
FLOAT = 1e-3
# Where floats are quantized inside a model, a last bit of a float sum can move a value by a whole step.
TOLERANCES = {
    "mlperf_tiny_kws_hybrid": 5e-2,
    "mobilenet_v2_0.35_96_embedder_hybrid": 5e-2,
    "yamnet_qs8": 2e-2,  # its oracle is LiteRT, which also rounds FULLY_CONNECTED differently
}


def wanted_tensors(graph):
    """The outputs, and what goes into any last step that would hide small errors."""
    inner = []
    for tensor in graph.outputs:
        while (node := graph.producers.get(tensor)) and isinstance(
            node.op, ops.Reshaping | ops.Quantize | ops.Dequantize
        ):
            tensor = node.input()
        if node and isinstance(node.op, ops.Softmax | ops.Logistic | ops.ArgMax | ops.DetectionPostProcess):
            inner += node.operands
    return [tensor.index for tensor in dict.fromkeys((*graph.outputs, *inner))]


def assert_agree(found, expected, tolerance):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    if tolerance:
        errors = np.abs(found.astype(np.float64) - expected)
        assert errors.max() <= tolerance * np.abs(expected.astype(np.float64)).max()
    else:
        assert_array_equal(found, expected)


def check(content, calls, tolerance, for_oracle=None, whole=False):
    graph = read(content).main
    tensors = wanted_tensors(graph)
    expected = oracle.run_calls(for_oracle or content, calls, tensors)
    # With its logits as further outputs, and a quantized MobileNet also just as users run it.
    for options in [{"threads": 2, "outputs": tensors}, {"threads": 1}][: 1 + whole]:
        model = litejit.load(content, **options)
        for inputs, answers in zip(calls, expected, strict=True):
            for found, answer in zip(model.run(inputs), answers, strict=False):
                assert_agree(found, np.asarray(answer), tolerance)
        assert not whole or [part.compiled for part in model.plan_for([x.shape for x in calls[0]])[0].partitions] == [
            True
        ]


@pytest.mark.parametrize("name", [name for name in models.NAMES if name.endswith(("qs8", "qu8"))])
def test_built_in_quantized_mobilenets_equal_the_oracle(name):
    content = models.build(name)
    check(content, [[random_input(read(content).main.inputs[0])]], tolerance=0, whole=True)


def sample(tensor, shape, photo, seed):
    if len(shape) == 4 and min(shape[1:3]) > 16 and shape[3] in (1, 3):
        return images.to_input(photo, replace(tensor, shape=shape))
    return random_input(tensor, shape, seed=seed)


@pytest.mark.parametrize("path", FILES or [None], ids=lambda path: path and path.stem)
def test_real_models_equal_the_oracle(path, shared):
    content, kind = path.read_bytes(), path.stem.rpartition("_")[2]
    module, photo = read(content), images.read_image(shared / "corpus/photos/grace_hopper.bmp")
    stateful = any(tensor.variable or tensor.dtype == RESOURCE for tensor in module.main.tensors)
    calls = [
        [sample(tensor, SMALLER.get(path.stem, tensor.shape), photo, seed) for tensor in module.main.inputs]
        for seed in range(CALLS_WITH_STATE if stateful else 1)
    ]
    check(
        content,
        calls,
        TOLERANCES.get(path.stem, FLOAT if kind in ("fp16", "fp32") else 0),
        # Both TFLites refuse this file over a wrong axis number, which our reader mends.
        for_oracle=write(module) if path.stem == "person_detect_qs8" else None,
        whole=path.stem.startswith("mobilenet") and kind in ("qs8", "qu8"),
    )
