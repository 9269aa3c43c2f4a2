import io
import zipfile
from dataclasses import replace

import pytest

from litejit.format import metadata, read
from litejit.graph import limits
from litejit.media import labels

CLEAN = ["cat", "hot dog", "café"]

FILES = {
    "clean": ("cat\nhot dog\ncafé\n", None, CLEAN),
    "no last newline": ("cat\nhot dog\ncafé", None, CLEAN),
    "from Notepad": ("\ufeffcat\r\nhot dog\r\ncafé\r\n", None, CLEAN),
    "carriage returns": ("cat\rhot dog\rcafé\r", None, CLEAN),
    "stray spaces and rows at the end": (" cat \nhot dog\t\ncafé\n\n \n", None, CLEAN),
    "gaps, by the count": ("\ncat\n\nhot dog\ncafé\n", 3, CLEAN),
    "a class without a name, by the count": ("cat\n\ncafé\n", 3, ["cat", "", "café"]),
    "numbered": ("0  cat\n1: hot dog\n\n3 café\n", None, ["cat", "hot dog", "", "café"]),
    "numbers that are part of the names": ("20 km/h\n30 km/h\n", None, ["20 km/h", "30 km/h"]),
    "numbered from 1": ("1 cat\n2 hot dog\n3 café\n", 3, CLEAN),
    "numbered from 1, after a background": ("1 cat\n2 hot dog\n3 café\n", 4, ["", *CLEAN]),
    "names that start with 1": ("1 euro\n2 euros\n5 euros\n", 3, ["1 euro", "2 euros", "5 euros"]),
    "a remark below": ("cat\nhot dog\ncafé\n\n255 is ignored\n", 3, CLEAN),
    "digits": ("0\n1\n2\n", None, ["0", "1", "2"]),
}


@pytest.mark.parametrize(("text", "classes", "expected"), FILES.values(), ids=FILES)
def test_label_files(tmp_path, text, classes, expected):
    (tmp_path / "labels.txt").write_bytes(text.encode())
    assert labels.read(tmp_path / "labels.txt", classes) == expected


MAPS = [
    ("json", '["cat", "hot dog", "caf\\u00e9"]'),
    ("json", '\ufeff{"2": "café", "0": "cat", "1": "hot dog"}'),
    ("json", '{"1": "cat", "2": "hot dog", "3": "café"}'),
    ("json", '{"hot dog": 1, "cat": 0, "café": 2}'),
    ("json", '{"model_type": "vit", "id2label": {"0": "cat", "1": "hot dog", "2": "café"}}'),
    ("json", '{"0": ["cat"], "1": ["hot", "dog"], "2": ["café"]}'),
    ("json", '{"categories": [{"id": 3, "name": "café"}, {"id": 1, "name": "cat"}, {"id": 2, "name": "hot dog"}]}'),
    ("csv", 'index,mid,display_name\n0,/m/a,cat\n1,/m/b,"hot dog"\n2,/m/c,café\n'),
    ("csv", "Animals;\r\n\r\nClassId;SignName\r\n2;café\r\n0;cat\r\n1;hot dog\r\n;\r\n"),
    ("csv", "label,name\n0,cat\n1,hot dog\n2,café"),
    ("csv", "cat,1\nhot dog,2\ncafé,3"),
    ("csv", "name\ncat\nhot dog\ncafé"),
    ("csv", "cat\nhot dog\ncafé"),
    ("tsv", "0\tcat\n1\thot dog\n2\tcafé"),
]


@pytest.mark.parametrize(("suffix", "text"), MAPS)
def test_class_maps(tmp_path, suffix, text):
    (tmp_path / f"labels.{suffix}").write_bytes(text.encode())
    assert labels.read(tmp_path / f"labels.{suffix}", 3) == CLEAN


BAD_MAPS = [
    ("json", "[1, ", "Expecting value"),
    ("json", '"cat"', "neither a list"),
    ("json", '{"cat": "dog"}', "'cat' is not the number of a class"),
    ("json", '{"cat": 0, "dog": 0}', "class 0 is both"),
    ("csv", "0,cat,chat\n1,dog,chien", "which column has the classes' names"),
]


@pytest.mark.parametrize(("suffix", "text", "message"), BAD_MAPS)
def test_bad_class_maps(tmp_path, suffix, text, message):
    (tmp_path / f"labels.{suffix}").write_text(text)
    with pytest.raises(ValueError, match=message):
        labels.read(tmp_path / f"labels.{suffix}", 2)


def test_labels_fit_a_model_with_or_without_a_background():
    names = [f"class {number}" for number in range(1001)]
    assert labels.fit(names, 1000) == names[1:]
    assert labels.fit([*names[1:], "background"], 1000) == names[1:]
    assert labels.fit(names[1:], 1001) == ["background", *names[1:]]
    assert labels.fit(["__background__", "cat"], 1) == ["cat"]
    assert labels.fit(["cat", "n/a", "???", "dog"], 2) == ["cat", "dog"]
    with pytest.raises(ValueError, match="3 labels, but the model has 2 classes"):
        labels.fit(CLEAN, 2)


BAD_FILES = {
    "is UTF-16": "cat".encode("utf-16"),
    "row 2 is empty": b"cat\n\ndog\n",
    "it has none": b"\n\n",
    "not UTF-8": "café".encode("latin-1"),
    "UTF-16": "cat".encode("utf-16-le"),
    "No such file": None,
}


@pytest.mark.parametrize(("message", "contents"), BAD_FILES.items(), ids=BAD_FILES)
def test_bad_label_files_are_named(tmp_path, message, contents):
    if contents is not None:
        (tmp_path / "labels.txt").write_bytes(contents)
    with pytest.raises(ValueError, match=rf"labels\.txt: .*{message}"):
        labels.read(tmp_path / "labels.txt", 5)


@pytest.fixture(scope="module")
def detector(shared):
    return read((shared / "corpus/models/ssd_mobilenet_v1_coco_qu8.tflite").read_bytes())


def test_packed_labels_belong_to_one_output(detector):
    assert labels.packed(detector, 0) is None
    assert labels.packed(detector, 1)[:3] == ["person", "bicycle", "car"]
    assert labels.packed(replace(detector, metadata={}), 1) is None
    assert labels.packed(replace(detector, attachments=b""), 1) is None


def test_normalization(detector):
    assert [values.tolist() for values in metadata.normalization(detector)] == [[127.5], [127.5]]
    assert metadata.normalization(detector, 1) is None


def test_damaged_metadata_is_named(detector):
    with pytest.raises(ValueError, match="metadata is truncated or damaged"):
        labels.packed(replace(detector, metadata={metadata.KEY: detector.metadata[metadata.KEY][:40]}), 1)


def test_a_zip_bomb_is_refused(detector, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ATTACHED_BYTES", 1000)
    bomb = io.BytesIO()
    with zipfile.ZipFile(bomb, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(metadata.label_file(detector, 1), "a\n" * 1000)
    with pytest.raises(ValueError, match="exceed the limit"):
        labels.packed(replace(detector, attachments=bomb.getvalue()), 1)
