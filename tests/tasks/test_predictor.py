"""`Predictor` and `litejit run`: classes, boxes and masks, and the forms that they are written in."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image

import litejit
from litejit.media.drawing import colour
from tests.runtime import graphs
from tests.tasks import toys
from tests.tasks.toys import COLOURS, says

UNIT = "--mean 0 --std 255"
ODD_NAMES = ["=1+1.png", "a, 'b'.png"]


@pytest.fixture(autouse=True)
def files(folder):
    Path("colours.tflite").write_bytes(toys.colour_classifier())
    Path("labels.txt").write_text('=red\n<b>"green"</b>\nblue')
    Path("photos").mkdir()
    for name, shade in zip(ODD_NAMES, ["red", "lime"], strict=True):
        Image.new("RGB", (9, 7), shade).save(f"photos/{name}")
    Image.new("RGB", (200, 100), "white").save("wide.png")


def read_csv(path):
    return list(csv.DictReader(Path(path).read_text("utf-8").splitlines()))


@pytest.mark.parametrize("line", ["run colours.tflite wide.png", "evaluate colours.tflite --data photos"])
def test_a_normalization_is_not_guessed_and_the_choices_can_be_pasted(line):
    choices = [row.partition("#")[0] for row in says(line, status=1).splitlines() if row.startswith("  --mean")]
    assert len(choices) == 4 and "become (pixel - 127.5) / 127.5, as the options say" in says(line, choices[0])
    assert all("as the options say" in says(line, choice) for choice in choices[1:])


def test_verify_needs_no_normalization():
    assert "agrees" in says("verify colours.tflite wide.png")


def test_a_folder_gives_csv_and_json_and_goes_on_past_bad_files(monkeypatch):
    Path("photos/b.jpg").write_text("junk")
    Path("photos/c.HEIC").write_text("junk")
    monkeypatch.chdir("photos")
    for output in "../out.csv", "../out.json":
        said = says(
            f"run ../colours.tflite {UNIT} --labels ../labels.txt --top 1 -o {output}",
            sorted(map(str, Path().iterdir())),
            status=1,
        )
        assert "b.jpg: it is not an image" in said and "does not read HEIC" in said
    rows, entries = read_csv("../out.csv"), json.loads(Path("../out.json").read_text())
    assert [(row["file"], row["label"], bool(row["error"])) for row in rows] == [
        ("'=1+1.png", "'=red", False),
        ("a, 'b'.png", '<b>"green"</b>', False),
        ("b.jpg", "", True),
        ("c.HEIC", "", True),
    ]
    assert entries[0] == {"file": "=1+1.png", "classes": [{"class": 0, "label": "=red", "score": 0.576117}]}


def test_a_table_has_its_columns_though_no_file_can_be_read():
    says(f"run colours.tflite absent.png {UNIT} --task classify -o out.csv", status=1)
    assert list(read_csv("out.csv")[0]) == ["file", "rank", "class", "label", "score", "error"]


def test_many_files_outputs_are_stacked_or_given_as_values():
    says(f"run colours.tflite photos {UNIT} -o out.npy")
    assert np.load("out.npy").argmax(-1).tolist() == [[0], [1]]
    says(f"run colours.tflite photos {UNIT} --task raw -o out.csv")
    assert_allclose([[float(row[at]) for at in "012"] for row in read_csv("out.csv")], np.load("out.npy")[:, 0])


def test_a_batch_has_a_line_of_the_table_for_each_of_its_rows():
    Path("copy.tflite").write_bytes(toys.copying((1, 2)))
    np.save("rows.npy", np.float32([[1, 2], [3, 4], [5, 6]]))
    says("run copy.tflite rows.npy -o out.csv")
    found = [[float(row[key]) for key in ("row", "0", "1")] for row in read_csv("out.csv")]
    assert found == [[0, 1, 2], [1, 3, 4], [2, 5, 6]]


@pytest.mark.parametrize("arrays", [{"arr_0": 0}, {"anything": 0}])
def test_an_npz_with_one_array_needs_no_name(arrays):
    np.savez("x.npz", **dict.fromkeys(arrays, np.float32([[[[0, 0, 1]] * 4] * 4, [[[0, 1, 0]] * 4] * 4])))
    result = litejit.Predictor("colours.tflite", labels=COLOURS)("x.npz")
    assert [row.classes[0].label for row in result.parts] == ["blue", "green"]


def test_each_npz_with_all_the_inputs_is_a_run():
    Path("calculator.tflite").write_bytes(graphs.calculator())
    for number in 2, 3:
        np.savez(f"{number}.npz", np.float32([[1, 2, 3, 4]]), np.float32([[number] * 4]))
    results = litejit.Predictor("calculator.tflite", signature="multiply").map(["2.npz", "3.npz"])
    assert [result.outputs["result"].tolist() for result in results] == [[[2, 4, 6, 8]], [[3, 6, 9, 12]]]


def head(*columns):
    """For an input of 64x64, whose grids have 84 cells."""
    values = np.zeros((1, len(columns[0]), 84))
    values[0, :, : len(columns)] = np.transpose(columns)
    return values


def exported(task="detect"):
    return {"temp_meta.txt": repr({"task": task, "stride": 32, "names": {0: "ant", 1: "bee"}})}


CELLS = head(
    [0.25, 0.5, 0.2, 0.2, 0.8, 0],
    [0.26, 0.5, 0.2, 0.2, 0.7, 0],
    [0.25, 0.5, 0.2, 0.9, 0.1, 0.9],
    [0.8, 0.5, 0.1, 0.1, 0.2, 0],
)
ROWS = np.array([[[0.15, 0.05, 0.35, 0.95, 0.9, 1], [0.15, 0.4, 0.35, 0.6, 0.8, 0], [0, 0, 1, 1, 0.01, 0]]])
ROWS = np.insert(ROWS, 1, [0.15, 0.06, 0.35, 0.95, 0.85, 1], axis=1)
ANCHORS = np.insert(np.pad(CELLS[0].T, [(0, 168), (0, 0)]) * [1, 1, 1, 1, 2, 2], 4, 0.5, axis=1)[None]
YOLOS = {
    "YOLOv5": (ANCHORS, {"meta.txt": repr({"stride": 32, "names": ["ant", "bee"]})}),
    "by cell": (CELLS, exported()),
    "in pixels": (CELLS * np.array([64] * 4 + [1, 1])[:, None], exported()),
    "metadata in JSON": (
        CELLS,
        {"metadata.json": '{"task": "detect", "nms": false, "names": {"0": "ant", "1": "bee"}}'},
    ),
    "with key points": (np.concatenate([CELLS, np.ones((1, 3, 84))], 1), exported("pose")),
    "suppressed already": (ROWS, exported()),
}


@pytest.mark.parametrize(("output", "packed"), YOLOS.values(), ids=YOLOS)
def test_yolos_boxes_are_suppressed_by_class_and_taken_out_of_the_letterbox(output, packed):
    boxes = litejit.Predictor(toys.answering([output], packed=packed))("wide.png").boxes
    assert [box.label for box in boxes] == ["bee", "ant"]
    assert_allclose([box[2:] for box in boxes], [[0.9, 30, 0, 70, 100], [0.8, 30, 30, 70, 70]], atol=1e-4)


def test_yolo_without_metadata_is_known_by_its_shape():
    predictor = litejit.Predictor(toys.answering([CELLS]), std=255, iou=0.95, min_score=0.15)
    assert [box.number for box in predictor("wide.png").boxes] == [1, 0, 0, 0]
    assert "letterboxed" in predictor.notes[0] and "going by its shape" in predictor.notes[1]


def test_yolos_masks_lie_within_their_boxes():
    prototypes = np.full((1, 16, 16, 1), -1)
    prototypes[:, :8] = 1  # the upper half
    model = toys.answering([head([0.25, 0.5, 0.2, 0.2, 0, 0.8, 1]), prototypes], packed=exported("segment"))
    expected = np.full((100, 200), -1)
    expected[30:50, 30:70] = 1
    assert_array_equal(litejit.Predictor(model)("wide.png").mask(), expected)


def test_boxes_are_drawn_on_the_upright_photo_at_its_own_size():
    Path("yolo.tflite").write_bytes(toys.answering([CELLS], packed=exported()))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (100, 200), "white").save("turned.png", exif=exif)
    assert says("run yolo.tflite turned.png -o out.png").splitlines()[-1].split() == [
        "0.8000",
        "30",
        "30",
        "70",
        "70",
        "0",
        "ant",
    ]
    picture = Image.open("out.png")
    assert picture.size == (200, 100)
    assert [picture.getpixel(at) for at in [(50, 70), (30, 90), (150, 50)]] == [colour(0), colour(1), (255, 255, 255)]


def test_a_pillow_image_is_taken_as_its_file_is_and_left_as_it_was():
    predictor, image = litejit.Predictor(toys.colour_classifier(), std=255), Image.open("wide.png")
    before, result, expected = image.tobytes(), predictor(image), predictor("wide.png")
    assert result.classes == expected.classes and result.draw() == expected.draw() and image.tobytes() == before
    with pytest.raises(ValueError, match="not ndarray; for pixels, use Image"):
        predictor(np.asarray(image))


def test_a_photo_with_nothing_in_it_still_has_its_row():
    Path("yolo.tflite").write_bytes(toys.answering([CELLS * 0], packed=exported()))
    says("run yolo.tflite wide.png -o out.csv")
    assert Path("out.csv").read_text().split() == [
        "file,rank,class,label,score,left,top,right,bottom,error",
        "wide.png" + "," * 9,
    ]


@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("resize", ["stretch", "letterbox", "crop"])
def test_a_mask_lies_on_the_photo_however_it_was_framed(resize, planar):
    expected = np.zeros((80, 160), int)
    expected[40:, :80], expected[:, 80:] = 1, 2
    Image.fromarray(np.eye(3, dtype=np.uint8)[expected] * 255).save("flag.png")
    result = litejit.Predictor(toys.pixel_segmenter(planar), std=255, resize=resize, labels=COLOURS)("flag.png")
    if resize == "crop":
        expected[:, :40] = expected[:, 120:] = -1
    assert (result.mask() != expected).mean() < 0.002
    assert result.segments == [(2, "blue", 0.5), (0, "red", 0.25), (1, "green", 0.25)]
    assert result.draw().size == (160, 80)


def test_a_picture_from_a_picture_is_not_taken_for_a_mask():
    result = litejit.Predictor(toys.pixel_segmenter(), std=255)("wide.png")
    assert result.task == "raw" and not result.segments
    with pytest.raises(ValueError, match="nothing to draw"):
        litejit.Predictor(toys.answering([np.zeros((1, 896, 16))]), std=255)("wide.png").draw()
    with pytest.raises(ValueError, match="not those of a model that litejit knows to detect with"):
        litejit.Predictor(toys.pixel_segmenter(), std=255, task="detect")("wide.png")


@pytest.mark.parametrize("model", ["corpus/models/ssd_mobilenet_v1_coco_qu8", "public/yolov10n_dynamic8"])
def test_real_detectors_find_both_dogs(model, shared):
    boxes = litejit.Predictor(shared / f"{model}.tflite")(shared / "corpus/photos/pets.jpg").boxes
    assert [box.label for box in boxes] == ["dog", "dog"]
    assert_allclose([box[3:] for box in boxes], [[110, 30, 255, 295], [343, 164, 495, 368]], atol=20)


def test_a_real_segmenter_that_gives_classes(shared):
    corpus = shared / "corpus"
    predictor = litejit.Predictor(
        corpus / "models/deeplabv3_mnv2_dm05_pascal_qu8.tflite", labels=corpus / "labels/pascal_voc_labels.txt"
    )
    result = predictor(corpus / "photos/chelsea.png")
    assert result.segments[0].label == "cat" and result.mask().shape == (300, 451) and result.mask()[150, 225] == 8


def test_a_bundle_lists_its_models_and_runs_one_by_name():
    inner = toys.zipped({"swapped.tflite": toys.colour_classifier(np.eye(3)[::-1])})
    models = {"colours.tflite": toys.colour_classifier(), "notes.txt": "no model", "inner.task": inner}
    Path("all.task").write_bytes(b"\0\0" + toys.zipped(models))  # MediaPipe pads the start
    Path("one.task").write_bytes(inner)
    names = ["all.task:colours.tflite", "all.task:inner.task/swapped.tflite"]
    assert [line.split()[-1] for line in says("run all.task").splitlines()] == names
    for name, number in (names[0], "0"), ("all.task:colours", "0"), ("all.task:swapped", "2"), ("one.task", "2"):
        assert says(f"run {name} photos/=1+1.png {UNIT} --top 1").split()[-1] == number
    for name in "all.task", "all.task:other":
        assert says(f"run {name} wide.png", status=1).split()[-2:] == names
    Path("cut.task").write_bytes(inner[:-30])
    assert "not a whole MediaPipe bundle" in says("run cut.task", status=1)
