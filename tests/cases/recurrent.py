"""LSTMs, plain RNNs and SVDF."""

from litejit import ops
from litejit.graph import Quantization
from litejit.ops import Activation
from tests.cases.weighted import hybrid_weights

STEPS, BATCH, DEPTH, CELLS = 6, 2, 11, 16
FLOAT_KINDS = "float32", "hybrid"

# Options, and the optional parts that the node has.
LSTMS = {
    "plain": ({}, ()),
    "time major": ({"time_major": True}, ()),
    "clipped cell": ({"cell_clip": 0.4}, ()),
    "coupled gates": ({}, ("coupled",)),
    "peepholes": ({}, ("peepholes",)),
    "projection": ({"proj_clip": 0.3}, ("projection",)),
    "layer normalization": ({}, ("norm",)),
    "everything": ({"cell_clip": 2.0}, ("coupled", "peepholes", "projection", "norm")),
}
TIME_MAJOR, BATCH_MAJOR, MERGED = {"time_major": True}, {"time_major": False}, {"merge_outputs": True}
# The layers and types that TFLite gets right, options, and what the second input sequence is for.
BOTH_WAYS = {
    "time major": (("lstm/float32", "lstm/hybrid", "rnn/float32"), TIME_MAJOR, None),
    "batch major": (("lstm/float32", "lstm/hybrid", "rnn/float32", "rnn/hybrid"), BATCH_MAJOR, None),
    "merged, time major": (("lstm/float32", "lstm/hybrid"), TIME_MAJOR | MERGED, None),
    "merged, batch major": (("rnn/float32", "rnn/hybrid"), BATCH_MAJOR | MERGED, None),
    "auxiliary input": (("lstm/float32", "lstm/hybrid", "rnn/float32", "rnn/hybrid"), BATCH_MAJOR, "auxiliary"),
    "an input each way": (("lstm/float32", "lstm/hybrid", "rnn/float32"), TIME_MAJOR, "backward"),
}


def weights(maker, kind, *shape, wide=False):
    dtype = "int16" if wide and kind == "int8" else "float32" if kind == "float32" else "int8"
    values = maker.values(shape, dtype, (-0.4, 0.4))
    scale = 0.4 / (32768 if dtype == "int16" else 128)
    return maker.constant(hybrid_weights(values) if kind == "hybrid" else values, scale, 0)


def bias(maker, kind, size):
    return maker.values((size,), *(("int32", (-3000, 3000)) if kind == "int8" else ("float32", (-1, 1))))


def sequence(maker, op, kind, depth=DEPTH):
    leading = (BATCH,) if op.rank == 2 else (STEPS, BATCH) if op.time_major else (BATCH, STEPS)
    return maker.input((*leading, depth), "int8" if kind == "int8" else "float32")


def each_gate(parts, make, present=True, count=4):
    return [make() if present and (gate or "coupled" not in parts) else None for gate in range(count)]


def layer(maker, kind, parts, cells, outputs):
    """The 17 tensors of one direction of an LSTM."""
    recurrent = ("float32", cells) if "diagonal" in parts else (kind, cells, outputs)
    projected = "projection" in parts
    return [
        *each_gate(parts, lambda: weights(maker, kind, cells, DEPTH)),
        *each_gate(parts, lambda: weights(maker, *recurrent)),
        *each_gate(parts, lambda: weights(maker, kind, cells, wide=True), "peepholes" in parts, 3),
        *each_gate(parts, lambda: bias(maker, kind, cells)),
        *((weights(maker, kind, outputs, cells), bias(maker, kind, outputs)) if projected else (None, None)),
    ]


