"""The sizes of the CPU's caches shape the schedule, and nothing else."""

import sys

import numpy as np
import pytest

from litejit.codegen import isa as isas
from litejit.codegen.isa import caches
from litejit.codegen.isa.caches import DEFAULT_CACHES, LARGEST, SMALLEST, Caches
from litejit.delegate.cpu import compiler
from litejit.delegate.export.targets import choose_target
from tests.delegate import harness
from tests.delegate.networks import Network

K = 1024
CPUS = {  # the first core's data, instruction and second-level caches, as Linux gives them
    "two threads to a core": (
        [("48K", "0001,00000001"), ("32K", "0001,00000001"), ("1280K", "0001,00000001")],
        48,
        1280,
    ),
    "four cores share the second level": ([("32K", "1"), ("64K", "1"), ("2048K", "f")], 32, 512),
    "made up": ([("4K", "1"), ("4K", "1"), ("16384K", "1")], 32, 2048),
    "sizes of zero": ([("0K", "1"), ("0K", "1"), ("512K", "0")], 48, 1024),
    "no second level": ([("64K", "1"), ("64K", "1")], 64, 1024),
    "no sizes": ([("", "1")], 48, 1024),
}


@pytest.mark.parametrize(("found", "l1", "l2"), CPUS.values(), ids=CPUS)
def test_each_core_gets_its_share(found, l1, l2, tmp_path):
    for number, (level, kind, sizes) in enumerate(zip("112", ("Data", "Instruction", "Unified"), found, strict=False)):
        (folder := tmp_path / f"index{number}").mkdir()
        for name, text in zip(("level", "type", "size", "shared_cpu_map"), (level, kind, *sizes), strict=True):
            (folder / name).write_text(f"{text}\n")
    assert caches.for_each_core(caches.linux_levels(tmp_path)) == (l1 * K, l2 * K)


@pytest.mark.skipif(sys.platform != "win32", reason="asks Windows")
def test_windows_reports_both_levels():
    assert {1, 2} <= {level for level, size, _ in caches.windows_levels() if size >= 16 * K}


def test_the_jit_and_its_disk_cache_follow_the_host_and_exports_do_not(monkeypatch):
    keys = set()
    for sizes in SMALLEST, LARGEST:
        monkeypatch.setattr(isas, "host_caches", lambda sizes=sizes: sizes)
        keys.add(isas.host_fingerprint())
        assert isas.select().caches == sizes
        assert choose_target(None, None).isa.caches == DEFAULT_CACHES
    assert len(keys) == 2


NETWORKS = {
    "bands and chunks": lambda: Network((1, 40, 40, 16), "float32").conv(96).depthwise().conv(80),
    "Winograd's method": lambda: Network((1, 4, 4, 48), "float32").conv(48, (3, 3)),
    "blocks of a dense layer": lambda: Network((3, 1024), "float32").dense(128),
}


@pytest.mark.parametrize("network", NETWORKS.values(), ids=NETWORKS)
def test_floats_do_not_depend_on_them(network):
    graph, results, schedules = network().graph(), set(), set()
    x = np.random.default_rng(0).standard_normal(graph.inputs[0].shape, np.float32)
    for sizes in Caches(8 * K, 64 * K), LARGEST:
        isa = isas.select().using(frozenset(), sizes)
        schedules.add(compiler.plan(harness.specialize(graph), isa, 1, "float32")[1].words.tobytes())
        results.add(harness.run(graph, isa, [x])[0].tobytes())
    assert (len(schedules), len(results)) == (2, 1)
