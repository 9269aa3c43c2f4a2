import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from litejit.runtime import cache

ENTRY = {"steps": [1, "two"], "code": b"third" * 30, "schedule": np.arange(-3, 4)}
WEIGHTS = np.arange(cache.LEAST_BLOB, dtype=np.int32).reshape(2, -1)


def path_of(key):
    return cache.directory() / f"{cache._name(key)}.litejit"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LITEJIT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_an_entry_comes_back_whole():
    assert cache.load("key") is None
    cache.store("key", ENTRY)
    np.testing.assert_equal(cache.load("key"), ENTRY)


def test_entries_share_a_large_array_which_is_mapped_once():
    for key in "ab":
        cache.store(key, [key, WEIGHTS.copy()])
    assert len(cache.entries()) == 3
    first, second = (cache.load(key)[1] for key in "ab")
    np.testing.assert_array_equal(first, WEIGHTS, strict=True)
    assert first.ctypes.data == second.ctypes.data
    assert first.ctypes.data % 64 == 0
    assert not first.flags.writeable


def test_a_broadcast_array_comes_back_whole():
    cache.store("key", np.broadcast_to(np.int64(7), cache.LEAST_BLOB))
    np.testing.assert_array_equal(cache.load("key"), np.full(cache.LEAST_BLOB, 7))


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"x" + path.read_bytes()[1:])])
def test_an_entry_whose_array_is_lost_or_damaged_is_missing_until_stored_again(damage):
    cache.store("key", WEIGHTS.copy())
    damage(max(cache.entries(), key=cache.entries().get))
    assert cache.load("key") is None
    cache.store("key", WEIGHTS.copy())
    np.testing.assert_array_equal(cache.load("key"), WEIGHTS)


def test_a_file_too_large_for_the_cache_evicts_nothing(monkeypatch):
    cache.store("key", ENTRY)
    monkeypatch.setattr(cache, "MAX_BYTES", 10_000)
    assert cache.add_blob([bytes(20_000)])[:] == bytes(20_000)
    if os.name == "nt":  # where a file that is open goes only at the next write
        cache.store("key", ENTRY)
    assert list(cache.entries()) == [path_of("key")]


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
    "start": flip(16),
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
    foreign.rename(path_of("key"))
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
        os.utime(path_of(key), (age, age))
    monkeypatch.setattr(cache, "MAX_BYTES", sum(cache.entries().values()))
    cache.load("a")
    cache.store("d", ENTRY)
    assert [key for key in "abcd" if cache.load(key)] == ["a", "c", "d"]


def test_small_writes_do_not_each_list_the_cache(monkeypatch):
    listings = []
    monkeypatch.setattr(cache, "entries", lambda: listings.append(1) or {})
    for key in "abc":
        cache.store(key, 1)
    assert len(listings) == 1


def test_readers_see_whole_entries_while_others_write():
    def write_then_read(number):
        cache.store("key", (number, np.full(50_000, number, np.uint8)))
        label, values = cache.load("key")
        return (values == label).all()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(write_then_read, range(40)))
    assert len(cache.entries()) == 1


def test_clearing_leaves_other_files(folder):
    cache.store("key", ENTRY)
    (folder / "notes.txt").touch()
    cache.clear()
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]
