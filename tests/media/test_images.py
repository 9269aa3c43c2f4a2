import io
import zlib

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image

from litejit.format import read, write
from litejit.graph import Graph, Module, Quantization, Tensor
from litejit.media.framing import Framing
from litejit.media.images import read_image
from litejit.media.preprocessing import for_input

GREY = np.uint8([[0, 51, 102], [153, 204, 255]])
RGB = np.stack([GREY, 255 - GREY, GREY // 3], -1)
GREY_AS_RGB = np.stack([GREY] * 3, -1)


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def sideways(format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # a viewer turns it a quarter clockwise
    return saved(Image.fromarray(np.rot90(RGB)), format, exif=exif, lossless=True)


def white_corner(pixels):
    pixels = pixels.copy()
    pixels[0, 0] = 255
    return pixels


def with_clear_corner(pixels):
    alpha = np.full((2, 3, 1), 255, np.uint8)
    alpha[0, 0] = 0
    return Image.fromarray(np.dstack([pixels, alpha]))


def with_clear_black(png):
    """Older Pillows cannot write this chunk for 16 bits. It goes after the header, which ends at byte 33."""
    chunk = b"tRNS\0\0"
    return png[:33] + (2).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) + png[33:]


PICTURES = {
    "RGB": (lambda: saved(Image.fromarray(RGB)), RGB),
    "rotated PNG": (lambda: sideways("PNG"), RGB),
    "rotated TIFF": (lambda: sideways("TIFF"), RGB),
    "rotated WebP": (lambda: sideways("WEBP"), RGB),
    "grey": (lambda: saved(Image.fromarray(GREY)), GREY_AS_RGB),
    "16-bit grey": (lambda: saved(Image.fromarray(GREY.astype(np.uint16) * 257)), GREY_AS_RGB),
    "16-bit grey with a clear level": (
        lambda: with_clear_black(saved(Image.fromarray(GREY.astype(np.uint16) * 257))),
        white_corner(GREY_AS_RGB),
    ),
    "one bit": (lambda: saved(Image.fromarray(GREY > 127)), (GREY_AS_RGB > 127) * 255),
    "palette": (lambda: saved(Image.fromarray(RGB).quantize()), RGB),
    "palette with a clear colour": (
        lambda: saved(Image.fromarray(GREY).convert("P"), transparency=0),
        white_corner(GREY_AS_RGB),
    ),
    "RGBA": (lambda: saved(with_clear_corner(RGB)), white_corner(RGB)),
    "grey and alpha": (lambda: saved(with_clear_corner(GREY)), white_corner(GREY_AS_RGB)),
    "CMYK": (lambda: saved(Image.fromarray(RGB).convert("CMYK"), "TIFF"), RGB),
}


@pytest.mark.parametrize(("make", "expected"), PICTURES.values(), ids=PICTURES)
def test_a_picture_is_read_as_a_viewer_shows_it(make, expected, tmp_path):
    (tmp_path / "picture").write_bytes(make())
    assert_array_equal(read_image(tmp_path / "picture"), expected)


UNREADABLE = {
    "200 megapixels": (b"P5 16320 12240 255\n", "more than 178,956,970 pixels"),
    "missing": (None, "No such file"),
    "empty": (b"", "not an image"),
    "text": (b"<html></html>", "not an image"),
    "cut short": (saved(Image.effect_noise((64, 64), 50), "JPEG")[:-500], "truncated"),
    "floats": (saved(Image.fromarray(np.float32(GREY)), "TIFF"), "floats"),
    "32 bits": (saved(Image.fromarray(np.int32(GREY) << 16), "TIFF"), "more than 16 bits"),
}


@pytest.mark.parametrize(("content", "cause"), UNREADABLE.values(), ids=UNREADABLE)
def test_an_unreadable_picture_is_named_with_the_cause(content, cause, tmp_path):
    if content is not None:
        (tmp_path / "photo.jpg").write_bytes(content)
    with pytest.raises(ValueError, match=f"photo.jpg: .*{cause}"):
        read_image(tmp_path / "photo.jpg")


def tensor(dtype, shape=(1, 2, 3, 3), quantization=None):
    return Tensor("image", np.dtype(dtype), shape, quantization)


def passing(target):
    return Module((Graph((), (target,), (target,)),))


def to_input(image, target, *normalization):
    return for_input(passing(target), target, *normalization)(image)


INPUTS = {
    "uint8 takes the pixels": (tensor("uint8"), (), RGB),
    "int8 takes them shifted": (tensor("int8"), (), RGB - 128.0),
    "-1 to 1": (tensor("float32"), (127.5, 127.5), RGB / 127.5 - 1),
    "std alone": (tensor("float32"), (None, 255), RGB / 255),
    "per channel": (tensor("float32"), ([1, 2, 3], [2, 4, 8]), (RGB - [1, 2, 3]) / [2, 4, 8]),
    "normalized, then quantized": (
        tensor("int8", quantization=Quantization.of(1.5, -9)),
        (0, 2),
        np.round(RGB / 3) - 9,
    ),
    "channels first": (
        tensor("uint8", (1, 3, 2, 4)),
        (),
        np.asarray(Image.fromarray(RGB).resize((4, 2), Image.Resampling.BILINEAR)).transpose(2, 0, 1),
    ),
    "grey": (tensor("uint8", (1, 2, 3, 1)), (), np.asarray(Image.fromarray(RGB).convert("L"))[..., None]),
}


@pytest.mark.parametrize(("target", "normalization", "expected"), INPUTS.values(), ids=INPUTS)
def test_a_picture_fits_its_input(target, normalization, expected):
    x = to_input(Image.fromarray(RGB), target, *normalization)
    assert (x.dtype, x.shape) == (target.dtype, target.shape)
    assert_allclose(x[0], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("target", "normalization", "message"),
    [
        (tensor("float32", (1, 10)), (), "not a batch of grey or RGB images"),
        (tensor("float32"), ([1, 2], 1), "one for each of the 3 channels"),
        (tensor("float32"), (), "--mean 0 --std 255"),
        (tensor("int16", quantization=Quantization.of(1e-4, 0)), (), "--mean 127.5 --std 127.5"),
        (tensor("float32"), (0.5, [0.5, 0.2, 0.2]), "give --mean 127.5 --std 127.5,51,51"),
        (tensor("float32"), (0, 0), "std must not be 0"),
    ],
)
def test_what_cannot_fit_is_refused(target, normalization, message):
    with pytest.raises(ValueError, match=message):
        to_input(Image.fromarray(RGB), target, *normalization)


def test_an_input_of_any_size_takes_the_photos_own():
    target = Tensor("image", np.dtype("uint8"), (1, 1, 1, 3), signature=(1, -1, -1, 3))
    assert_array_equal(to_input(Image.fromarray(RGB), target), RGB[None])


def test_a_letterbox_keeps_the_proportions_and_knows_the_way_back():
    framing, photo = Framing("letterbox"), Image.new("RGB", (40, 20), "red")
    pixels = np.asarray(framing(photo, (8, 8)))
    assert (pixels[2:6] == [255, 0, 0]).all() and (pixels[:2] == 114).all() and (pixels[6:] == 114).all()
    assert framing.region(photo.size, (8, 8)) == (0, -10, 40, 30)


def test_a_file_records_its_preprocessing_and_options_come_first():
    target = tensor("float32")
    given = for_input(passing(target), target, [1, 2, 3], 4, crop=0.5)
    module = read(write(given.recorded_in(passing(target))))
    assert str(for_input(module, target)) == (
        "Photos are cropped to the middle 50% at 3x2 and become (pixel - [1, 2, 3]) / 4, as the model records."
    )
    assert str(for_input(module, target, std=255, resize="stretch")) == (
        "Photos are stretched to 3x2 and become (pixel - 0) / 255, as the options say."
    )
