"""Whole networks against the oracle that `tests.agreement` chooses for each."""

import os
from dataclasses import replace
from pathlib import Path

import pytest
from numpy.testing import assert_equal

import litejit
from litejit import models
from litejit.format import read, write
from litejit.graph import RESOURCE
from litejit.media import images
from litejit.media.preprocessing import Preprocessing
from litejit.media.samples import random_input
from tests import agreement, oracle

FILES = sorted(Path(os.environ.get("LITEJIT_SHARED", "unset")).glob("**/*.tflite"))
CALLS_WITH_STATE = 4
SMALLER = {"edsr_f32b5_qs8": (1, 37, 61, 3)}  # the oracle takes minutes at the file's own size
# No oracle gives the right result for the whole of these, so each node is judged alone.
BY_NODE = {
    "whisper_tiny_encoder_qs8": "overflow where a row's exponentials sum to 512 or more",
    "deit_tiny_16x8": "round differently from tflite_runtime 2.14",
}


def require_oracle(content):
    if not oracle.HAS_TFLITE_RUNTIME and (drifted := oracle.drift(content)):
        pytest.skip(f"tflite-runtime is not installed, and LiteRT rounds {drifted} differently")


def check(content, calls, whole=False):
    require_oracle(content)
    tensors = agreement.telling_tensors(read(content).main)
    model = oracle.with_outputs(content, tensors)
    try:
        expected = agreement.expect(model, calls)
    except oracle.Refused:  # over a flaw that our reader mends, such as a vector that is quantized along axis 3
        expected = agreement.expect(write(read(model)), calls)
    # With its logits as further outputs, and a quantized MobileNet also just as users run it.
    for options in [{"threads": 2, "outputs": tensors}, {"threads": 1}][: 1 + whole]:
        loaded = litejit.load(content, **options)
        answers = [theirs[: len(loaded.outputs)] for theirs in expected.answers]
        error, limit, name = expected._replace(answers=answers).worst(list(map(loaded.run, calls)))
        assert error <= limit, f"output {name}, against {expected.judge}"
        if whole:
            assert [part.compiled for part in loaded.plan_for([x.shape for x in calls[0]])[0].partitions] == [True]


def check_by_node(content, inputs, bug):
    require_oracle(content)
    outputs, fault, bugs = agreement.judge_nodes(
        content, lambda model, calls: list(map(litejit.load(model, threads=2).run, calls)), inputs
    )
    assert not fault
    assert bugs <= {bug}
    assert_equal(litejit.load(content, threads=2).run(inputs), outputs)  # with the nodes fused


# One with the name of a real file is the same network, with seeded weights in place of that file's.
BUILT_IN = sorted({name for name in models.NAMES if name.endswith(("qs8", "qu8"))} - {path.stem for path in FILES})


@pytest.mark.parametrize("name", BUILT_IN)
def test_built_in_quantized_mobilenets_equal_the_oracle(name):
    content = models.build(name)
    check(content, [[random_input(read(content).main.inputs[0])]], whole=True)


def sample(tensor, shape, photo, seed):
    if len(shape) == 4 and min(shape[1:3]) > 16 and shape[3] in (1, 3):
        normalization = [] if tensor.dtype.itemsize == 1 else [(127.5,), (127.5,)]
        return Preprocessing(replace(tensor, shape=shape), *normalization)(photo)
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
    if path.stem in BY_NODE:
        check_by_node(content, calls[0], BY_NODE[path.stem])
    else:
        check(content, calls, whole=path.stem.startswith("mobilenet") and kind in ("qs8", "qu8"))
