"""Whole quantized MobileNets give the same bytes on every instruction set, logits included."""

from dataclasses import replace
from functools import cache

import pytest

from litejit import models
from litejit.format import read
from tests import oracle
from tests.delegate import harness
from tests.delegate.targets import CHOSEN

FAMILIES = ("mobilenet_v1", "mobilenet_v2", "mobilenet_v3_large", "mobilenet_v3_small")
SMALL = [f"{family}_0.5_64_{kind}" for family in FAMILIES for kind in ("qs8", "qu8")]
FILES = [*(f"{family}_qs8" for family in FAMILIES), "mobilenet_v1_qu8", "mobilenet_v2_qu8"]

build = cache(models.build)


@cache
def with_logits(content):
    """The graph, its inputs and the oracle's outputs. A softmax would hide small errors, so its input is one too."""
    graph = read(content).main
    logits = [node.input() for node in graph.nodes if node.op.name == "SOFTMAX"]
    graph = replace(graph, outputs=(*graph.outputs, *logits))
    inputs, tensors = harness.random_inputs(graph), [tensor.index for tensor in graph.outputs]
    return graph, inputs, oracle.run(content, *inputs, tensors=tensors) if oracle.HAS_TFLITE_RUNTIME else None


def check(content, isa):
    graph, inputs, expected = with_logits(content)
    harness.check(graph, isa, inputs, expected, threads=2)


@pytest.mark.every_isa
def test_v2(isa):
    check(build("mobilenet_v2_0.5_64_qs8"), isa)


@pytest.mark.two_isas
@pytest.mark.parametrize("name", SMALL)
def test_each_family(isa, name):
    check(build(name), isa)


if CHOSEN:  # emulating one takes many seconds

    @pytest.mark.parametrize("name", FILES)
    def test_full_size(isa, name, shared):
        check((shared / "mobilenets" / f"{name}.tflite").read_bytes(), isa)
