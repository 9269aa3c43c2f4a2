"""What the report says, as text and as a page."""

import functools
from dataclasses import replace

import numpy as np
import pytest

import litejit
from litejit import ops
from litejit.quant import Accuracy, LayerNoise, page
from tests.quant import networks
from tests.quant.networks import inputs


@functools.cache
def report():
    return litejit.quantize(networks.classifier(), inputs()).report


def test_sizes_latencies_and_agreement():
    assert report().before.size == len(networks.classifier()) and 0 < report().after.latency < 1
    assert report().accuracy_table()[0][-1] == "top-1 agreement" and report().accuracy.agreement == 1


def test_features_have_no_top_class():
    net = networks.Network()
    features = litejit.quantize(net.file(net.mean(net.conv(net.x, 8))), inputs(6)).report
    assert features.accuracy.agreement is None and features.accuracy_table()[0][-1] == "signal to noise"


@pytest.mark.parametrize(
    ("snr", "word", "advice"), [(35, "Excellent", 0), (22, "Good", 0), (15, "Fair", 1), (4, "Poor", 1)]
)
def test_verdict(snr, word, advice):
    verdict = replace(report(), held_out=Accuracy(4, snr, 1)).verdict()
    assert verdict.startswith(word) and ("--scheme mixed" in verdict) == advice


def test_verdict_is_on_the_worst_signature():
    other = replace(report(), held_out=Accuracy(4, 3, 1))
    assert replace(report(), others={"other": other}).verdict().startswith("Poor")


def test_page_is_self_contained_and_keeps_names_as_text():
    layers = [LayerNoise(1, "ADD", "<script>", "int8", 25.0, 1.0), LayerNoise(0, "SIN", '"y"', "float32", None, 0)]
    named = replace(report(), held_out=Accuracy(4, 21.5, 0.75), layers=layers, signature="<i>")
    html = page(replace(named, others={"<u>": named}), "<b>")
    assert not any(text in html for text in ("<script", "<b>", "<i>", "<u>", '"y"', "src=", "href="))
    assert ">21.5 dB<" in html and ">75%<" in html and html.count("<rect") == 4


@pytest.mark.parametrize("scheme", ["qs8", "mixed"])
def test_layers_are_ranked_as_they_are_in_the_file(scheme):
    """A gate is held open by a tiny weight on a huge input. That rounds to zero, and the fitted bias makes up."""
    net = networks.Network()
    x = net.conv(net.x, 8)
    held = net.apply(ops.FullyConnected(), net.mean(x), np.zeros((2, 8), np.float32), np.float32([1000, 0]))
    held = net.apply(ops.Abs(), held)
    gate = ops.FullyConnected(fused_activation_function=networks.RELU6)
    gate = net.apply(gate, held, np.tile(np.float32([0.003, 5]), (8, 1)), np.ones(8, np.float32))
    result = litejit.quantize(net.file(net.conv(net.apply(ops.Mul(), x, gate), 4)), inputs(12), scheme=scheme).report
    assert result.baseline.snr < 6 and 25 < result.accuracy.snr < result.layers[0].snr + 3
