"""Cgroup limits and kernel settings, read from made-up trees."""

import math
from pathlib import Path

import pytest

from gguf_profile.system.cpus import cpu_quota, numa_balancing
from gguf_profile.system.ram import available_ram, cgroup_limit
from tests.support import sysroot as made_up

MIB = 1 << 20


@pytest.fixture
def tree(tmp_path, monkeypatch):
    """Writes cgroup files, and makes this process a member of the cgroups in `membership`."""
    monkeypatch.setenv("GGUF_PROFILE_SYSROOT", str(tmp_path))
    monkeypatch.setattr("gguf_profile.system.cgroups.Path", lambda path: Path(tmp_path, path.lstrip("/")))

    def write(membership, files):
        made_up.write(tmp_path, {"proc/self/cgroup": membership})
        made_up.write(tmp_path / "sys/fs/cgroup", files)

    return write


def version_1(folder, quota):
    return {f"cpu/{folder}/cpu.cfs_quota_us": quota, f"cpu/{folder}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("membership", "files", "cpus"),
    [
        ("0::/job/step", {"job/cpu.max": "150000 100000", "job/step/cpu.max": "400000 100000"}, 1.5),
        ("0::/job", {"job/cpu.max": "max 100000"}, math.inf),
        ("0::/", {"cgroup.controllers": "cpu memory"}, math.inf),
        ("3:cpu,cpuacct:/job\n0::/job", version_1(".", -1) | version_1("job", 50000), 0.5),
        ("3:cpu,cpuacct:/docker/abc", version_1(".", 200000), 2),
        ("3:cpu:/", version_1(".", -1), math.inf),
        ("4:cpuset:/job\n0::/", version_1("job", 50000), None),
    ],
)
def test_cpu_quota(tree, membership, files, cpus):
    tree(membership, files)
    assert cpu_quota() == cpus


@pytest.mark.parametrize(("most", "high", "limit"), [("max", 60 * MIB, 60 * MIB), (50 * MIB, 60 * MIB, 50 * MIB)])
def test_memory_high_is_a_limit(tree, most, high, limit):
    files = {"max": most, "high": high, "current": 30 * MIB, "stat": f"active_file {10 * MIB}"}
    tree("0::/job/step", {f"job/memory.{name}": text for name, text in files.items()})
    assert cgroup_limit() == limit
    assert available_ram() == (limit - 20 * MIB, "its cgroup")


def test_numa_balancing(tree, tmp_path):
    assert numa_balancing() is None
    for mode, on in enumerate((False, True, True)):
        made_up.write(tmp_path, {"proc/sys/kernel/numa_balancing": mode})
        assert numa_balancing() is on
