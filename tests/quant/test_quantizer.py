"""Whole models through `litejit.quantize`."""

import functools
import gc
import importlib
import importlib.util
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import litejit
from litejit import ops
from litejit.delegate.cpu import compiler
from litejit.format import Builder, read, write
from litejit.graph import Module
from litejit.passes.specialize import specialize
from litejit.quant.half import halve_weights
from litejit.quant.running import stored
from tests import oracle
from tests.quant import networks
from tests.quant.networks import inputs, snr
from tests.runtime import graphs

PEERS = [name for name in ("tflite_runtime", "ai_edge_litert") if importlib.util.find_spec(name)]
MODELS = ["classifier", "branches", "uneven_swish", "with_sine", "reshaped_by_shape", "enlarging"]


@functools.cache
def quantized(name, scheme="qs8", **options):
    return litejit.quantize(getattr(networks, name)(), inputs(), scheme=scheme, **options)


def operators(result):
    return [node.op.name for node in read(result.content).main.nodes]


def assert_runs_in_peers(content):
    """With their default settings, whose kernels may differ from the reference by a few steps."""
    model = litejit.load(content, reference=True)
    x = stored(inputs(1), model.inputs[0])
    for peer in PEERS:
        interpreter = importlib.import_module(f"{peer}.interpreter").Interpreter(model_content=content)
        found = interpreter.get_signature_runner("serve")(pixels=x)
        for at, (expected, y) in enumerate(zip(model.run([x]), model.outputs, strict=True)):
            expected = ops.dequantize(expected, y)
            assert_allclose(ops.dequantize(found[f"y{at}"], y), expected, atol=0.1 * np.abs(expected).max())


@pytest.mark.parametrize("scheme", ["qs8", "qu8"])
@pytest.mark.parametrize("name", MODELS)
def test_result_is_a_standard_file_close_to_the_float_model(name, scheme):
    content = quantized(name, scheme).content
    module = read(content)
    assert {x.dtype.name for x in module.main.inputs + module.main.outputs} == {{"qs8": "int8", "qu8": "uint8"}[scheme]}
    assert module.metadata == {"author": b"someone"}
    assert [x.name for x in module.main.inputs] == ["image"]
    assert snr(getattr(networks, name)(), content) > 25
    assert_runs_in_peers(content)


def test_classifier_is_one_partition_and_equals_the_oracle():
    content = quantized("classifier").content
    assert len(compiler.split(specialize(read(content)))) == 1
    assert not {"QUANTIZE", "DEQUANTIZE"} & set(operators(quantized("classifier")))
    model = litejit.load(content)
    x = stored(inputs(1), model.inputs[0])
    assert_array_equal(model(x), oracle.run(content, x)[0])


@pytest.mark.parametrize("name", ["classifier", "branches"])
def test_scales_follow_the_specification(name):
    for node in read(quantized(name).content).main.nodes:
        result = node.output.quant
        if isinstance(node.op, ops.Softmax | ops.Logistic):
            assert (result.scale, result.zero_point) == (1 / 256, -128)
        elif isinstance(node.op, ops.MaxPool2D | ops.Concatenation | ops.Pad):
            assert {(x.quant.scale, x.quant.zero_point) for x in node.operands} == {(result.scale, result.zero_point)}
        elif isinstance(node.op, ops.Weighted):
            x, weights, bias = node.inputs
            assert len(weights.quant.scales) == node.op.channels(node)
            assert weights.value.min() >= -127 and not weights.quant.zero_points.any()
            assert_allclose(bias.quant.scales, x.quant.scale * weights.quant.scales, rtol=1e-6)


@pytest.mark.parametrize("scheme", ["qs8", "qu8"])
@pytest.mark.parametrize("name", ["uneven_relu", "uneven_excite", "uneven_swish", "uneven_silu"])
def test_uneven_channels_do_far_better_than_min_max(name, scheme):
    report = quantized(name, scheme).report
    assert report.held_out.snr > report.baseline.snr + 10


def test_only_a_harmful_swish_is_opened():
    assert "HARD_SWISH" in operators(quantized("classifier"))
    assert "HARD_SWISH" not in operators(quantized("uneven_swish"))


def test_the_order_of_the_data_changes_nothing():
    x = inputs(100)  # more than are kept
    assert (
        litejit.quantize(networks.uneven_relu(), x).content == litejit.quantize(networks.uneven_relu(), x[::-1]).content
    )


