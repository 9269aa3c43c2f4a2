"""What the JIT asks of the operating system."""

import pytest

from litejit.delegate.cpu import system

V2 = "0::/pod/app", "/ {} rw shared:9 - cgroup2 cgroup2 rw"
V1 = "3:cpuset:/other\n2:cpu,cpuacct:/pod/app\n0::/", "/ {} rw - cgroup cgroup rw,cpu,cpuacct"


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}


QUOTAS = {
    "no controller": (*V2, {}, 8),
    "no quota": (*V2, {"pod/app/cpu.max": "max 100000"}, 8),
    "two and a half cores": (*V2, {"pod/app/cpu.max": "250000 100000"}, 2),
    "under one core": (*V2, {"pod/app/cpu.max": "20000 100000"}, 1),
    "more than there are": (*V2, {"pod/app/cpu.max": "6400000 100000"}, 8),
    "an ancestor's is tighter": (*V2, {"pod/app/cpu.max": "400000 100000", "pod/cpu.max": "150000 50000"}, 3),
    "a neighbour's and a child's": (*V2, {"pod/other/cpu.max": "1 1", "pod/app/job/cpu.max": "1 1"}, 8),
    "in a namespace": ("0::/", V2[1], {"cpu.max": "200000 100000"}, 2),
    "outside the namespace": ("0::/../other", V2[1], {"cpu.max": "200000 100000"}, 8),
    "version 1": (*V1, v1("pod/app", 300000) | v1(".", -1), 3),
    "version 1, an ancestor's": (*V1, v1("pod/app", -1) | v1("pod", 200000), 2),
    "version 1, no quota": (*V1, v1("pod/app", -1), 8),
    "a container's part of the tree": (V1[0], "/pod/app {} ro - cgroup cgroup rw,cpu,cpuacct", v1(".", 400000), 4),
    "another container's part": (V1[0], "/pod/ap {} ro - cgroup cgroup rw,cpu,cpuacct", v1(".", 400000), 8),
    "another controller's mount": (V1[0], "/ {} rw - cgroup cgroup rw,cpuset", v1("pod/app", 100000), 8),
}


@pytest.mark.parametrize(("groups", "mount", "files", "cores"), QUOTAS.values(), ids=QUOTAS)
def test_a_cpu_quota_limits_the_cores(groups, mount, files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr("os.cpu_count", lambda: 8)
    assert system.usable_cores(tmp_path) == 8
    tree = tmp_path / "c groups"
    mount = mount.format(tree.as_posix().replace(" ", "\\040"))
    (tmp_path / "cgroup").write_text(f"{groups}\n")
    (tmp_path / "mountinfo").write_text(f"20 1 8:1 / / rw - ext4 /dev/sda1 rw\n30 20 0:26 {mount}\n")
    for name, text in files.items():
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        (tree / name).write_text(f"{text}\n")
    assert system.usable_cores(tmp_path) == cores
