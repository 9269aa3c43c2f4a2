"""The `isa` fixture.

Compiling is most of the suite's time, so a test runs on this CPU's best instruction set, on `portable`, and on one of
the others, which take turns. LITEJIT_TEST_ISAS=all, or a list of names, runs every test on all of those instead, the
long ones included. The mark `every_isa` gives one test all of them, and `two_isas`, for large tables, makes
`portable` take turns too.
"""

import zlib

import pytest

from tests.delegate import emulator, node
from tests.delegate.targets import BEST, CHOSEN, TESTABLE

_NAMES = list(dict.fromkeys([*TESTABLE, *emulator.CPUS, *node.ISAS]))
_MARKS = {"every_isa": "run on all instruction sets", "two_isas": "run on the best instruction set and one other"}


@pytest.fixture(params=_NAMES)
def isa(request):
    if request.param not in TESTABLE:
        pytest.skip(node.MISSING if request.param in node.ISAS else emulator.MISSING)
    return TESTABLE[request.param]


def pytest_configure(config):
    for name, meaning in _MARKS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if _has_turn(item)]


def _has_turn(item):
    name = item.callspec.params.get("isa") if hasattr(item, "callspec") else None
    if not isinstance(name, str) or name not in _NAMES:
        return True
    if CHOSEN:
        return CHOSEN == "all" or name in CHOSEN.split(",")
    always = {BEST.name} if item.get_closest_marker("two_isas") else {BEST.name, "portable"}
    if name in always or item.get_closest_marker("every_isa"):
        return True
    others, test = [other for other in _NAMES if other not in always], item.nodeid.replace(name, "")
    return name == others[zlib.crc32(test.encode()) % len(others)]
