"""The `device` option through each interface, chunks and staging, and what happens where a GPU cannot be used."""

import multiprocessing
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_array_equal

import litejit
from litejit import cli, ops
from litejit.delegate.cuda import ceiling, compiler, driver, executable, lanes
from litejit.format import write
from tests.delegate.networks import Network
from tests.gpu import device


@cache
def small(seed=0):
    """Four steps, of which the middle two touch no input or output. Another seed makes another engine."""
    return write(Network((1, 6, 6, 4), "int8", seed).conv(8, (3, 3)).depthwise().conv(8, (2, 2)).dense(5).graph())


@cache
def mixed():
    net = Network((1, 4, 8), "float32").dense(8)
    return write(net.apply(ops.L2Normalization()).dense(8).apply(ops.AddN(), *[net.x] * 6).graph())


def images(rows):
    return np.random.default_rng(rows).integers(-128, 128, (rows, 6, 6, 4), np.int8)


def on_cpu(content, x):
    return litejit.load(content, device="cpu")(x)


def command(*arguments):
    result = CliRunner().invoke(cli.main, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    return result.output


def in_child(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


@pytest.fixture
def path(tmp_path):
    (tmp_path / "small.tflite").write_bytes(small())
    return tmp_path / "small.tflite"


@pytest.mark.parametrize("rows", [0, 1, 3, 9, 71])
def test_batches_run_in_chunks(monkeypatch, rows):
    """Each has its own engine, and more chunks than lanes, the last of them partial."""
    monkeypatch.setattr(executable, "MOST_ROWS", 16)
    monkeypatch.setattr(lanes, "_LEAST_SHARE", 100)
    model, x = litejit.load(small(rows), device="cuda"), images(rows)
    assert_array_equal(model(x), on_cpu(small(rows), x))
    assert_array_equal(model(x[::-1]), on_cpu(small(rows), x[::-1]))


def test_a_second_call_replays_the_graph_and_allocates_nothing(stand_in):
    model = litejit.load(small(), device="cuda")
    model(images(2))
    stand_in.calls.clear()
    model(images(2))
    names = "cuGraphLaunch", "cuLaunchKernel", "kernels", "cuGraphCreate", "cuMemAlloc", "cuMemHostAlloc"
    assert [stand_in.calls[name] for name in names] == [1, 2, 4, 0, 0, 0]


def test_lanes_overlap(monkeypatch, stand_in):
    monkeypatch.setattr(executable, "MOST_ROWS", 2)
    model, queued, wait = litejit.load(small(20), device="cuda"), [], stand_in.cuStreamSynchronize
    stand_in.calls.clear()
    monkeypatch.setattr(
        stand_in, "cuStreamSynchronize", lambda stream: (queued.append(stand_in.calls["cuGraphLaunch"]), wait(stream))
    )
    model(images(10))
    assert queued[-5:] == [3, 4, 5, 5, 5]


def test_threads_share_a_model():
    model, batches = litejit.load(small(), device="cuda"), [images(rows) for rows in (1, 2, 3, 4) * 2]
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(batches, pool.map(model, batches), strict=True):
            assert_array_equal(y, on_cpu(small(), x))


def test_everything_is_freed_with_the_model(stand_in):
    used, before = stand_in.memory.meter(), set(stand_in.objects)
    model = litejit.load(small(21), device="cuda")
    model(images(3))
    assert used()
    del model
    assert not used() and set(stand_in.objects) <= before


def test_the_interpreter_and_the_environment(monkeypatch):
    monkeypatch.setenv("LITEJIT_DEVICE", "cuda:0")
    assert litejit.load(small()).engine.backend.isa.startswith("cuda:0 (")
    assert not litejit.load(small(), device="cpu").engine.backend.isa.startswith("cuda")
    interpreter = litejit.Interpreter(model_content=small())
    (x,), (y,) = interpreter.get_input_details(), interpreter.get_output_details()
    interpreter.allocate_tensors()
    interpreter.set_tensor(x["index"], images(1))
    interpreter.invoke()
    assert_array_equal(interpreter.get_tensor(y["index"]), on_cpu(small(), images(1)))


def test_quantizing_runs_on_the_device(stand_in):
    content = write(Network((1, 8), "float32").dense(4).graph())
    stand_in.calls.clear()
    quantized = litejit.quantize(content, np.random.default_rng(0).standard_normal((3, 8), np.float32), device="cuda")
    assert stand_in.calls["kernels"] and litejit.load(quantized.content).inputs[0].dtype == np.int8


def test_pickles_and_the_disk_cache_need_no_compiler(monkeypatch):
    saved = pickle.dumps(litejit.load(small(22), device="cuda"))
    monkeypatch.delattr(compiler, "compile_graph")
    assert_array_equal(pickle.loads(saved)(images(1)), on_cpu(small(22), images(1)))


def test_new_shapes_stay_on_the_gpu():
    net = Network((1, 1, 8, 4), "int8").conv(4, (1, 3))
    model = litejit.load(content := write(net.graph()), device="cuda")
    for length in 9, 10, 11:
        x = images(1).reshape(1, 1, -1, 4)[:, :, :length]
        assert_array_equal(model(x), on_cpu(content, x))


def test_what_the_gpu_leaves_runs_on_the_cpu_and_inspect_says_why(tmp_path):
    (path := tmp_path / "mixed.tflite").write_bytes(mixed())
    x = np.random.default_rng(0).standard_normal((2, 4, 8), np.float32)
    np.testing.assert_allclose(litejit.load(path, device="cuda")(x), on_cpu(mixed(), x), atol=1e-4)
    listing = command("inspect", path, "--device", "cuda")
    assert "CPU, as L2_NORMALIZATION has no kernel" in listing and "reference: it has more than 6" in listing
    assert "3, for cuda:0 (" in listing
    assert "mma.sync" in command("inspect", path, "--device", "cuda", "--step", 0)


def test_profile_and_verify(monkeypatch, path):
    monkeypatch.setattr(ceiling, "TURNS", ceiling.TURNS if device.REAL else 2)
    profile = litejit.load(path, device="cuda").profile(images(3), runs=2)
    assert [step.operators for step in profile.steps] == [
        ("CONV_2D",),
        ("DEPTHWISE_CONV_2D",),
        ("CONV_2D",),
        ("FULLY_CONNECTED",),
    ]
    assert all(step.seconds > 0 and step.share_of_ceiling > 0 for step in profile.steps)
    assert profile.steps[1].macs == 3 * 6 * 6 * 8 * 9 and "cuda:0" in str(profile)
    assert "4 tensors bit for bit" in command("verify", path, "--device", "cuda")


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:-1", "CUDA 0"])
def test_a_bad_name(name):
    with pytest.raises(ValueError, match="device must be cpu, cuda or such as cuda:1"):
        litejit.load(small(), device=name)


def test_a_device_that_is_not_there():
    with pytest.raises(RuntimeError, match="there is no device cuda:99; the driver finds"):
        litejit.load(small(), device="cuda:99")


def test_an_old_gpu(monkeypatch, stand_in):
    monkeypatch.setattr(stand_in, "devices", 3)
    monkeypatch.setattr(stand_in, "major", 7)
    with pytest.raises(RuntimeError, match=r"cuda:2 \(Simulated\) has compute capability 7.0; litejit needs 8.0"):
        litejit.load(small(), device="cuda:2")


def test_a_driver_with_no_gpu(monkeypatch, stand_in):
    monkeypatch.setattr(stand_in, "devices", 0)
    driver._start.cache_clear()
    with pytest.raises(RuntimeError, match="the driver finds no GPU"):
        litejit.load(small(), device="cuda")


def test_little_memory_makes_small_chunks_and_none_is_an_error(monkeypatch, stand_in):
    used = stand_in.memory.meter()
    monkeypatch.setattr(stand_in, "free", lambda: 100 - used())
    with pytest.raises(RuntimeError, match="too little memory free for the GPU"):
        litejit.load(small(23), device="cuda")
    stand_in.free = lambda: 12_000 - used()
    stand_in.calls.clear()
    assert_array_equal(litejit.load(small(23), device="cuda")(images(20)), on_cpu(small(23), images(20)))
    assert stand_in.calls["cuGraphLaunch"] > 2


@pytest.mark.skipif(sys.platform == "win32", reason="it cannot fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_use_after_a_fork():
    model, forking = litejit.load(small(), device="cuda"), multiprocessing.get_context("fork")

    def child():
        for use in lambda: model(images(1)), lambda: litejit.load(small(), device="cuda"):
            with pytest.raises(RuntimeError, match="forked"):
                use()
        on_cpu(small(), images(1))

    (process := forking.Process(target=child)).start()
    process.join()
    assert process.exitcode == 0
    assert_array_equal(model(images(1)), on_cpu(small(), images(1)))


@pytest.mark.skipif(device.HAS_DRIVER, reason="this machine has a driver")
def test_the_cpu_imports_none_of_it_and_no_driver_or_bindings_is_an_error(path):
    code = f"""
import sys, litejit
litejit.load({str(path)!r})
print([name for name in sys.modules if "cuda" in name or name.endswith((".gpu", ".ptx"))])
for hidden in {{"cuda": None}}, {{}}:
    sys.modules.update(hidden)
    try:
        litejit.load({str(path)!r}, device="cuda")
    except RuntimeError as error:
        print(error)
    del sys.modules["cuda"]
"""
    imported, no_bindings, no_driver = in_child(code).splitlines()
    assert imported == "[]" and "pip install 'litejit[cuda]'" in no_bindings
    assert no_driver.startswith("no NVIDIA driver is installed")
