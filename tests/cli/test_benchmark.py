import json
import os
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import litejit
from litejit import cli, models
from litejit.cli import benchmark_flags, timing
from tests.runtime import graphs
from tests.runtime.dynamic_graphs import last_and_first_words, nonzero

QUICK = "--num_runs=7 --min_secs=0 --warmup_min_secs=0"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.tflite").write_bytes(graphs.classifier())


@pytest.fixture
def in_this_process(monkeypatch):
    monkeypatch.setenv("LITEJIT_CACHE_DIR", os.environ["LITEJIT_CACHE_DIR"])  # so that it is put back
    monkeypatch.setattr(timing, "in_new_process", lambda function, *arguments: function(*arguments))


def benchmark(line, status=0):
    result = CliRunner().invoke(cli.main, ["benchmark", *QUICK.split(), *line.split()], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def test_a_whole_report():
    output = benchmark(
        "--graph=model.tflite --num_threads=2 --use_xnnpack=true --use_gpu=false --enable_op_profiling=1 --verify "
        "--reference --report_peak_memory_footprint --result_json=result.json --profiling_output_csv_file=steps.csv "
        "--profiling_output_json_file=steps.json --profiling-output-trace-file trace.json --require_full_delegation"
    )
    for words in "bit for bit", "cold start", "warm start", "over 7 runs", "CPU time", "as long", "MiB", "CONV_2D":
        assert words in output
    (result,) = json.loads(Path("result.json").read_text())
    assert 0 < result["fastest"] <= result["p5"] <= result["median"] <= result["p95"] <= result["slowest"]
    steps = json.loads(Path("steps.json").read_text())["steps"]
    assert len(steps) == len(json.loads(Path("trace.json").read_text())["traceEvents"])
    assert len(steps) == len(Path("steps.csv").read_text().splitlines()) - 1


def test_with_no_model_every_built_in_one_runs(monkeypatch, in_this_process):
    monkeypatch.setattr(models, "build", lambda name: graphs.classifier())
    assert [line.split()[0] for line in benchmark("").splitlines()[2:]] == list(models.NAMES)
    assert len(models.NAMES) == 20


@pytest.mark.parametrize(
    ("line", "present", "absent"),
    [
        ("--enable_op_profiling model.tflite", "CONV_2D", "check"),
        ("--model model.tflite --enable_op_profiling=false", "latency", "CONV_2D"),
        ("model.tflite --max_secs=0", "over 1 runs", "CONV_2D"),
        ("model.tflite --dry_run --verbose", "--num_runs=7", "latency"),
        ("model.tflite --list_signatures", "classify", "latency"),
        ("model.tflite --signature_to_run_for= --benchmark_name=mine --allow_fp16=1", "mine on", "model.tflite"),
        ("model.tflite --enable_op_profiling --op_profiling_output_mode=csv", "nodes,operators,", "ceiling "),
        ("model.tflite --print_preinvoke_state=true --dry_run", "packed weights", "latency"),
        ("model.tflite --use_caching --optimize_memory_for_large_tensors=1 --result_file_path=", "latency", "CONV_2D"),
        ("mobilenet_v1_0.25_32_qs8 --input_layer_shape=2,32,32,3", "latency", "CONV_2D"),
    ],
)
def test_flags(line, present, absent, in_this_process):
    output = benchmark(line)
    assert present in output and absent not in output


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--use_gpu", "--device cuda"),
        ("--result_file_path=result.pb", "no protocol buffers"),
        ("--input_layer=other", "no input 'other'; it has 'image', 'picture'"),
        ("--input_layer_shape=1,8,8,3:1", "2 shapes for 1 inputs"),
        ("--input_layer_shape=1x8", "is not like"),
        ("--input_layer_value_range=image,1", "NAME,LOW,HIGH"),
        ("model.tflite --profiling_output_csv_file=steps.csv", "one model"),
    ],
)
def test_bad_flags(flags, cause):
    assert cause in benchmark(f"model.tflite {flags}", status=2)


def test_a_signatures_outputs_and_steps_are_written_and_written_again(in_this_process):
    Path("two.tflite").write_bytes(graphs.calculator())
    np.float32([1, -2, 3, -4]).tofile("x.bin")
    for _ in range(2):
        benchmark(
            "two.tflite --signature_to_run_for=multiply --input_layer_value_files=x:x.bin --output_filepath=y.bin "
            "--input_layer_value_range=y,2,2 --op_profiling_output_file=steps"
        )
    assert np.fromfile("y.bin", np.float32).tolist() == [2, -4, 6, -8, 2, 0, 6, 0]
    assert "MUL" in Path("steps").read_text("utf-8")


def test_strings_and_shapes_that_depend_on_values(in_this_process):
    Path("words.tflite").write_bytes(last_and_first_words())
    Path("words.bin").write_bytes(b"ant\0bee\0cat")
    benchmark("words.tflite --input_layer_value_files=words:words.bin --output_filepath=y.bin")
    assert Path("y.bin").read_bytes() == b"cat\0ant\0"
    Path("nonzero.tflite").write_bytes(nonzero())
    assert "WHERE" in benchmark("nonzero.tflite --verify --enable_op_profiling")


def test_inputs_follow_their_flags():
    model = litejit.load(graphs.calculator())
    path = Path("b.bin" if os.name == "nt" else "a:b.bin").absolute()  # either way with a colon
    np.arange(8, dtype=np.float32).tofile(path)
    x, y = benchmark_flags.make_inputs(model, "y,sub_a", [(3, 4), (2, 4)], "y,5,6", f"sub_a:{path}")
    assert x.tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert y.shape == (3, 4) and 5 <= y.min() <= y.max() <= 6
    with pytest.raises(ValueError, match=r"32 bytes, but float32\[1, 4\] takes 16"):
        benchmark_flags.make_inputs(model, "", [], "", f"x:{path}")
    assert benchmark_flags._split_ranges("in:0,1,2:other,3,4") == ["in:0,1,2", "other,3,4"]
