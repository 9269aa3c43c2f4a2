"""MediaPipe's pooling against its definition. XNNPACK, the oracle, takes only windows that tile the image."""

import itertools

import numpy as np
import pytest

from litejit import format, ops
from litejit.graph import Module
from litejit.ops.mediapipe import MaxPoolingWithArgmax2D, MaxUnpooling2D
from tests.reference import Reference


def run(op, outputs, *arrays):
    builder = format.Builder()
    inputs = [builder.input(x.shape) for x in arrays]
    return Reference(Module((builder.graph(builder.node(op, inputs, inputs[:1] * outputs)),)))(*arrays)


@pytest.mark.parametrize(("padding", "top", "left"), [(ops.Padding.SAME, 1, 1), (ops.Padding.VALID, 0, 0)])
def test_overlapping_windows_give_the_first_of_equal_maxima(padding, top, left):
    x = np.random.default_rng(0).integers(-3, 2, (2, 7, 6, 3)).astype(np.float32)
    maxima, places = run(MaxPoolingWithArgmax2D(padding, 2, 1, 3, 4, ops.Activation.RELU), 2, x)
    assert maxima.shape == ((2, 4, 6, 3) if top else (2, 3, 3, 3))
    padded = np.pad(x, [(0, 0), (top, 3), (left, 3), (0, 0)], constant_values=-np.inf)
    for at in itertools.product(*map(range, maxima.shape)):
        image, row, column, channel = at
        window = padded[image, 2 * row : 2 * row + 3, column : column + 4, channel]
        assert (maxima[at], places[at]) == (max(window.max(), 0), np.float32(window.argmax()) + np.float32(0.1))


def unpool(*places, stride=2):
    values, places = (np.float32(row).reshape(1, 1, 2, 1) for row in ([5, 7], places))
    return run(MaxUnpooling2D(ops.Padding.VALID, 2, stride, 2, 2), 1, values, places)[0][0, ..., 0].tolist()


def test_values_go_to_their_places():
    assert unpool(3.1, 0.1) == [[0, 0, 7, 0], [0, 5, 0, 0]]
    assert unpool(1.1, 0.1, stride=1) == [[0, 7, 0, 0], [0, 0, 0, 0]]  # the later one stays


@pytest.mark.parametrize(("place", "stride"), [(4.1, 2), (-1, 2), (np.nan, 2), (1e30, 2), (1.1, 3)])
def test_a_place_outside_its_window_or_the_image_is_refused(place, stride):
    with pytest.raises(ValueError, match=r"out of range|not finite"):
        unpool(0.1, place, stride=stride)
