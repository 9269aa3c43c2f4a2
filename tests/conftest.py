"""Options and fixtures for the whole suite."""

import gc
import os
import zlib
from collections import defaultdict
from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--sample", type=int, default=1, metavar="N", help="run one in N of each test's cases")
    parser.addoption("--whole", action="append", default=[], metavar="PATH", help="but all of the cases under PATH")


def pytest_configure(config):
    gc.set_threshold(50_000)  # collecting the tests and compiling both make many objects and few cycles


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Every test keeps at least one case, and the same ones in each run."""
    cases, whole = defaultdict(list), tuple(config.option.whole)
    for item in sorted(items, key=lambda item: zlib.crc32(item.nodeid.encode())):
        cases[item.nodeid.partition("[")[0]].append(item)
    kept = {
        item
        for test, group in cases.items()
        for item in group[:: 1 if test.startswith(whole) else config.option.sample]
    }
    items[:] = [item for item in items if item in kept]


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """The collector would go through all the cases, and all that earlier modules cached, again and again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def shared():
    """The folder of real models and photos, which are not part of the repository."""
    folder = os.environ.get("LITEJIT_SHARED")
    if not folder:
        pytest.skip("set LITEJIT_SHARED to the folder that holds mobilenets/ and corpus/")
    return Path(folder)


@pytest.fixture(scope="session", autouse=True)
def temporary_cache(tmp_path_factory):
    """Keep the tests, and the processes that they start, out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LITEJIT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield
