"""Files that the writer would never make, by editing a good one through LiteRT's object API."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from litejit import ops
from litejit.format import Builder, write
from litejit.format.table import write_table
from litejit.graph import Quantization

INPUT, WEIGHTS, BIAS, HIDDEN, OUTPUT = range(5)
WEIGHT_VALUES = np.int8([[1, 0, 0, -2], [0, 0, 0, 0], [0, 7, 0, 0], [-8, 0, 3, 0]])


def two_layers():
    """An int8 FULLY_CONNECTED with a scale per channel, then a RELU."""
    builder = Builder()
    x = builder.input((1, 4), np.int8, Quantization.of(0.5, 3), name="x")
    weights = builder.constant(WEIGHT_VALUES, Quantization.of([0.5, 0.25, 0.5, 1]), name="weights")
    bias = builder.constant(np.int32([1, 2, 3, 4]), Quantization.of([0.25, 0.125, 0.25, 0.5]), name="bias")
    hidden = builder.apply(ops.FullyConnected(), x, weights, bias, quantization=Quantization.of(2), name="hidden")
    return builder.graph(builder.apply(ops.Relu(), hidden, name="y"))


def unpack(content):
    return schema.ModelT.InitFromPackedBuf(bytearray(content))


def pack(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def edited(**changes):
    """`two_layers` with changes such as `weights={"shape": [3]}`, each to the part that its keyword names."""
    model = unpack(write(two_layers()))
    graph = model.subgraphs[0]
    parts = {"model": model, "graph": graph, "first": graph.operators[0], "second": graph.operators[1]}
    parts |= {"options": graph.operators[0].builtinOptions, "code": model.operatorCodes[1]}
    for tensor in graph.tensors:
        name = tensor.name.decode()
        parts |= {name: tensor, f"{name}_scales": tensor.quantization, f"{name}_buffer": model.buffers[tensor.buffer]}
    for part, fields in changes.items():
        for field, value in fields.items():
            assert hasattr(parts[part], field)
            setattr(parts[part], field, value)
    return pack(model)


def made(kind, **fields):
    """A table of the object API."""
    table = getattr(schema, f"{kind}T")()
    vars(table).update(fields)
    return table


def dense_level(size):
    return made("DimensionMetadata", denseSize=size)


def compressed_level(segments, indices):
    vectors = {
        "arraySegments": made("Uint8Vector", values=segments),
        "arrayIndices": made("Int32Vector", values=indices),
    }
    return made("DimensionMetadata", format=1, arraySegmentsType=3, arrayIndicesType=1, **vectors)


def sparse(values, order, levels, blocks=(), shape=(4, 4)):
    """The changes that make the weights sparse."""
    sparsity = made("SparsityParameters", traversalOrder=order, blockMap=list(blocks), dimMetadata=levels)
    weights = {"sparsity": sparsity, "shape": list(shape)}
    return {"weights": weights, "weights_buffer": {"data": np.int8(values).view(np.uint8)}}


def metadata_for(label_file):
    """TFLITE_METADATA that names the first output's label file."""
    builder = flatbuffers.Builder()
    table = write_table(builder, "AssociatedFile", name=label_file, type=2)
    table = write_table(builder, "TensorMetadata", associated_files=[table])
    table = write_table(builder, "SubGraphMetadata", output_tensor_metadata=[table])
    builder.Finish(write_table(builder, "ModelMetadata", subgraph_metadata=[table]), b"M001")
    return bytes(builder.Output())


ROWS = [dense_level(4), compressed_level([0, 2, 2, 3, 5], [0, 3, 1, 0, 2])]
NONZERO = [1, -2, 7, -8, 3]

# Other ways to store WEIGHT_VALUES.
PACKED_WEIGHTS = {
    "int4": {"weights": {"type": 17}, "weights_buffer": {"data": [0x01, 0xE0, 0, 0, 0x70, 0, 0x08, 0x03]}},
    "compressed rows": sparse(NONZERO, [0, 1], ROWS),
    "compressed rows of int4": {
        "weights": sparse(NONZERO, [0, 1], ROWS)["weights"] | {"type": 17},
        "weights_buffer": {"data": [0xE1, 0x87, 0x03]},
    },
    "compressed columns": sparse(
        [1, -8, 7, 3, -2], [1, 0], [dense_level(4), compressed_level([0, 2, 3, 4, 5], [0, 3, 2, 3, 0])]
    ),
    "blocks of 1x2": sparse(
        [1, 0, 0, -2, 0, 7, -8, 0, 3, 0],
        [0, 1, 2],
        [dense_level(4), compressed_level([0, 2, 2, 3, 5], [0, 1, 0, 0, 1]), dense_level(2)],
        blocks=[1],
    ),
    "blocks of 2x2": sparse(
        [1, 0, 0, 0, 0, -2, 0, 0, 0, 7, -8, 0, 0, 0, 3, 0],
        [0, 1, 2, 3],
        [dense_level(2), compressed_level([0, 2, 4], [0, 1, 0, 1]), dense_level(2), dense_level(2)],
        blocks=[0, 1],
    ),
}
