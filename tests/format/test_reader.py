import gzip
import io
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from litejit import ops
from litejit.format import read, write
from litejit.graph import limits
from tests.format.editing import (
    BIAS,
    HIDDEN,
    INPUT,
    NONZERO,
    OUTPUT,
    PACKED_WEIGHTS,
    ROWS,
    WEIGHT_VALUES,
    WEIGHTS,
    compressed_level,
    dense_level,
    edited,
    made,
    pack,
    sparse,
    two_layers,
    unpack,
)

NAN, INF = float("nan"), float("inf")


def signature(graph=0, tensor=INPUT):
    inputs = [made("TensorMap", name="x", tensorIndex=tensor)]
    return {"signatureDefs": [made("SignatureDef", signatureKey="main", subgraphIndex=graph, inputs=inputs)]}


def custom(name):
    return {"builtinCode": 32, "deprecatedBuiltinCode": 32, "customCode": name}


def strings(words):
    return {"weights": {"type": 5, "shape": [2]}, "weights_buffer": {"data": np.int32(words).view(np.uint8)}}


def blocks(**fields):
    """The bias becomes the scales of the weights' blocks."""
    details = made("BlockwiseQuantization", **{"scales": BIAS, "zeroPoints": -1, "blockSize": 4} | fields)
    return {"weights_scales": {"detailsType": 2, "details": details}, "bias": {"type": 0}}


REFUSED = {
    "another schema": ({"model": {"version": 4}}, "schema version 4"),
    "no graph": ({"model": {"subgraphs": []}}, "no graph"),
    "input index": ({"graph": {"inputs": [9]}}, "input tensor 9 does not exist"),
    "output left out": ({"graph": {"outputs": [-1]}}, "output tensor -1 does not exist"),
    "operand index": ({"second": {"inputs": [-2]}}, r"node 1 \(RELU\): tensor -2 does not exist"),
    "result index": ({"second": {"outputs": [5]}}, "tensor 5 does not exist"),
    "operator code index": ({"second": {"opcodeIndex": 2}}, "operator code 2 does not exist"),
    "buffer index": ({"weights": {"buffer": 70}}, "'weights'.*buffer 70 does not exist"),
    "buffer past the end": ({"weights_buffer": {"offset": 10**6, "size": 16}}, "truncated or damaged"),
    "buffer too short": ({"weights": {"shape": [4, 5]}}, "needs 20 bytes, but its buffer has 16"),
    "negative size": ({"x": {"shape": [1, -4]}}, "negative size"),
    "rank": ({"x": {"shape": [1] * 13}}, "rank 13; the limit is 12"),
    "size": ({"x": {"shape": [2**16, 2**15]}}, "the limit for a tensor"),
    "size behind a zero": ({"x": {"shape": [0, 2**30, 2**30]}}, "the limit for a tensor"),
    "negative scale": ({"x_scales": {"scale": [-1.0]}}, "positive and finite, but one is -1"),
    "infinite scale": ({"x_scales": {"scale": [INF]}}, "one is inf"),
    "NaN among scales": ({"weights_scales": {"scale": [1, NAN, 1, 1]}}, "one is nan"),
    "no zero point": ({"x_scales": {"zeroPoint": []}}, "1 scales but 0 zero points"),
    "zero point": ({"x_scales": {"zeroPoint": [128]}}, "zero point 128 lies outside int8"),
    "too few scales": ({"weights_scales": {"scale": [1, 1], "zeroPoint": [0, 0]}}, "2 scales for axis 0"),
    "quantized axis": ({"weights_scales": {"quantizedDimension": 2}}, "4 scales for axis 2"),
    "cycle": ({"first": {"inputs": [OUTPUT, WEIGHTS, BIAS]}}, "out of order or form a cycle"),
    "own input": ({"second": {"inputs": [OUTPUT]}}, "out of order or form a cycle"),
    "never written": ({"graph": {"inputs": []}}, "reads tensor 'x'.*nothing writes"),
    "written twice": ({"second": {"outputs": [HIDDEN]}}, "set twice, by node 0.* and by node 1"),
    "input overwritten": ({"second": {"outputs": [INPUT]}}, "set twice, by input 0"),
    "constant overwritten": ({"second": {"outputs": [BIAS]}}, "is a constant, but is also set by node 1"),
    "no such activation": ({"options": {"fusedActivationFunction": 9}}, "fused_activation_function is 9"),
    "quant_spec": ({"options": {"quantSpec": [1]}}, "quant_spec is not supported"),
    "operator version": ({"code": {"version": 99}}, "version 99 of RELU"),
    "Edge TPU": ({"code": custom("edgetpu-custom-op")}, "compiled for an Edge TPU"),
    "custom operator posing as a built-in": ({"code": custom("RELU")}, "cannot be named 'RELU'"),
    "escape codes in a name": ({"code": custom("\x1b[2J")}, r"cannot be named '\\x1b"),
    "damaged custom options": (
        {"code": custom("TFLite_Detection_PostProcess"), "second": {"customOptions": [200, 37, 8]}},
        "custom options are damaged",
    ),
    "external buffer": ({"weights": {"externalBuffer": 1}}, "not support: external buffers"),
    "multi-axis": ({"weights_scales": {"detailsType": 3}}, "not support: multiaxis quantization"),
    "no blocks": ({"weights_scales": {"detailsType": 2, "scale": None}}, "has no table for them"),
    "scales that are not there": (blocks(scales=9), "tensor 9 is not one"),
    "scales that are no constant": (blocks(scales=HIDDEN), "tensor 3 is not one"),
    "zero points that are no constant": (blocks(zeroPoints=INPUT), "its zero_points must be in a constant"),
    "blocks of nothing": (blocks(blockSize=0), r"blocks of \[1, 0\] do not fit"),
    "blocks that span rows": (blocks(blockSize=8), r"blocks of \[1, 8\] do not fit"),
    "too few blocks": (blocks(blockSize=2), r"do not fit \[4, 2\] blocks"),
    "blocks of another rank": (blocks(blockShape=[4]), r"blocks of \[4\] do not fit"),
    "variant": ({"x": {"type": 14}}, "tensors of type VARIANT"),
    "too few strings": (strings([1, 12, 12]), "does not hold the 2 strings"),
    "another count of strings": (strings([3, 16, 16, 16]), "does not hold the 2 strings"),
    "string past the end": (strings([2, 16, 16, 17]), "lie outside its buffer"),
    "string of negative length": (strings([2, 16, 12, 16]), "out of order"),
    "no such type": ({"weights": {"type": 99}}, "tensors of type 99"),
    "all that is lacking at once": (
        {"x": {"type": 14}, "weights": {"externalBuffer": 1}, "code": custom("Mine")},
        "external buffers, tensors of type VARIANT, the operator Mine",
    ),
    "sparse order": (sparse(NONZERO, [0, 0], ROWS), "traversal order"),
    "sparse values": (sparse(NONZERO[:4], [0, 1], ROWS), "name 5 values, but its buffer has 4"),
    "sparse level size": (sparse(NONZERO, [0, 1], [dense_level(3), ROWS[1]]), "3 entries for a size of 4"),
    "sparse segments": (sparse([1], [0, 1], [ROWS[0], compressed_level([0, 1, 0, 1, 1], [0])]), "segments"),
    "sparse index": (sparse([1], [0, 1], [ROWS[0], compressed_level([0, 1, 1, 1, 1], [4])]), "outside a size of 4"),
    "sparse block": (sparse(NONZERO, [0, 1, 2], [*ROWS, dense_level(3)], [1]), "blocks of 3 do not divide"),
    "sparse bomb": (sparse(NONZERO, [0, 1], ROWS, shape=(4, 2**29 - 1)), "unfold past the limit"),
}


