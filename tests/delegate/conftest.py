"""The `isa` fixture.

Compiling is most of the suite's time, so a test runs on this CPU's best instruction set, on `portable`, and on one of
the others, which take turns. LITEJIT_TEST_ISAS=all, or a list of names, runs every test on all of those instead, the
long ones included. The mark `every_isa` gives one test all of them.
"""

import zlib

import pytest

from tests.delegate import emulator
from tests.delegate.targets import BEST, CHOSEN, TESTABLE

_NAMES = list(dict.fromkeys([*TESTABLE, *emulator.CPUS]))
_ALWAYS = {"portable", BEST.name}
_OTHERS = [name for name in _NAMES if name not in _ALWAYS]


@pytest.fixture(params=_NAMES)
def isa(request):
    if request.param not in TESTABLE:
        pytest.skip(emulator.MISSING)
    return TESTABLE[request.param]


def pytest_configure(config):
    config.addinivalue_line("markers", "every_isa: run on all instruction sets, not on a share of them")


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if _has_turn(item)]


def _has_turn(item):
    name = item.callspec.params.get("isa") if hasattr(item, "callspec") else None
    if not isinstance(name, str) or name not in _NAMES:
        return True
    if CHOSEN:
        return CHOSEN == "all" or name in CHOSEN.split(",")
    if name in _ALWAYS or item.get_closest_marker("every_isa"):
        return True
    test = item.nodeid.replace(name, "")
    return name == _OTHERS[zlib.crc32(test.encode()) % len(_OTHERS)]
