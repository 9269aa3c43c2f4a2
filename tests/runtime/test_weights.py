"""All the plans of a model hold one copy of its weights, and its file is neither kept in memory nor depended on."""

import gc
import subprocess
import sys

import pytest
from numpy.testing import assert_allclose, assert_array_equal

import litejit
from litejit import ops
from litejit.delegate.cpu import weights as store
from litejit.format import Builder, write
from litejit.graph import Module, Signature
from litejit.runtime import cache
from tests.runtime.graphs import weights

MATRIX = weights(512, 256)


def dense(rows=1):
    builder = Builder()
    return builder.graph(builder.apply(ops.FullyConnected(), builder.input((rows, 256)), MATRIX))


def packed_bytes(plans):
    programs = [part.executable.program for plan in plans for part in plan.partitions]
    return sum({part.ctypes.data: part.nbytes for program in programs for part in program.weights.segments}.values())


@pytest.mark.parametrize("alone", [False, True], ids=["among others", "in a segment of its own"])
def test_sixteen_batch_sizes_hold_one_copy_with_a_cold_and_a_warm_cache(alone, compiles, monkeypatch):
    if alone:
        monkeypatch.setattr(store, "_LEAST_ALONE", 1 << 16)

    def run():
        model = litejit.load(write(dense()))
        for rows in range(1, 17):
            x = weights(rows, 256)
            model.plan_for([x.shape])  # its own, and not a bucket's
            assert_allclose(model(x), x @ MATRIX.T, atol=1e-5)
        return packed_bytes([model.plan_for([(rows, 256)])[0] for rows in range(1, 17)])

    assert run() < 1.1 * MATRIX.nbytes
    assert len(compiles) == 16
    assert run() < 1.1 * MATRIX.nbytes
    assert len(compiles) == 16 + 12


def test_two_signatures_and_thread_counts_hold_one_copy():
    signatures = {name: Signature(at, {"x": 0}, {"y": 2}) for at, name in enumerate(("decode", "prefill"))}
    content = write(Module((dense(), dense(64)), signatures))
    models = [litejit.load(content, signature=name, threads=at + 1) for at, name in enumerate(signatures)]
    assert packed_bytes([model.plan_for([model.inputs[0].shape])[0] for model in models]) < 1.1 * MATRIX.nbytes
    x = weights(64, 256)
    assert_allclose(models[1](x), x @ MATRIX.T, atol=1e-5)


REWRITES = {
    "emptied": lambda content: b"",
    "other weights": lambda content: content[:2000] + bytes(len(content) - 2000),
}


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("rewrite", REWRITES.values(), ids=REWRITES)
def test_a_file_may_be_rewritten_while_it_is_loaded(rewrite, use_cache, compiles, tmp_path):
    path, x = tmp_path / "model.tflite", weights(3, 256)
    for _ in "cold", "warm":
        path.write_bytes(content := write(dense()))
        model = litejit.load(path, cache=use_cache)
        path.write_bytes(rewrite(content))
        assert_allclose(model(x), x @ MATRIX.T, atol=1e-5)
        assert_array_equal(model.module.main.nodes[0].input(1).value, MATRIX)
        del model


def test_a_damaged_copy_in_the_cache_is_replaced_from_the_file(compiles, tmp_path):
    path, x = tmp_path / "model.tflite", weights(3, 256)
    path.write_bytes(write(dense()))
    (copy,) = cache.directory().glob(f"{litejit.load(path).engine.file.digest}.*")
    compiles.clear()
    gc.collect()  # Windows lets no file change while it is mapped
    copy.write_bytes(copy.read_bytes()[:2000] + bytes(path.stat().st_size - 2000))
    assert_allclose(litejit.load(path)(x), x @ MATRIX.T, atol=1e-5)
    assert copy.read_bytes() == path.read_bytes()


PEAK = """
import re, sys, litejit
litejit.load(sys.argv[1])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_bytes_that_no_plan_needs_take_no_memory(compiles, tmp_path):
    def peak(padding):
        with (path := tmp_path / "model.tflite").open("wb") as file:
            file.write(write(dense()))
            file.truncate(file.tell() + padding)
        return 1024 * int(subprocess.check_output([sys.executable, "-c", PEAK, path]))

    assert peak(100_000_000) < peak(0) + 30_000_000


def test_a_user_without_a_home_can_load(monkeypatch, tmp_path):
    monkeypatch.delenv("LITEJIT_CACHE_DIR")
    monkeypatch.setattr("platformdirs.user_cache_dir", lambda *arguments, **options: "~/.cache/litejit")
    monkeypatch.chdir(tmp_path)
    x = weights(5, 256)
    assert_allclose(litejit.load(write(dense(5)))(x), x @ MATRIX.T, atol=1e-5)
    assert not list(tmp_path.iterdir())