def lstm(maker, op, kind, parts, cell_scale=2**-11, cells=CELLS):
    # TFLite's integer peepholes go wrong where a projection changes the width.
    integer, outputs = kind == "int8", 9 if "projection" in parts and "peepholes" not in parts else cells
    x, y = sequence(maker, op, kind), maker.output("int8" if integer else "float32", 1 / 128)
    inputs = [
        x,
        *layer(maker, kind, parts, cells, outputs),
        maker.builder.variable((BATCH, outputs), y.dtype, y.quantization),
        maker.builder.variable((BATCH, cells), *(("int16", Quantization.of(cell_scale)) if integer else ())),
        *each_gate(
            parts,
            lambda: weights(maker, kind, cells, wide=True) if integer else bias(maker, kind, cells),
            "norm" in parts,
        ),
    ]
    hidden = maker.output("int8", 1 / 150) if "projection" in parts else y
    intermediates = [*(maker.output("int16", 3e-4) for _ in range(4)), hidden] if integer else []
    if "8x8_8" in parts:
        intermediates = [maker.output(*form) for _ in range(4) for form in (("int16", 3e-4), ("int8",), ("int8", 0.01))]
    if "no feedback to the output gate" in parts:
        inputs[8] = maker.constant(0 * inputs[8].data, inputs[8].quant.scale, 0)
    return maker.node(op, inputs, y, intermediates=intermediates)


def basic_lstm(maker, dtype, variables):
    integer = dtype == "uint8"
    x = maker.input((BATCH, DEPTH), dtype, scale=2**-7, zero_point=128)
    cell = maker.output("int16" if integer else dtype, 2**-11)
    if variables:
        output, state = (maker.builder.variable((BATCH, CELLS), like.dtype, like.quantization) for like in (x, cell))
    else:
        output, state = (maker.input((BATCH, CELLS), like.dtype.name, like=like) for like in (x, cell))
    matrix = maker.constant(maker.values((4 * CELLS, DEPTH + CELLS), dtype, (-0.4, 0.4)), 2**-7)
    biases = bias(maker, "int8" if integer else dtype, 4 * CELLS)
    inputs = [x, output, matrix, maker.builder.constant(biases, Quantization.of(7e-5) if integer else None), state]
    return maker.node(ops.Lstm(kernel_type=ops.LstmKernel.BASIC), inputs, x, cell, x, cell)


def bidirectional_lstm(maker, op, kind, purpose, parts=(), depth=DEPTH):
    # TFLite insists that both directions have one size.
    x, outputs = sequence(maker, op, kind), 9 if "projection" in parts else CELLS
    inputs = [x, *layer(maker, kind, parts, CELLS, outputs), *layer(maker, kind, parts, CELLS, outputs)]
    inputs += [maker.builder.variable((BATCH, width)) for width in (outputs, CELLS) * 2]
    inputs += [purpose and sequence(maker, op, kind, depth)]
    for _ in range(2):
        inputs += each_gate(parts, lambda: weights(maker, kind, CELLS, depth), purpose == "auxiliary")
    return maker.node(op, inputs, *[x] * (1 if op.merge_outputs else 2))


def rnn_layer(maker, kind, cells):
    matrices = weights(maker, kind, cells, DEPTH), weights(maker, kind, cells, cells)
    return *matrices, bias(maker, kind, cells), maker.builder.variable((BATCH, cells))


def rnn(maker, op, kind):
    x = sequence(maker, op, kind)
    return maker.node(op, [x, *rnn_layer(maker, kind, 19)], x)


def bidirectional_rnn(maker, op, kind, purpose, depth=DEPTH):
    x, sizes = sequence(maker, op, kind), (13, 7)
    inputs = [x, *(tensor for cells in sizes for tensor in rnn_layer(maker, kind, cells))]
    inputs += [purpose and sequence(maker, op, kind, depth)]
    inputs += [weights(maker, kind, cells, depth) if purpose == "auxiliary" else None for cells in sizes]
    return maker.node(op, inputs, *[x] * (1 if op.merge_outputs else 2))


BIDIRECTIONAL = {
    "lstm": (bidirectional_lstm, ops.BidirectionalSequenceLstm),
    "rnn": (bidirectional_rnn, ops.BidirectionalSequenceRnn),
}