@pytest.mark.parametrize(("changes", "message"), REFUSED.values(), ids=REFUSED)
def test_damage_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        read(edited(**changes))


# What LiteRT runs all the same, and what must be true of the module.
TOLERATED = {
    "buffer too long": ({"bias": {"shape": [2]}}, lambda m: m.main.tensors[BIAS].value.tolist() == [1, 2]),
    "data in buffer 0": ({"x_buffer": {"data": [1, 2, 3, 4]}}, lambda m: not m.main.tensors[HIDDEN].constant),
    "data for an input": ({"x": {"buffer": 1}}, lambda m: not m.main.inputs[0].constant),
    "stale shape signature": ({"x": {"shapeSignature": [-1]}}, lambda m: m.main.inputs[0].signature is None),
    "bad scale of a bias": ({"bias_scales": {"scale": [INF] * 4}}, lambda m: not m.main.tensors[BIAS].quantization),
    "custom details": ({"x_scales": {"detailsType": 1}}, lambda m: m.main.inputs[0].quant.zero_point == 3),
    "metadata buffer": ({"model": {"metadata": [made("Metadata", name="a", buffer=9)]}}, lambda m: not m.metadata),
    "signature's graph": ({"model": signature(graph=1)}, lambda m: not m.signatures),
    "signature's tensor": ({"model": signature(tensor=40)}, lambda m: m.signatures["main"].inputs == {"x": INPUT}),
    "signature's tensor, in doubt": (
        {"model": signature(tensor=40), "graph": {"inputs": [INPUT, BIAS]}},
        lambda m: m.signatures["main"].inputs == {},
    ),
}


