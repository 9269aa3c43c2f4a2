"""quantize, build and classify."""

import csv
import json
import os
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from litejit import cli, models
from litejit.format import read
from tests.models import checkpoints
from tests.quant import networks
from tests.runtime import graphs

CLASSIFY = f"classify --model {checkpoints.NAME}_fp32 --weights . --labels labels.txt"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("float.tflite").write_bytes(networks.batch_norm())
    Path("labels.txt").write_text("\n".join(f"=class {index}" for index in range(1000)))
    Path("photos").mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (18, 12, 12, 3), np.uint8)):
        Image.fromarray(pixels).save(f"photos/{number:02}.png")
    checkpoints.save(tmp_path)


def says(line, status=0):
    result = CliRunner().invoke(cli.main, line.split(), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def test_quantize_writes_a_model_and_a_report():
    said = says(
        "quantize float.tflite --calibration photos --mean 0 --std 255 --scheme QU8 -o out.tflite --report r.html"
    )
    [x] = read(Path("out.tflite").read_bytes()).main.inputs
    assert (x.dtype, x.quant.scale, x.quant.zero_point) == (np.uint8, pytest.approx(1 / 255), 0)
    assert "Wrote out.tflite (" in said and " kB)." in said
    for text in said, Path("r.html").read_text():
        assert "top-1 agreement" not in text and "CONV_2D" in text and "2 of 2 layers are 8-bit" in text
        assert "(pixel - 0) / 255" in text and "latency" in text and "Excellent" in text
    assert "as the model records" in says("run out.tflite photos/00.png")


def test_quantize_needs_data_only_for_activations():
    assert "Not measured" in says("quantize float.tflite --scheme dynamic8 -o out.tflite")
    assert "needs calibration data" in says("quantize float.tflite -o out.tflite", status=1)
    assert "--mean 127.5 --std 127.5" in says("quantize float.tflite --calibration photos -o out.tflite", status=1)


def test_quantize_fails_and_writes_nothing_if_a_target_is_out_of_reach():
    np.save("x.npy", networks.inputs(12))
    assert "out of reach" in says("quantize float.tflite --calibration x.npy --min-snr 90 -o out.tflite", status=1)
    assert "classifiers" in says(
        "quantize float.tflite --calibration x.npy --min-agreement 95% -o out.tflite", status=1
    )
    assert not Path("out.tflite").exists()


def test_quantize_takes_data_for_each_signature():
    Path("two.tflite").write_bytes(graphs.calculator())
    np.savez("a=b.npz", x=networks.inputs(1).reshape(-1, 4), y=networks.inputs(1, 2).reshape(-1, 4))
    for data in "a=b.npz", "subtract=a=b.npz --calibration multiply=a=b.npz":
        said = says(f"quantize two.tflite --calibration {data} -o out.tflite")
        assert "subtract: quantized, on held-out" in said and "multiply: quantized, on held-out" in said
    assert "multiply" in says("quantize two.tflite --calibration divide=a=b.npz -o out.tflite", status=1)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("-o ./float.tflite", "also an input"),
        ("-o x.npy", "also an input"),
        ("-o out.tflite --report float.tflite", "also an input"),
        ("-o out.tflite --report x.npy", "also an input"),
        ("-o out.tflite --report out.tflite", "two outputs"),
    ],
)
def test_quantize_overwrites_none_of_its_own_files(options, cause):
    np.save("x.npy", networks.inputs(2))
    assert cause in says(f"quantize float.tflite --calibration x.npy {options}", status=1)
    assert Path("float.tflite").read_bytes() == networks.batch_norm() and len(np.load("x.npy")) == 2


def test_a_failure_leaves_the_old_output(monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    Path("out.tflite").write_text("old")
    np.save("nan.npy", networks.inputs(2) * np.nan)
    before = set(os.listdir())
    assert "NaN" in says("quantize float.tflite --calibration nan.npy -o out.tflite", status=1)
    assert "there is no folder absent" in says(
        "quantize float.tflite --calibration photos -o absent/out.tflite", status=1
    )
    monkeypatch.setattr(os, "fsync", full)
    assert "No space left" in says("build mobilenet_v1_0.25_32_fp32 -o out.tflite", status=1)
    assert Path("out.tflite").read_text() == "old" and set(os.listdir()) == before


def test_build():
    name = f"{checkpoints.NAME}_fp16"
    assert "random" in says(f"build {name}")
    assert Path(f"{name}.tflite").read_bytes() == models.build(name)
    assert "mean 0.5, 0.5, 0.5" in says(f"build {name} --weights . -o trained.tflite")
    assert Path("trained.tflite").read_bytes() == models.build_pretrained(name, ".")[0]


@pytest.mark.parametrize("top", [0, -1])
def test_a_classifier_names_at_least_one_class(top):
    classifier = models.Classifier(f"{checkpoints.NAME}_fp32", weights=".", labels="labels.txt")
    with pytest.raises(ValueError, match="top must be at least 1"):
        classifier("photos/00.png", top)


def test_classify_gives_the_same_in_every_form_and_goes_on_past_a_bad_photo():
    alone = says(f"{CLASSIFY} photos/17.png --top 2").splitlines()
    (bad := Path("photos/03.png")).write_text("junk")
    for output in "out.csv", "out.json":
        assert f"cannot read {bad}" in says(f"{CLASSIFY} photos --top 2 -o {output}", status=1)

    entries = json.loads(Path("out.json").read_text())
    assert [entry["file"] for entry in entries if "error" in entry] == [str(bad)] and len(entries) == 18
    assert [f"{x['score']:6.1%}  {x['label']}" for x in entries[17]["classes"]] == alone
    rows = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    assert len(rows) == 17 * 2 + 1
    assert [row["label"] for row in rows[-2:]] == [f"'{x['label']}" for x in entries[17]["classes"]]
