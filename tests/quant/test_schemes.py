"""Every scheme on transformers and convolutions, scored on LiteRT with its default settings."""

import functools

import numpy as np
import pytest

import litejit
from litejit import ops
from litejit.format import read, write
from litejit.quant.half import halve_weights
from litejit.quant.measure import compare
from litejit.quant.prepare import prepare
from litejit.quant.running import real, stored
from litejit.quant.schemes import SCHEMES
from tests import oracle
from tests.quant import networks, transformers
from tests.quant.transformers import LENGTH, WIDTH, WORDS, inputs
from tests.reference import Reference

TRANSFORMERS = {
    "layer norm, infinite mask": transformers.pre_norm,
    "RMS norm, chosen scores": functools.partial(transformers.pre_norm, "choice", "rms_norm"),
    "norm after each sum, mask of -1e9": transformers.post_norm,
}
FIRST = next(iter(TRANSFORMERS))
LEAST_SNR = {"qs8": 20, "mixed": 22, "16x8": 30, "dynamic8": 28, "int4": 12}


@functools.cache
def quantized(name, scheme):
    return litejit.quantize(TRANSFORMERS[name](), inputs(), scheme=scheme)


def snr_on_litert(source, content, rows, key="serve"):
    def results(model):
        module = read(model)
        signature = module.signatures[key]
        tensors = module.graphs[signature.graph].tensors
        calls = [{key: {name: stored(x, tensors[signature.inputs[name]]) for name, x in row.items()}} for row in rows]
        answers = oracle.ask(oracle.DEFAULT, model, calls)
        return [real(np.stack([x[name] for x in answers]), tensors[at]) for name, at in signature.outputs.items()]

    return compare(results(source), results(content)).snr


def weights(content):
    nodes = (node for graph in read(content).graphs for node in graph.nodes)
    return [node.input(1) for node in nodes if isinstance(node.op, ops.Weighted | ops.EmbeddingLookup)]


@pytest.mark.parametrize("scheme", ["qs8", "mixed", "int4"])
@pytest.mark.parametrize("build", [*TRANSFORMERS.values(), transformers.language_model], ids=[*TRANSFORMERS, "tied"])
def test_rewriting_keeps_the_function(build, scheme):
    module = read(build())
    graph = prepare(module, [(1, LENGTH)] * 2, SCHEMES[scheme])
    assert not any(isinstance(node.op, ops.Div | ops.SquaredDifference) for node in graph.nodes) or scheme == "int4"
    runs = Reference(module), Reference(read(write(graph)))
    assert compare(*([np.stack([run(*row.values())[0] for row in inputs(3)])] for run in runs)).snr > 90


@pytest.mark.parametrize(
    ("name", "scheme"),
    [(name, scheme) for name in TRANSFORMERS for scheme in LEAST_SNR if name == FIRST or scheme == "qs8"],
)
def test_transformer_is_close_on_litert_and_the_report_says_how_close(name, scheme):
    result = quantized(name, scheme)
    snr = snr_on_litert(TRANSFORMERS[name](), result.content, inputs(16, seed=2))
    assert snr > LEAST_SNR[scheme] and result.report.held_out.snr == pytest.approx(snr, abs=4)
    assert {x.type_name for x in weights(result.content)} == {"int4" if scheme == "int4" else "int8"}


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_qs8_transformer_is_all_integer_and_runs_in_tflite_runtime(name):
    content = quantized(name, "qs8").content
    floats = [node for node in read(content).main.nodes if node.output.dtype == np.float32]
    assert all(isinstance(node.op, ops.Cast) for node in floats)  # of the mask, from integers
    row = list(inputs(1)[0].values())
    assert (oracle.run(content, *row)[0] == litejit.load(content)(*row)).all()


@pytest.mark.parametrize(("scheme", "data"), [("qs8", inputs(12)), ("dynamic8", None)], ids=["qs8", "dynamic8"])
def test_an_open_length_stays_open(scheme, data):
    source = transformers.pre_norm(length=None)
    content = litejit.quantize(source, data, scheme=scheme).content
    assert snr_on_litert(source, content, inputs(4, seed=2, length=LENGTH + 3)) > 20


def test_a_norm_that_is_not_one_is_left_alone():
    """It divides by the root of the mean of the fourth powers."""
    net = transformers.Transformer()
    x = net.embedded()
    power = net.mean(net.apply(ops.Square(), net.apply(ops.Square(), x)))
    module = read(write(net.graph(net.dense(net.apply(ops.Mul(), x, net.apply(ops.Rsqrt(), power)), 4))))
    assert (
        sum(isinstance(node.op, ops.Square) for node in prepare(module, [(1, LENGTH)] * 2, SCHEMES["qs8"]).nodes) == 2
    )