def test_report_agrees_with_a_measurement():
    result = quantized("uneven_relu")
    assert (result.report.inputs, result.report.held_out.inputs, result.report.fitted.inputs) == (24, 4, 20)
    assert result.report.held_out.snr == pytest.approx(snr(networks.uneven_relu(), result.content), abs=1.5)


def test_operator_without_an_integer_form_stays_float():
    result = quantized("with_sine")
    assert operators(result) == ["CONV_2D", "DEQUANTIZE", "SIN", "QUANTIZE", "CONV_2D"]
    assert "Left in float, having no integer form: SIN." in result.report.notes()


@pytest.mark.parametrize("scheme", ["qs8", "qu8"])
def test_indices_given_as_floats_are_not_rounded(scheme):
    net = Builder()
    words = net.apply(ops.Reshape(), net.input((1, 6)), np.int32([6]))
    rng = np.random.default_rng(0)
    table, weights = rng.standard_normal((1000, 8), np.float32), rng.standard_normal((3, 8), np.float32)
    rows = net.apply(ops.Gather(), table, net.apply(ops.Cast(), words, dtype=np.int32))
    source = write(net.graph(net.apply(ops.FullyConnected(), rows, weights)))
    result = litejit.quantize(source, np.float32(rng.integers(0, 1000, (24, 6))), scheme=scheme)
    assert result.report.held_out.snr > 30
    assert read(result.content).main.inputs[0].dtype == np.float32
    assert operators(result) == ["RESHAPE", "CAST", "GATHER", "FULLY_CONNECTED"]


def test_batch_norm_is_folded():
    assert operators(quantized("batch_norm")) == ["CONV_2D", "CONV_2D"]


def test_batch_stays_open():
    content = quantized("reshaped_by_shape").content
    [x] = read(content).main.inputs
    assert x.signature == (-1, 12, 12, 3)
    assert oracle.run(content, stored(inputs(3), x))[0].shape == (3, 5)


def test_float_inputs_and_outputs():
    result = quantized("uneven_relu", float_io=True)
    graph = read(result.content).main
    assert [(x.name, x.dtype) for x in graph.inputs] == [("image", np.float32)]
    assert operators(result) == ["QUANTIZE", "CONV_2D", "DEPTHWISE_CONV_2D", "CONV_2D", "DEQUANTIZE"]
    assert_runs_in_peers(result.content)


def test_float16_weights():
    source = write(Module((halve_weights(read(networks.uneven_relu()).main),)))
    result = litejit.quantize(source, inputs())
    assert operators(result) == ["CONV_2D", "DEPTHWISE_CONV_2D", "CONV_2D"]
    assert snr(source, result.content) > 25


def one_noisy_layer():
    """The middle layer's channels cannot be equalized, as ELU follows it."""
    net = networks.Network()
    x = net.conv(net.conv(net.x, 8, networks.RELU), 8, gains=networks.UNEVEN)
    x = net.conv(net.apply(ops.Elu(), x), 8, networks.RELU, undo=networks.UNEVEN)
    return net.file(net.conv(x, 4))


@pytest.mark.parametrize("wider", ["float32", "int16"])
def test_min_snr_widens_only_the_noisy_layers(wider):
    source = one_noisy_layer()
    result = litejit.quantize(source, inputs(), min_snr=25, widen_to=wider)
    assert result.report.baseline.snr < 15 and result.report.held_out.snr >= 25
    in_order = sorted(result.report.layers, key=lambda layer: layer.index)
    assert result.report.layers[0] is in_order[1]
    assert [layer.dtype for layer in in_order] == ["int8", wider, "float32", wider, "int8"]
    assert_runs_in_peers(result.content)


@pytest.mark.parametrize("options", [{}, {"min_snr": 42, "widen_to": "int16"}], ids=["int8", "int16"])
def test_dense_layers_that_keep_their_rank_have_weights_that_every_runtime_reads(options):
    net = networks.Network()
    x = net.apply(
        ops.FullyConnected(fused_activation_function=networks.RELU, keep_num_dims=True),
        net.x,
        net.draw(8, 3),
        net.draw(8),
    )
    source = net.file(net.apply(ops.FullyConnected(keep_num_dims=True), x, net.draw(4, 8), net.draw(4)))
    result = litejit.quantize(source, inputs(), float_io=True, **options)
    assert options.get("widen_to", "int8") in {layer.dtype for layer in result.report.layers}
    layers = [node for node in read(result.content).main.nodes if isinstance(node.op, ops.FullyConnected)]
    assert [node.input(1).quant.per_channel for node in layers] == [True, True]
    assert [len(node.output.shape) for node in layers] == [2, 2]
    assert snr(source, result.content) > 30
    assert_runs_in_peers(result.content)


