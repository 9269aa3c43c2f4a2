"""Fixtures for the whole suite."""

import os
from pathlib import Path

import pytest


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