@pytest.mark.parametrize(("changes", "holds"), TOLERATED.values(), ids=TOLERATED)
def test_harmless_flaws_are_passed_over(changes, holds):
    assert holds(read(edited(**changes)))


def archive(name):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as zipped:
        zipped.writestr(name, "{}")
    return file.getvalue()


MISTAKES = {
    "empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
    "HTML page": b"\n\n<!DOCTYPE html>\n<html>",
    "ONNX": b"\x08\x07\x12\x07pytorch\x1a\x032.1",
    r"Keras \(HDF5\)": b"\x89HDF\r\n\x1a\n\0\0",
    "Keras model": archive("metadata.json"),
    "PyTorch": archive("model/data.pkl"),
    "zip archive": archive("detect.tflite"),
    "gzip": gzip.compress(b"model"),
    "SavedModel": b"\x08\x01\x12\xaa\x01",
    "image": b"\xff\xd8\xff\xe0\0\x10JFIF",
    "where a model has b'TFL3'": b"something else",
}


@pytest.mark.parametrize(("message", "content"), MISTAKES.items(), ids=MISTAKES)
def test_other_files_are_recognised(message, content):
    with pytest.raises(ValueError, match=rf"not a \.tflite model: .*{message}"):
        read(content)


def test_every_truncation_is_refused():
    content = write(two_layers())
    for length in range(len(content)):
        with pytest.raises(ValueError, match=r"truncated|not a \.tflite"):
            read(content[:length])


@pytest.mark.parametrize(("limit", "what"), [("MAX_NODES", "operators"), ("MAX_TENSORS", "tensors")])
def test_counts_are_limited_over_all_graphs(monkeypatch, limit, what):
    model = unpack(edited())
    monkeypatch.setattr(limits, limit, len(getattr(model.subgraphs[0], what)))
    read(pack(model))
    model.subgraphs *= 2
    with pytest.raises(ValueError, match=f"too many {what}"):
        read(pack(model))


def test_a_small_file_cannot_unfold_into_a_large_one():
    copies = [made("Metadata", name=str(number), buffer=1) for number in range(100)]
    content = edited(
        model={"metadata": copies},
        weights={"type": 9, "shape": [4, 2**15]},
        weights_buffer={"data": np.zeros(2**17, np.uint8)},
    )
    with pytest.raises(ValueError, match="same bytes over and over"):
        read(content)


@pytest.mark.parametrize("wrap", [bytes, bytearray, memoryview])
def test_weights_are_read_only_views_of_the_file(wrap):
    content = wrap(edited())
    weights = read(content).main.tensors[WEIGHTS].value
    assert_array_equal(weights, WEIGHT_VALUES)
    assert np.shares_memory(weights, np.frombuffer(content, np.uint8))
    assert not weights.flags.writeable


@pytest.mark.parametrize("changes", PACKED_WEIGHTS.values(), ids=PACKED_WEIGHTS)
def test_packed_weights_come_out_dense(changes):
    assert_array_equal(read(edited(**changes)).main.tensors[WEIGHTS].value, WEIGHT_VALUES, strict=True)


def test_tensors_that_share_a_packed_buffer_share_its_values():
    model = unpack(edited(**PACKED_WEIGHTS["int4"]))
    model.subgraphs *= 2
    assert np.shares_memory(*(graph.tensors[WEIGHTS].value for graph in read(pack(model)).graphs))


def test_a_buffer_may_follow_the_flatbuffer():
    content = edited(weights_buffer={"data": None, "offset": 4096, "size": 16}).ljust(4096) + WEIGHT_VALUES.tobytes()
    assert_array_equal(read(content).main.tensors[WEIGHTS].value, WEIGHT_VALUES)


def test_a_bias_may_name_the_axis_of_its_weights():
    assert read(edited(bias_scales={"quantizedDimension": 3})).main.tensors[BIAS].quant.axis == 0


def test_one_zero_point_may_stand_for_all():
    assert list(read(edited(weights_scales={"zeroPoint": [0]})).main.tensors[WEIGHTS].quant.zero_points) == [0] * 4


@pytest.mark.parametrize(
    ("code", "name"),
    [({"builtinCode": 0}, "RELU"), ({"builtinCode": 999}, "BUILTIN_999"), (custom("Mine"), "Mine")],
    ids=["old one-byte code", "future operator", "custom operator"],
)
def test_operators_keep_their_names(code, name):
    op = read(edited(code=code)).main.nodes[1].op
    assert (op.name, isinstance(op, ops.Unknown)) == (name, name != "RELU")
