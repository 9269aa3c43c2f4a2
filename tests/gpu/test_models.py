"""Whole models run wholly on the GPU, and give what the CPU gives, logits included."""

import pytest

import litejit
from litejit import models
from litejit.delegate.cuda.executable import CudaExecutable
from litejit.format import read
from litejit.media.samples import random_input
from litejit.ops.tolerances import ROUNDED
from tests import oracle
from tests.cases.case import assert_matches
from tests.gpu import harness
from tests.gpu.device import EVERYTHING, REAL

FAMILIES = ("v1", "v2", "v3_large", "v3_small")
QUANTIZED = [*(f"mobilenets/mobilenet_{family}_qs8" for family in FAMILIES), "mobilenets/mobilenet_v1_qu8"]
QUANTIZED += ["mobilenets/mobilenet_v2_qu8", "public/yolov8n_qs8", "modern/efficientnet_b0_qs8", "modern/deit_tiny_qs8"]
FLOATS = [f"mobilenets/mobilenet_{family}_fp16" for family in FAMILIES]
TOLERANCES = {"float32": 1e-3, "half": ROUNDED}  # merely rounding its layers' inputs moves MobileNet v1 by 1.1e-2


def check(content, precision="float32", batches=(1,)):
    graph = read(content).main
    outputs = [y.index for y in graph.outputs] + [x.input().index for x in graph.nodes[-1:] if x.op.name == "SOFTMAX"]
    gpu = litejit.load(content, device="cuda", precision=precision, outputs=outputs)
    (x,) = graph.inputs
    (partition,) = gpu.plan_for([x.shape])[0].partitions
    assert isinstance(partition.executable, CudaExecutable)
    for rows in batches:
        image = random_input(x, (rows, *x.shape[1:]))
        if rows == 1 and oracle.HAS_TFLITE_RUNTIME and not EVERYTHING:
            expected = oracle.run(content, image, tensors=outputs)
        else:
            expected = litejit.load(content, device="cpu", outputs=outputs).run([image])
        assert_matches(gpu.run([image]), expected, TOLERANCES[precision])
    return partition.executable.program


@pytest.mark.parametrize("name", ["mobilenet_v2_0.5_64_qu8", "mobilenet_v3_small_0.5_64_qs8"])
def test_small_mobilenets(name, one_schedule):
    check(models.build(name))


if EVERYTHING:  # simulating one takes seconds

    @pytest.mark.parametrize(
        ("name", "precision"), [(x, "float32") for x in QUANTIZED + FLOATS] + [(x, "half") for x in FLOATS]
    )
    def test_full_size(shared, name, precision):
        content = (shared / f"{name}.tflite").read_bytes()
        program = check(content, precision, (1, 70) if REAL else (1,))
        if not REAL:
            harness.assert_no_spills(program)

    @pytest.mark.parametrize(
        "name", [f"mobilenet_{family}_0.5_64_{kind}" for family in FAMILIES for kind in ("qs8", "qu8", "fp32")]
    )
    def test_the_schedule_for_batches(name):
        check(models.build(name), batches=(1, 300 if REAL else 8))