def svdf(maker, op, kind, biased=True, memory=2):
    filters, dtype = 12, "int8" if kind == "int8" else "float32"
    inputs = [
        maker.input((BATCH, DEPTH), dtype),
        weights(maker, kind, filters, DEPTH),
        weights(maker, kind, filters, memory, wide=True),
        bias(maker, kind, filters // op.rank) if biased else None,
        maker.builder.variable(
            (BATCH, filters * memory), *(("int16", Quantization.of(1e-3)) if kind == "int8" else ())
        ),
    ]
    return maker.node(op, inputs, maker.output(dtype))


def recipes():
    one_way, asymmetric = ops.UnidirectionalSequenceLstm, {"asymmetric_quantize_inputs": True}
    for kind in *FLOAT_KINDS, "int8":
        for name, (options, parts) in LSTMS.items():
            yield f"lstm/{kind}/{name}", lstm, one_way(**options), kind, parts
        yield f"lstm_step/{kind}/projection", lstm, ops.Lstm(cell_clip=0.6), kind, ("projection",)
        yield f"lstm_step/{kind}/normalized, ending inside a vector", lstm, ops.Lstm(), kind, ("norm",), 2**-11, 21
        yield f"svdf/{kind}/long memory", svdf, ops.Svdf(rank=2), kind, True, 37
        yield f"svdf/{kind}/no memory", svdf, ops.Svdf(), kind, True, 1
        yield f"svdf/{kind}/rank 1", svdf, ops.Svdf(), kind
        yield f"svdf/{kind}/rank 3, no bias", svdf, ops.Svdf(rank=3), kind, False, 5
    yield "lstm/hybrid/asymmetric", lstm, one_way(**asymmetric), "hybrid", ()
    yield "lstm/float32/RELU6", lstm, one_way(Activation.RELU6), "float32", ()
    for exponent in -15, -9:
        yield f"lstm/int8/cell scale 2^{exponent}", lstm, one_way(), "int8", (), 2.0**exponent
    # TFLite's output gate reads its recurrent multiplier from the wrong place.
    parts = "8x8_8", "coupled", "projection", "norm", "no feedback to the output gate"
    yield "lstm_step/int8/8x8_8", lstm, ops.Lstm(), "int8", parts, 2**-15
    yield "lstm_step/int8/8x8_8, clipped", lstm, ops.Lstm(cell_clip=0.3, proj_clip=0.4), "int8", parts, 2**-15
    for dtype in "float32", "uint8":
        yield f"basic_lstm/{dtype}/states as inputs", basic_lstm, dtype, False
        yield f"basic_lstm/{dtype}/states as variables", basic_lstm, dtype, True
    for kind in FLOAT_KINDS:
        yield f"lstm/{kind}/diagonal", lstm, one_way(diagonal_recurrent_tensors=True), kind, ("diagonal",)
        yield f"rnn/{kind}/one step", rnn, ops.Rnn(Activation.RELU), kind
        yield f"rnn/{kind}/batch major", rnn, ops.UnidirectionalSequenceRnn(), kind
    for name, (layers, options, purpose) in BOTH_WAYS.items():
        for family, kind in (layer.split("/") for layer in layers):
            recipe, op = BIDIRECTIONAL[family]
            yield f"bidirectional_{family}/{kind}/{name}", recipe, op(**options), kind, purpose
    op, parts = ops.BidirectionalSequenceLstm(cell_clip=0.5, proj_clip=0.4), ("coupled", "peepholes", "projection")
    yield "bidirectional_lstm/float32/every part", bidirectional_lstm, op, "float32", "auxiliary", parts
    yield (
        "rnn/hybrid/time major, asymmetric",
        rnn,
        ops.UnidirectionalSequenceRnn(time_major=True, **asymmetric),
        "hybrid",
    )
    yield "rnn/float32/SIGN_BIT", rnn, ops.Rnn(Activation.SIGN_BIT), "float32"
    yield "svdf/hybrid/asymmetric, TANH", svdf, ops.Svdf(Activation.TANH, rank=2, **asymmetric), "hybrid"