def test_min_agreement_widens_until_the_classes_agree():
    net = networks.Network()
    x = net.apply(ops.Abs(), net.conv(net.x, 8, gains=networks.UNEVEN**2))
    x = net.apply(ops.Reshape(), net.conv(x, 2, undo=networks.UNEVEN**2), np.int32([1, 288]))
    source = net.file(net.dense(x, 40))
    report = litejit.quantize(source, inputs(60), min_agreement=1, float_io=True).report
    assert report.baseline.agreement < 1 and report.held_out.agreement == 1
    assert {layer.dtype for layer in report.layers} == {"int8", "float32"}


def test_min_snr_keeps_the_noisiest_weights_in_float():
    net = networks.Network()
    source = net.file(net.conv(net.dense(net.conv(net.x, 32, networks.RELU, 3), 32, keep_num_dims=True), 4))
    report = litejit.quantize(source, inputs(12), scheme="int4", min_snr=33).report
    assert report.baseline.snr < 33 <= report.held_out.snr
    assert [layer.dtype for layer in sorted(report.layers, key=lambda x: x.index)] == ["int8", "float32", "int8"]


def test_min_snr_out_of_reach():
    with pytest.raises(ValueError, match=r"90 dB is out of reach.*inputs and outputs in float"):
        quantized("batch_norm", min_snr=90)
    with pytest.raises(ValueError, match=r"200 dB is out of reach.*Ask for less$"):
        quantized("batch_norm", min_snr=200, float_io=True)


OTHERS = {
    "two signatures": (graphs.calculator, lambda rng: {"x": rng.random((1, 4)), "y": rng.random((1, 4))}),
    "resource variable": (graphs.accumulator, None),
    "integer input": (graphs.lookup, lambda rng: rng.integers(0, 3, (1, 3))),
}


@pytest.mark.parametrize(("build", "draw"), OTHERS.values(), ids=OTHERS)
def test_other_kinds_of_model(build, draw):
    rng, source = np.random.default_rng(0), read(build())
    data = [draw(rng) if draw else rng.random(source.main.inputs[0].shape) for _ in range(12)]
    result = litejit.quantize(build(), data, float_io=True)
    assert result.report.held_out.snr > 25
    assert read(result.content).signatures.keys() == source.signatures.keys()
    x = graphs.inputs_for(source.main) if draw is None else [np.ones(x.shape, x.dtype) for x in source.main.inputs]
    assert [y.shape for y in oracle.run(result.content, *x)] == [y.shape for y in source.main.outputs]


def test_memory_does_not_grow_with_the_data():
    def peak(count):
        gc.collect()
        tracemalloc.start()
        try:
            litejit.quantize(networks.batch_norm(), (inputs(1, seed) for seed in range(count)))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    quantized("batch_norm")  # so that neither run compiles
    assert peak(3100) < peak(100) + 0.25 * 3000 * inputs(1).nbytes


REFUSALS = {
    "already quantized": (graphs.classifier, {}, "already quantized"),
    "unknown scheme": (networks.batch_norm, {"scheme": "qs4"}, "scheme must be one of qs8, qu8"),
    "int16 beside uint8": (networks.batch_norm, {"scheme": "qu8", "widen_to": "int16"}, "int8 only"),
    "agreement of no classifier": (networks.batch_norm, {"min_agreement": 0.9}, "is for classifiers"),
    "agreement in percent": (networks.classifier, {"min_agreement": 95}, "from 0 to 1"),
    "no weights": (lambda: graphs.chain(networks.SHAPE, (ops.Relu(),)), {"scheme": "int4"}, "no dense, convolution"),
    "target is NaN": (networks.batch_norm, {"min_snr": float("nan")}, "number of dB"),
    "NaN results": (lambda: graphs.chain(networks.SHAPE, (ops.Log(),)), {}, "outputs are not finite"),
}


@pytest.mark.parametrize(("build", "options", "message"), REFUSALS.values(), ids=REFUSALS)
def test_refusals(build, options, message):
    with pytest.raises(ValueError, match=message):
        litejit.quantize(build(), inputs(), **options)
