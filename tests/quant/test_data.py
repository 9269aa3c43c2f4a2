"""Every form of calibration data gives the same inputs, or an error that names the cause."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from litejit import ops, quantize
from litejit.format import read
from litejit.media.arrays import read as read_arrays
from litejit.media.images import find_images
from litejit.quant.data import CalibrationData
from tests.quant import networks
from tests.runtime import graphs

X = networks.inputs(4)
PAIRS = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    return tmp_path


def saved(name, *arrays, **named):
    (np.savez_compressed if name.endswith(".npz") else np.save)(name, *arrays, **named)
    return name


def cut_short():
    with open(saved("x.npy", X), "r+b") as file:
        file.truncate(3000)
    return "x.npy"


FORMS = {
    "array": lambda: X,
    "generator of batches": lambda: (X[at : at + 2] for at in (0, 2)),
    "lists, as TensorFlow's generators give": lambda: [[x[None]] for x in X],
    "by the signature's name": lambda: [{"pixels": x} for x in X],
    "stacks by name": lambda: {"pixels": X},
    "npy": lambda: saved("x.npy", X),
    "npy with a batch axis, in float64": lambda: saved("x.npy", X[:, None].astype(">f8")),
    "npy in Fortran order": lambda: saved("x.npy", np.asfortranarray(X)),
    "npz with one unnamed array": lambda: saved("x.npz", X),
}


@pytest.mark.parametrize("make", FORMS.values(), ids=FORMS)
def test_forms(make):
    assert_array_equal([x for [x] in CalibrationData(read(networks.batch_norm()), make())], X[:, None])


def test_several_inputs_go_by_name():
    module = read(graphs.calculator())
    found = list(CalibrationData(module, saved("pairs.npz", y=PAIRS[1], x=PAIRS[0])))
    assert_array_equal(found, PAIRS.swapaxes(0, 1)[:, :, None])
    with pytest.raises(ValueError, match="equally many"):
        list(CalibrationData(module, saved("pairs.npz", x=PAIRS[0], y=PAIRS[1, :2])))
    with pytest.raises(ValueError, match=r"takes the inputs \['x', 'y'\]"):
        list(CalibrationData(module, saved("pairs.npz", x=PAIRS[0], z=PAIRS[1])))


def test_rows_are_gathered_into_the_models_batch():
    assert_array_equal(list(CalibrationData(read(graphs.chain((2, 12, 12, 3), (ops.Relu(),))), X)), [[X[:2]], [X[2:]]])


def test_a_reused_buffer_is_copied():
    def refill(buffer):
        for x in X:
            buffer[...] = x
            yield buffer

    assert_array_equal(list(CalibrationData(read(networks.batch_norm()), refill(X[0].copy()))), X[:, None, None])


def test_photos(folder):
    (folder / "photos/more").mkdir(parents=True)
    Image.new("RGB", (30, 20), (10, 20, 30)).save("photos/a.PNG")
    Image.new("L", (5, 5), 110).save("photos/more/b.bmp")
    for clutter in "notes.txt", "._a.png":
        (folder / "photos" / clutter).write_text("not a photo")
    found = [x[0, 0, 0] for [x] in CalibrationData(read(networks.batch_norm()), "photos", mean=[10, 10, 10], std=10)]
    assert_allclose(found, [[0, 1, 2], [10, 10, 10]])
    listed = [find_images(folder / "photos")[1], Image.new("RGB", (3, 3), (30, 40, 50))]
    found = [x[0, 0, 0] for [x] in CalibrationData(read(networks.batch_norm()), listed, mean=10, std=10)]
    assert_allclose(found, [[10, 10, 10], [2, 3, 4]])


def test_a_folder_of_only_heic_photos_is_not_called_empty(folder):
    (folder / "empty/a.heic").touch()
    with pytest.raises(ValueError, match="does not read HEIC"):
        quantize(networks.batch_norm(), "empty", std=255)


FAULTS = {
    "empty folder": (lambda: "empty", "no images in the folder empty"),
    "empty iterable": (list, "data is empty"),
    "missing file": (lambda: "absent.npy", "absent.npy does not exist"),
    "truncated file": (cut_short, "cannot read x.npy: it is cut short"),
    "objects": (lambda: saved("x.npy", np.array([{}])), "not a stack of numeric inputs"),
    "channels first": (lambda: X.transpose(0, 3, 1, 2), r"input 1: it has shape \[3, 12, 12\], but .*\[1, 12, 12, 3\]"),
    "raw pixels": (lambda: np.zeros(X.shape, np.uint8), "was given uint8"),
    "NaN": (lambda: [X[0], X[1] * np.nan], "input 2: it holds NaN"),
}


@pytest.mark.parametrize(("make", "message"), FAULTS.values(), ids=FAULTS)
def test_faults(make, message):
    with pytest.raises(ValueError, match=message):
        quantize(networks.batch_norm(), make())


@pytest.mark.parametrize("name", ["x.npy", "x.npz"])
def test_damage_to_a_header_or_to_compressed_data(folder, name):
    with open(saved(name, X), "r+b") as file:
        file.seek(62)
        file.write(b"\xff" * 28)
    with pytest.raises(ValueError, match=f"cannot read {name}"):
        quantize(networks.batch_norm(), name)
    with pytest.raises(ValueError, match=r"not a whole \.npy"):
        read_arrays(folder / name)
