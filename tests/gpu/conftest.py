import pytest

from litejit.delegate.cuda import compiler
from tests.gpu import device


@pytest.fixture(autouse=True)
def driver():
    """The stand-in for the driver, whose complaints fail the test. On a real GPU it is None."""
    if device.MISSING:
        pytest.skip(device.MISSING)
    yield (stand_in := device.start())
    if stand_in:
        stand_in.check()


@pytest.fixture
def stand_in(driver):
    if driver is None:
        pytest.skip("only the stand-in for the driver can show this")
    return driver


@pytest.fixture
def one_schedule(monkeypatch):
    """Compile only the tiles for large batches, which can run any."""
    monkeypatch.setattr(compiler, "SCHEDULES", {1: 64})
