"""run, inspect, verify and cache, and the command that holds them."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_array_equal
from PIL import Image

import litejit
from litejit import cli
from litejit.format import write
from litejit.media.text import printable
from tests.runtime import graphs
from tests.runtime.dynamic_graphs import last_and_first_words, nonzero

PIXELS = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
X = (PIXELS - 128).view(np.int8)[None]
LABELS = ["ant", "bee", "cat", "dog", "eel"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "classifier", "calculator":
        (tmp_path / f"{name}.tflite").write_bytes(getattr(graphs, name)())
    (tmp_path / "labels.txt").write_text("\n".join(LABELS))
    (tmp_path / "two.txt").write_text("yes\nno")
    (tmp_path / "junk.npy").write_text("junk")
    Image.fromarray(PIXELS).save("photo.png")
    np.save("x.npy", X)
    np.save("row.npy", np.float32([[1, 2, 3, 4]]))
    np.savez("named.npz", y=np.ones((1, 4)), x=np.float32([[1, 2, 3, 4]]))
    return tmp_path


def litejit_says(line, status=0):
    result = CliRunner().invoke(cli.main, line.split(), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def test_help_lists_the_commands_and_imports_none_of_them():
    code = "import sys; from litejit.cli import main; main(['--help'], standalone_mode=False); print(*sys.modules)"
    *text, modules = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert {line.split()[0] for line in text if line} >= set(cli.COMMANDS)
    assert not {"numpy", "llvmlite", "rich", "litejit.runtime"} & set(modules.split())


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_every_command_has_help(name):
    assert "Usage:" in litejit_says(f"{name} --help")


def test_run_saves_what_load_gives():
    assert "classes: int8[1, 5]" in litejit_says("run classifier.tflite x.npy -o y.npy")
    assert_array_equal(np.load("y.npy"), litejit.load("classifier.tflite")(X), strict=True)


@pytest.mark.parametrize(("files", "expected"), [("row.npy row.npy", [1, 4, 9, 16]), ("named.npz", [1, 2, 3, 4])])
def test_run_takes_several_inputs_in_order_or_by_name(files, expected):
    litejit_says(f"run calculator.tflite {files} --signature multiply -o out.npz")
    assert np.load("out.npz")["result"].tolist() == [expected]


def test_run_prints_a_photos_top_classes():
    scores = litejit.load("classifier.tflite")(X)[0] + 128.0
    lines = litejit_says("run classifier.tflite photo.png --labels labels.txt --top 2").splitlines()[2:]
    best = np.argsort(-scores, kind="stable")[:2]
    assert [line.split() for line in lines] == [[f"{scores[at] / 256:.4f}", str(at), LABELS[at]] for at in best]


@pytest.mark.parametrize(
    ("model", "photo", "label"),
    [
        ("mobilenet_v1_0.25_128_qu8", "parrot.jpg", "macaw"),
        ("mobilenet_v1_0.25_224_fp32", "parrot.jpg", "macaw"),
        ("ssd_mobilenet_v1_coco_qu8", "chelsea.png", "cat"),
    ],
)
def test_run_uses_the_labels_packed_in_a_model(model, photo, label, shared, folder):
    (folder / "corpus").symlink_to(shared / "corpus")
    assert litejit_says(f"run corpus/models/{model}.tflite corpus/photos/{photo} --top 1").endswith(f"  {label}\n")


ERRORS = {
    "run nowhere.tflite x.npy": "cannot open 'nowhere.tflite'",
    "run mobilenet_v9_qs8 x.npy": "not a built-in model",
    "run photo.png x.npy": "tflite",
    "run classifier.tflite nowhere.npy": "cannot read nowhere.npy: No such file",
    "run classifier.tflite junk.npy": "not a whole .npy",
    "run classifier.tflite labels.txt": "not an image",
    "run classifier.tflite row.npy": "was given an array of shape [1, 4]",
    "run calculator.tflite row.npy row.npy photo.png": "one file too many",
    "run classifier.tflite photo.png --labels two.txt": "2 labels, but the model has 5 classes",
    "run calculator.tflite row.npy": "takes the inputs ['x', 'y']",
    "run calculator.tflite photo.png photo.png": "not a batch of grey or RGB images",
    "evaluate classifier.tflite photo.png --data x.npy": "photo.png: not a .tflite model",
    "quantize calculator.tflite --calibration nowhere --std 255 -o out.tflite": "nowhere does not exist",
    "inspect classifier.tflite --shapes 1,16,16,3": "node 2 (RESHAPE)",
    "inspect classifier.tflite --isa z80": "unknown instruction set",
}


@pytest.mark.parametrize(("line", "cause"), ERRORS.items(), ids=ERRORS)
def test_an_error_is_a_message_that_names_the_cause(line, cause):
    output = litejit_says(line, status=1)
    assert "Error: " in output and cause in output


OVERWRITES = {
    "run classifier.tflite x.npy -o ./x.npy": "also an input",
    "run classifier.tflite x.npy -o link.npy": "also an input",
    "run calculator.tflite named.npz -o named.npz": "also an input",
    "run classifier.tflite . -o photo.png": "also an input",
    "evaluate classifier.tflite --data x.npy --labels config.json -o config.json": "also an input",
    "benchmark classifier.tflite --result_json classifier.tflite": "also an input",
    "benchmark classifier.tflite --result_json calculator.tflite": "is not a JSON file",
    "benchmark classifier.tflite --profiling_output_csv_file photo.png": "is not a CSV file",
    "benchmark classifier.tflite --result_json a.json --profiling_output_trace_file a.json": "two outputs",
    "benchmark classifier.tflite --input_layer_value_files image:x.npy --output_filepath x.npy": "also an input",
    "benchmark classifier.tflite --op_profiling_output_file labels.txt": "is not a table of steps",
    "export classifier.tflite -o own": "own.h: it exists and is not a header that litejit wrote",
    "export classifier.tflite -o compiled": "compiled.o: it exists and is not an object file that litejit wrote",
    "export disguised.o -o disguised": "is not an object file that litejit wrote",
    "build mobilenet_v2_qs8 -o labels.txt": "is not a .tflite model",
    "classify photo.png --weights . -o config.json": "also an input",
    "quantize calculator.tflite --calibration named.npz -o photo.png": "is not a .tflite model",
    "quantize calculator.tflite --calibration named.npz -o q.tflite --report two.txt": "is not an HTML page",
}


@pytest.mark.parametrize(("line", "cause"), OVERWRITES.items(), ids=OVERWRITES)
def test_no_command_destroys_an_input_or_a_file_of_another_type(line, cause, folder):
    (os.link if os.name == "nt" else os.symlink)("x.npy", folder / "link.npy")  # symlinks take a privilege there
    (folder / "config.json").write_text("{}")
    (folder / "own.h").write_text("int own(void);")
    (folder / "compiled.o").write_bytes(b"\x7fELF litejit_pool_start")
    (folder / "disguised.o").write_bytes(graphs.classifier())
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert cause in litejit_says(line, status=1)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize(
    "line",
    [
        "run classifier.tflite x.npy -o y.npz",
        "build mobilenet_v1_0.25_32_fp32 -o model.bin",
        "export classifier.tflite",
        "export classifier.tflite --target arm64-apple-ios",
    ],
)
def test_a_command_replaces_its_own_earlier_output(line):
    assert litejit_says(line) == litejit_says(line)


def test_run_names_no_classes_for_random_weights():
    litejit_says("build mobilenet_v1_0.25_32_qs8 -o built.tflite")
    for model in "mobilenet_v1_0.25_32_qs8", "built.tflite":
        _, note, only = litejit_says(f"run {model} photo.png --reference").splitlines()
        assert "weights are random" in note and only == "scores: int8[1, 1000]"


@pytest.mark.parametrize(("encoding", "printed"), [("cp1252", "µ \\u732b"), ("cp932", "u 猫"), ("utf-8", "µ 猫")])
def test_what_the_outputs_encoding_lacks_is_respelled(encoding, printed, folder):
    (folder / "labels.txt").write_text("µ 猫\n" * 5, "utf-8")
    line = ["run", "classifier.tflite", "photo.png", "--labels", "labels.txt"]
    assert CliRunner(encoding).invoke(cli.main, line, catch_exceptions=False).output.endswith(f"  {printed}\n")


def test_inspect_shows_the_ends_the_partitions_and_the_reasons(folder):
    litejit.register_operator("Left", lambda x, options: x)
    (folder / "left.tflite").write_bytes(graphs.with_custom("Left"))
    rows = [line.split() for line in litejit_says("inspect left.tflite").splitlines()]
    assert rows[1][:5] == ["input", "0", "input_0", "float32", "[1,"]
    assert [row[:4] for row in rows[5:8]] == [["0", "0", "0", "ADD"], ["1", "-", "1", "Left"], ["2", "1", "2", "MUL"]]
    assert " ".join(rows[6][4:]) == "reference: Left has no kernel"
    assert "once for each of 4 rows" in litejit_says("inspect classifier.tflite --shapes 4,8,8,3")


def test_names_from_a_file_cannot_steer_the_terminal(folder):
    module = graphs.classifier_module()
    (signature,) = module.signatures.values()
    signature = replace(signature, inputs={"[red]\x1b[2J": 0}, outputs={"\x1b]0;": signature.outputs["classes"]})
    (folder / "odd.tflite").write_bytes(write(replace(module, signatures={"\x07": signature})))
    output = litejit_says("inspect odd.tflite") + litejit_says("run odd.tflite x.npy")
    assert "[red]\\x1b[2J" in output and not {"\x1b", "\x07"} & set(output)


def test_ordinary_unicode_is_printed_as_it_is():
    assert printable("café\xa0👨\u200d💻 \u202e\n") == "café\xa0👨\u200d💻 \\u202e\\n"


def test_inspect_shows_a_steps_assembly():
    one = litejit_says("inspect classifier.tflite --asm --step 0")
    every = litejit_says("inspect classifier.tflite --asm")
    assert one.startswith("# step 0: CONV_2D") and "\tret" in one
    assert every.startswith(one) and "SOFTMAX" in every and "SOFTMAX" not in one


@pytest.mark.parametrize("flags", ["", "photo.png", "--shapes 2,8,8,3 --seed 1", "--tflite"])
def test_verify_agrees(flags):
    assert litejit_says(f"verify classifier.tflite {flags}").splitlines()[0].endswith(": 5 tensors bit for bit")


def test_the_commands_take_strings(folder):
    (folder / "words.tflite").write_bytes(last_and_first_words())
    np.save("words.npy", ["ant", "bee", "caté"])
    assert "string[2]\n[b'cat\\xc3\\xa9' b'ant']" in litejit_says("run words.tflite words.npy -o y.npy")
    assert np.load("y.npy").tolist() == ["caté".encode(), b"ant"]
    assert "words" in (listing := litejit_says("inspect words.tflite")) and " string " in listing
    assert "1 tensors bit for bit" in litejit_says("verify words.tflite --tflite")


def test_the_commands_take_shapes_that_depend_on_values(folder):
    (folder / "nonzero.tflite").write_bytes(nonzero())
    np.save("six.npy", np.float32([0, 1, 0, 1, 1, 0]))
    assert "int64[3, 1]" in litejit_says("run nonzero.tflite six.npy")
    assert "may depend on values" in litejit_says("inspect nonzero.tflite")
    assert "WHERE" in litejit_says("inspect nonzero.tflite --asm")
    assert "bit for bit" in litejit_says("verify nonzero.tflite six.npy")


def test_cache_shows_and_clears(folder, monkeypatch):
    monkeypatch.setenv("LITEJIT_CACHE_DIR", str(folder / "cache"))
    litejit.load(graphs.classifier(11))
    assert f"folder   {folder / 'cache'}\nfiles    2\n" in litejit_says("cache")
    assert "removed  2\n" in litejit_says("cache clear")
    assert "files    0\n" in litejit_says("cache show")
