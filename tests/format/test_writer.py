import io
import zipfile
from dataclasses import fields, replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from litejit import ops
from litejit.format import Builder, attachments, options, read, schema, write
from litejit.graph import Module, Signature
from tests import oracle
from tests.format import seeds
from tests.format.editing import INPUT, OUTPUT, two_layers, unpack

BUILT_IN = sorted(ops.OPERATORS.keys() & schema.numbers("BuiltinOperator").keys())

# Options that change no result: shapes, types and scales already say the same.
REDUNDANT_OPTIONS = {"pot_scale_int16", "in_data_type", "out_data_type", "quant_spec"}

# Chosen for their features: sparsity, intermediates, int16, variables, attachments, custom options and signatures.
REAL_MODELS = [
    "blazeface_full_range_sparse_fp16",
    "dtln_noise_suppression_qs8",
    "kws_ds_cnn_small_int16",
    "lstm_mnist_fp32",
    "micro_wake_word_okay_nabu_v2_qs8",
    "mlperf_tiny_kws_hybrid",
    "mobilenet_v1_0.25_128_qu8",
    "ssd_mobilenet_v1_coco_qu8",
    "two_signatures_toy_fp32",
]


@pytest.mark.parametrize("name", BUILT_IN)
def test_an_operator_has_the_options_of_its_table(name):
    table = options.table_name(name)
    stored = set(schema.layout(table)) if table else set()
    declared = {field.name.removesuffix("_") for field in fields(ops.OPERATORS[name])}
    assert stored - REDUNDANT_OPTIONS <= declared <= stored


@pytest.mark.parametrize("name", REAL_MODELS)
def test_a_real_model_written_again_gives_the_same_results(shared, name):
    content = (shared / f"corpus/models/{name}.tflite").read_bytes()
    module = read(content)
    written = write(module)
    again = read(written)
    assert (again.signatures, again.metadata) == (module.signatures, module.metadata)
    assert attachments.unpack(again.attachments) == attachments.unpack(module.attachments)
    inputs = [np.random.default_rng(0).uniform(0, 9, x.shape).astype(x.dtype) for x in module.main.inputs]
    for ours, theirs in zip(oracle.run(written, *inputs), oracle.run(content, *inputs), strict=True):
        assert_array_equal(ours, theirs)


def newer_than_2_14(model):
    first_new = schema.numbers("BuiltinOperator")["STABLEHLO_LOGISTIC"]
    tensors = [tensor for graph in model.subgraphs for tensor in graph.tensors]
    return any(code.builtinCode >= first_new for code in model.operatorCodes) or any(
        tensor.type >= schema.numbers("TensorType")["INT4"] or (tensor.quantization and tensor.quantization.details)
        for tensor in tensors
    )


@pytest.mark.parametrize("package", ["tflite_runtime", "ai_edge_litert"])
def test_every_operator_is_written_at_a_version_that_the_peers_have(package):
    interpreter = pytest.importorskip(f"{package}.interpreter").Interpreter
    for name, content in seeds.one_node_models().items():
        if package == "ai_edge_litert" or not (name.startswith("GELU_int16") or newer_than_2_14(unpack(content))):
            assert interpreter(model_content=content).get_output_details()


def test_reading_loses_nothing_that_was_written():
    for name, content in seeds.one_node_models().items():
        assert write(read(content)) == content, name


def test_versions_are_those_of_the_converter(shared):
    for path in sorted((shared / "mobilenets").glob("*v3*_qs8.tflite")):
        content = path.read_bytes()
        model = unpack(content)
        declared = [model.operatorCodes[operator.opcodeIndex].version for operator in model.subgraphs[0].operators]
        assert [node.op.version(node) for node in read(content).main.nodes] == declared


def test_a_signature_follows_its_tensors_to_their_new_places():
    graph = replace(two_layers(), tensors=())
    unused = Builder().input((1,), name="unused")
    graph = replace(graph, inputs=(replace(unused, index=-1), *graph.inputs))
    module = read(write(Module((graph,), {"main": Signature(0, {"in": INPUT}, {"out": OUTPUT})})))
    signature, tensors = module.signatures["main"], module.main.tensors
    assert (tensors[signature.inputs["in"]].name, tensors[signature.outputs["out"]].name) == ("x", "y")


def test_attachments_are_stored_at_offsets_from_the_start_of_the_file():
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("labels.txt", "cat\n")
    content = write(Module((two_layers(),), attachments=packed.getvalue()))
    (member,) = zipfile.ZipFile(io.BytesIO(content)).infolist()
    assert member.compress_type == zipfile.ZIP_STORED
    assert int.from_bytes(content[-6:-2], "little") == content.rindex(b"PK\x01\x02")
    assert attachments.unpack(read(content).attachments) == {"labels.txt": b"cat\n"}


def test_a_large_attachment_is_found_from_the_end_of_the_file():
    packed, words = io.BytesIO(), bytes(range(256)) * 2**13
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr("vocabulary", words)
    content = write(Module((two_layers(),), attachments=packed.getvalue()))
    assert attachments.unpack(read(content).attachments) == {"vocabulary": words}


def test_buffers_are_aligned():
    content = write(two_layers())
    start = np.frombuffer(content, np.uint8).ctypes.data
    assert [(x.value.ctypes.data - start) % 16 for x in read(content).main.tensors if x.constant] == [0, 0]


def unknown(op):
    builder = Builder()
    return builder.graph(builder.apply(op, builder.input((1,)), shape=(1,)))


def test_a_custom_operator_keeps_its_options():
    op = ops.Unknown("Mine", b"\x01\x02\x03")
    assert read(write(unknown(op))).main.nodes[0].op == op


def test_options_that_were_not_read_are_not_silently_dropped():
    with pytest.raises(ValueError, match="cannot write SVDF"):
        write(unknown(ops.Unknown("SVDF")))
