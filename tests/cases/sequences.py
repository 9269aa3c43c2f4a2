"""LSTMs, RFFT2D and detection post-processing."""

import numpy as np

from litejit import ops
from litejit.graph import Quantization
from tests.cases.weighted import hybrid_weights

STEPS, BATCH, DEPTH, CELLS = 6, 2, 11, 16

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


def lstm(maker, kind, options, parts):
    # TFLite's integer peepholes go wrong where a projection changes the width.
    integer, outputs = kind == "int8", 9 if "projection" in parts and "peepholes" not in parts else CELLS

    def weights(*shape, wide=False):
        dtype = "int16" if wide and integer else "float32" if kind == "float32" else "int8"
        values = maker.values(shape, dtype, (-0.4, 0.4))
        return maker.constant(
            hybrid_weights(values) if kind == "hybrid" else values, 0.4 / (32768 if dtype == "int16" else 128), 0
        )

    def bias(size):
        return maker.values((size,), "int32", (-3000, 3000)) if integer else maker.values((size,), "float32", (-1, 1))

    def each_gate(make, present=True, count=4):
        return [make() if present and (gate or "coupled" not in parts) else None for gate in range(count)]

    shape = (STEPS, BATCH, DEPTH) if options.get("time_major") else (BATCH, STEPS, DEPTH)
    x, y = maker.input(shape, "int8" if integer else "float32"), maker.output("int8" if integer else "float32", 1 / 128)
    inputs = [
        x,
        *each_gate(lambda: weights(CELLS, DEPTH)),
        *each_gate(lambda: weights(CELLS, outputs)),
        *each_gate(lambda: weights(CELLS, wide=True), "peepholes" in parts, 3),
        *each_gate(lambda: bias(CELLS)),
        *((weights(outputs, CELLS), bias(outputs)) if "projection" in parts else (None, None)),
        maker.builder.variable((BATCH, outputs), y.dtype, y.quantization),
        maker.builder.variable((BATCH, CELLS), *(("int16", Quantization.of(2**-11)) if integer else ())),
        *each_gate(lambda: weights(CELLS, wide=True) if integer else bias(CELLS), "norm" in parts),
    ]
    hidden = maker.output("int8", 1 / 150) if "projection" in parts else y
    intermediates = [*(maker.output("int16", 3e-4) for _ in range(4)), hidden] if integer else []
    return maker.node(ops.UnidirectionalSequenceLstm(**options), inputs, y, intermediates=intermediates)


def fourier(maker, shape, lengths):
    return maker.node(ops.Rfft2D(), [maker.input(shape, "float32"), np.int32(lengths)], maker.output("complex64"))


def detect(maker, dtype, options):
    count, classes = 700, 5
    encodings = maker.input((1, count, 4), dtype)
    scores = maker.input((1, count, classes + 1), dtype, (0, 1), scale=1 / 256, zero_point=0)
    anchors = maker.random.uniform([0, 0, 0.2, 0.2], [1, 1, 0.6, 0.6], (count, 4))
    anchors = maker.constant((anchors * (255 if dtype == "uint8" else 1)).astype(dtype), 1 / 255, 0)
    scales = {"y_scale": 10.0, "x_scale": 10.0, "h_scale": 5.0, "w_scale": 5.0}
    op = ops.DetectionPostProcess(num_classes=classes, nms_score_threshold=0.3, **scales, **options)
    return maker.node(op, [encodings, scores, anchors], *[maker.output("float32")] * 4)


def recipes():
    for kind in "float32", "int8", "hybrid":
        for name, arguments in LSTMS.items():
            yield f"lstm/{kind}/{name}", lstm, kind, *arguments
    yield "lstm/hybrid/asymmetric", lstm, "hybrid", {"asymmetric_quantize_inputs": True}, ()
    yield "lstm/float32/RELU6", lstm, "float32", {"fused_activation_function": ops.Activation.RELU6}, ()
    yield "rfft2d/float32/padded rows", fourier, (5, 1, 50), (1, 64)
    yield "rfft2d/float32/cut image", fourier, (2, 11, 19), (8, 16)
    for dtype in "float32", "uint8":
        for name, options in {
            "fast": {"max_detections": 10, "nms_iou_threshold": 0.5},
            "fast, many suppressed": {"max_detections": 35, "nms_iou_threshold": 0.2},
            "regular": {"max_detections": 20, "nms_iou_threshold": 0.5, "use_regular_nms": True},
            "regular, many suppressed": {"max_detections": 400, "nms_iou_threshold": 0.1, "use_regular_nms": True},
            "quota": {
                "max_detections": 20,
                "nms_iou_threshold": 0.5,
                "use_regular_nms": True,
                "detections_per_class": 3,
            },
        }.items():
            yield f"detection/{dtype}/{name}", detect, dtype, options
    options = {"max_detections": 10, "nms_iou_threshold": 0.5, "max_classes_per_detection": 3}
    yield "detection/float32/three classes a box", detect, "float32", options