@pytest.mark.parametrize("scheme", ["dynamic8", "int4"])
def test_weights_need_no_data_and_are_rounded_better_with_it(scheme):
    source, rows = transformers.pre_norm(), inputs(16, seed=2)
    without = litejit.quantize(source, scheme=scheme)
    assert without.report.accuracy is None and without.report.verdict().startswith("Not measured")
    snr = snr_on_litert(source, without.content, rows)
    assert LEAST_SNR[scheme] - 6 < snr < snr_on_litert(source, quantized(FIRST, scheme).content, rows)


@pytest.mark.parametrize("scheme", ["mixed", "16x8", "dynamic8", "int4"])
@pytest.mark.parametrize("name", ["classifier", "branches", "enlarging"])
def test_convolutions_are_close_on_litert(name, scheme):
    source = getattr(networks, name)()
    result = litejit.quantize(source, networks.inputs(12), scheme=scheme)
    assert snr_on_litert(source, result.content, [{"pixels": x[None]} for x in networks.inputs(4, seed=2)]) > 25


@pytest.mark.parametrize(("scheme", "calibrated"), [("mixed", True), ("int4", True), ("int4", False)])
def test_every_signature_is_quantized_and_shared_weights_are_stored_once(scheme, calibrated):
    source, lengths = transformers.language_model(), {"serve": LENGTH, "longer": 2 * LENGTH}
    data = {key: inputs(12, length=length) for key, length in lengths.items()}
    result = litejit.quantize(source, data if calibrated else None, scheme=scheme)
    found = [x.value.tobytes() for x in weights(result.content) if x.quantization]
    assert len(found) == len(weights(result.content)) and result.report.signatures.keys() == lengths.keys()
    assert len(set(found)) == len(found) // 2 - 1  # the table is the last layer too
    assert (
        result.content.count(next(x.value.tobytes() for x in weights(result.content) if x.shape == (WORDS, WIDTH))) <= 1
    )
    for key, length in lengths.items():
        assert snr_on_litert(source, result.content, inputs(4, 2, length), key) > LEAST_SNR[scheme] - 6


def test_a_signature_without_data_gets_integer_weights_and_a_note():
    result = litejit.quantize(transformers.language_model(), {"longer": inputs(12, length=2 * LENGTH)}, scheme="qs8")
    assert all(x.quantization for x in weights(result.content)) and result.report.signature == "longer"
    assert "serve: It had no calibration data of its own, so its activations stay float." in result.report.notes()
    assert snr_on_litert(transformers.language_model(), result.content, inputs(4, 2)) > 20


def test_a_cache_stays_float_and_only_its_new_rows_are_judged():
    net = networks.Network()
    cache = net.input((50, 4), name="cache")
    updated = net.apply(ops.DynamicUpdateSlice(), cache, net.dense(net.mean(net.x), 4), np.int32([3, 0]))
    source = write(net.graph([updated]))
    result = litejit.quantize(source, [[x, 1000 * net.draw(50, 4)] for x in networks.inputs(12)])
    graph = read(result.content).main
    assert [x.dtype for x in (*graph.inputs, *graph.outputs)] == [np.int8, np.float32, np.float32]
    assert 20 < result.report.held_out.snr < 60


@pytest.mark.parametrize("scheme", ["qs8", "dynamic8"])
def test_what_follows_a_shape_that_depends_on_values_stays_float(scheme):
    net = networks.Network()
    rows = net.apply(ops.Reshape(), net.conv(net.x, 4), np.int32([-1, 4]))
    kept = net.apply(ops.Less(), net.apply(ops.Sum(), rows, np.int32([1])), np.float32([0]), dtype=bool)
    places = net.apply(ops.Where(), kept, dtype=np.int64, shape=(1, 1))
    source = net.file(net.dense(net.apply(ops.GatherNd(), rows, places), 3))
    result = litejit.quantize(source, networks.inputs(12), scheme=scheme, float_io=True)
    assert result.report.held_out.snr > 25 and weights(result.content)[0].dtype == np.int8
    exact, found = (len(oracle.ask(oracle.DEFAULT, x, [[networks.inputs(1)]])[0][0]) for x in (source, result.content))
    assert exact > 10 and abs(found - exact) < 4


def test_float16_weights_that_stay_float_keep_their_size():
    net = networks.Network()
    source = write(halve_weights(net.graph(net.depthwise(net.conv(net.x, 64)))))
    result = litejit.quantize(source, scheme="dynamic8")
    nodes = read(result.content).main.nodes
    assert [node.op.name for node in nodes] == ["DEQUANTIZE", "CONV_2D", "DEPTHWISE_CONV_2D"]
    assert nodes[0].input().dtype == np.float16 and [layer.index for layer in result.report.layers] == [1]
