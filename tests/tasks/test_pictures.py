"""Saving the output of a picture-to-picture model."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import litejit
from litejit import ops
from litejit.format import write
from litejit.graph import Quantization
from tests.tasks import toys
from tests.tasks.toys import Builder, says

PIXELS = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
PHOTO = Image.fromarray(PIXELS)
IMAGENET = "--mean 123.675,116.28,103.53 --std 58.395,57.12,57.375"


def applying(op, *constants):
    builder = Builder()
    return write(builder.graph(builder.apply(op, builder.input((1, 16, 16, 3)), *constants)))


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (toys.copying((1, 16, 16, 3)), IMAGENET),
        (toys.copying((1, 3, 16, 16)), IMAGENET),
        (toys.copying((1, 1, 1, 3), signature=(1, -1, -1, 3)), "--std 255"),
        (toys.copying((1, 16, 16, 3), np.int8, quantization=Quantization.of(1 / 128, 3)), ""),
        (toys.copying((1, 16, 16, 3), np.uint8), ""),
        (applying(ops.Mul(), np.float32([255])), "--std 255 --output-range 0 255"),
        (applying(ops.Neg()), "--std 255 --output-range 0 -1"),
    ],
    ids=["float", "planar", "any size", "int8", "no scale", "another range", "a falling range"],
)
def test_a_model_that_changes_nothing_gives_the_photo_back(model, options):
    Path("model.tflite").write_bytes(model)
    PHOTO.save("photo.png")
    assert "from black to white" in says("run model.tflite photo.png -o out.png", options)
    assert_array_equal(Image.open("out.png"), PIXELS)


@pytest.mark.parametrize(("op", "gain"), [(ops.Logistic(), 1), (ops.Tanh(), 2)])
def test_a_last_activation_gives_the_range(op, gain):
    picture = litejit.Predictor(applying(op), mean=128, std=32)(PHOTO).draw()
    assert_allclose(picture, 255 / (1 + np.exp(-gain * (PIXELS - 128.0) / 32)), atol=0.51)


def test_a_depth_map_is_spread_over_all_greys():
    sums = PIXELS.sum(-1)
    picture = litejit.Predictor(applying(ops.Sum(), np.int32([3])), std=2)(PHOTO).draw()
    assert_allclose(picture, 255 * (sums - sums.min()) / np.ptp(sums), atol=0.51)


@pytest.mark.parametrize(("resize", "size"), [("stretch", (16, 8)), ("letterbox", (16, 8)), ("crop", (16, 16))])
def test_a_picture_has_the_proportions_of_what_the_model_saw(resize, size):
    predictor = litejit.Predictor(toys.copying((1, 16, 16, 3)), std=255, resize=resize)
    assert_array_equal(predictor(Image.new("RGB", (200, 100), "teal")).draw(), Image.new("RGB", size, "teal"))


@pytest.mark.parametrize(("factor", "message"), [(255, "from 0 to 255, far beyond.*--output-range"), (np.nan, "NaN")])
def test_values_that_make_no_picture_are_refused(factor, message):
    result = litejit.Predictor(applying(ops.Mul(), np.float32([factor])), std=255)(PHOTO)
    with pytest.raises(ValueError, match=message):
        result.draw()


@pytest.mark.parametrize("ends", [(1, 1), (0, np.nan), (0, 1, 2)])
def test_a_range_has_two_ends(ends):
    with pytest.raises(ValueError, match="two different finite numbers"):
        litejit.Predictor(toys.copying((1, 16, 16, 3)), output_range=ends)
