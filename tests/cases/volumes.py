"""Convolutions of volumes."""

import numpy as np

from litejit import ops
from litejit.format import Builder

VALID = {"padding": ops.Padding.VALID}
STRIDES = {"stride_d": 2, "stride_h": 3, "stride_w": 2}
DILATIONS = {"dilation_d_factor": 2, "dilation_h_factor": 1, "dilation_w_factor": 3}

# The volume that the window slides over, the window, the channels that the forward convolution gives, and options.
LAYERS = {
    "plain": ((1, 5, 6, 7, 3), (3, 3, 3), 10, {}),
    "valid": ((2, 5, 6, 7, 4), (2, 3, 4), 5, VALID),
    "strided": ((1, 6, 8, 7, 5), (3, 2, 4), 7, STRIDES),
    "strided, valid, with some left over": ((1, 6, 9, 8, 5), (3, 2, 3), 3, STRIDES | VALID),
    "dilated": ((1, 6, 4, 9, 2), (3, 2, 2), 9, DILATIONS),
    "pointwise": ((2, 3, 4, 5, 19), (1, 1, 1), 18, {}),
    "along time only": ((1, 9, 3, 3, 8), (5, 1, 1), 8, {}),
    "within frames only": ((2, 3, 6, 5, 8), (1, 3, 3), 8, {}),
    "window larger than the volume": ((1, 1, 2, 3, 3), (4, 5, 3), 2, {}),
    "RELU6": ((1, 3, 4, 4, 3), (2, 2, 2), 4, {"fused_activation_function": ops.Activation.RELU6}),
}


def convolve(maker, volume, window, channels, options, biased=True):
    weights = maker.values((*window, volume[4], channels), "float32", (-1, 1))
    x, bias = maker.input(volume, "float32"), maker.values((channels,), "float32") if biased else None
    return maker.node(ops.Conv3D(**options), [x, weights, bias], x)


def transpose(maker, volume, window, channels, options, biased=True):
    weights = maker.values((*window, volume[4], channels), "float32", (-1, 1))
    forward = Builder()
    x = maker.input(forward.apply(ops.Conv3D(**options), forward.input(volume), weights).shape, "float32")
    bias = maker.values(volume[4:], "float32") if biased else None
    return maker.node(ops.Conv3DTranspose(**options), [np.int32(volume), weights, x, bias], x)


def recipes():
    for family, recipe in ("conv_3d", convolve), ("conv_3d_transpose", transpose):
        for name, arguments in LAYERS.items():
            yield f"{family}/float32/{name}", recipe, *arguments
        yield f"{family}/float32/no bias", recipe, *LAYERS["plain"], False
