"""Loops as converters write them."""

import numpy as np

from litejit import ops
from litejit.format import write
from tools.harness.flows import Flow


def recurrent(steps=6, width=9, turns=None):
    """h = tanh(W x[i] + U h), with each h written to the sequence."""
    rng, f = np.random.default_rng(0), Flow()
    w, u = rng.standard_normal((2, width, width), np.float32) / np.float32(width**0.5)

    def step(f, i, xs, h, ys):
        x = f.apply(ops.Gather(), xs, i)
        h = f.apply(ops.Tanh(), f.add(f.apply(ops.FullyConnected(), x, w), f.apply(ops.FullyConnected(), h, u)))
        return xs, h, f.set_item(ys, i, f.apply(ops.Reshape(), h, np.int32([1, 1, width])))

    xs = f.input((steps, 1, width))
    return f.module(
        f.repeat(turns or steps, step, xs, np.zeros((1, width), np.float32), np.zeros(xs.shape, np.float32))[1:]
    )


def windows(turns, step, length, first=0):
    """Adds up the elements of each x[:, :, first + step * i :][:length], for an int32 x of shape [4, 5, 7]."""
    f = Flow()

    def body(f, i, x, total):
        begin = f.add(f.apply(ops.Mul(), i, np.int32(step)), first)
        bounds = f.indices(0, 0, begin), f.indices(0, 0, f.add(begin, length))
        window = f.apply(ops.StridedSlice(3, 3), x, *bounds, np.int32([1, 1, 1]), shape=(1, 1, 1))
        return x, f.add(total, f.apply(ops.Sum(), window, np.int32([0, 1, 2])))

    return f.module(f.repeat(turns, body, f.input((4, 5, 7), np.int32), np.int32(0))[1])


def seeds():
    yield "recurrent_loop", write(recurrent())
    yield "windows_in_a_loop", write(windows(3, 2, 3))
