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
    "digits": ("0\n1\n2\n", None, ["0", "1", "2"]),
}


@pytest.mark.parametrize(("text", "classes", "expected"), FILES.values(), ids=FILES)
def test_label_files(tmp_path, text, classes, expected):
    (tmp_path / "labels.txt").write_bytes(text.encode())
    assert labels.read(tmp_path / "labels.txt", classes) == expected


BAD_FILES = {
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
