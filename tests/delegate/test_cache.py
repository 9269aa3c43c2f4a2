import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from litejit.delegate.cpu.program import Program, StepInfo
from litejit.runtime import cache

PROGRAM = Program(
    isa="portable",
    threads=2,
    objects=(b"first", b"", b"third" * 30),
    symbols=("run", "kernel"),
    weights=np.arange(200, dtype=np.uint8),
    schedule=np.arange(-3, 4),
    arena_size=128,
    io_sizes=(3, 5),
    steps=(StepInfo((0, 1), ("PAD", "CONV_2D"), "3x3", ("kernel",), np.int64(9), 4, True),),
)
ENTRY = cache.Entry({"stages": [1, "two"]}, [PROGRAM, replace(PROGRAM, weights=np.zeros(0, np.uint8))])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LITEJIT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_an_entry_comes_back_whole_with_aligned_weights():
    assert cache.load("key") is None
    cache.store("key", ENTRY)
    entry = cache.load("key")
    assert entry.layout == ENTRY.layout
    for found, stored in zip(entry.programs, ENTRY.programs, strict=True):
        np.testing.assert_equal(vars(found), vars(stored))
        assert found.objects == stored.objects and found.steps == stored.steps
    assert entry.programs[0].weights.ctypes.data % 64 == 0


def flip(position):
    def damage(content):
        content[position] ^= 1
        return content

    return damage


DAMAGE = {
    "empty": lambda content: b"",
    "cut short": lambda content: content[:-64],
    "extended": lambda content: content + b"\0",
    "checksum": flip(0),
    "header length": flip(16),
    "header": flip(40),
    "body": flip(-100),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_entry_is_missing_until_stored_again(damage):
    cache.store("key", ENTRY)
    (path,) = cache.entries()
    path.write_bytes(damage(bytearray(path.read_bytes())))
    assert cache.load("key") is None
    cache.store("key", ENTRY)
    assert cache.load("key")


def test_an_entry_of_another_cpu_or_version_is_never_loaded(monkeypatch):
    cache.store("key", ENTRY)
    (foreign,) = cache.entries()
    monkeypatch.setattr(cache, "_environment", lambda: "another CPU")
    assert cache.load("key") is None
    foreign.rename(cache._path("key"))
    assert cache.load("key") is None


@pytest.mark.skipif(os.name != "posix", reason="these are POSIX permissions")
def test_the_cache_is_private_and_what_others_could_write_is_ignored(folder, monkeypatch):
    cache.store("key", ENTRY)
    (path,) = cache.entries()
    assert (folder.stat().st_mode & 0o777, path.stat().st_mode & 0o777) == (0o700, 0o600)
    path.chmod(0o666)
    assert cache.load("key") is None
    path.chmod(0o600)
    assert cache.load("key")
    monkeypatch.setattr(os, "geteuid", lambda: path.stat().st_uid + 1)
    assert cache.load("key") is None


def test_a_cache_that_cannot_be_written_costs_nothing(folder):
    folder.write_text("a file stands where the folder should be")
    cache.store("key", ENTRY)
    assert cache.load("key") is None
    assert not cache.entries()


def test_the_entries_used_longest_ago_go_first(monkeypatch):
    for age, key in enumerate("abc"):
        cache.store(key, ENTRY)
        os.utime(cache._path(key), (age, age))
    monkeypatch.setattr(cache, "MAX_BYTES", sum(cache.entries().values()))
    cache.load("a")
    cache.store("d", ENTRY)
    assert [key for key in "abcd" if cache.load(key)] == ["a", "c", "d"]


def test_readers_see_whole_entries_while_others_write():
    def write_then_read(number):
        cache.store("key", cache.Entry(number, [replace(PROGRAM, weights=np.full(100_000, number, np.uint8))]))
        entry = cache.load("key")
        return (entry.programs[0].weights == entry.layout).all()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(write_then_read, range(40)))
    assert len(cache.entries()) == 1


def test_clearing_leaves_other_files(folder):
    cache.store("key", ENTRY)
    (folder / "notes.txt").touch()
    cache.clear()
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]
