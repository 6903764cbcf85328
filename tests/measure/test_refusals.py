"""Runs that must not begin: each gets one error, allocates nothing and leaves nothing."""

import os
import re
from pathlib import Path

import pytest

from tests.support import sysroot as made_up

GIB = 1 << 30
ONE_PASS = ("--cache", "cold", "--repeats", 1)


@pytest.fixture
def refused(cli, standin):
    def run(*arguments, status=1, **more):
        result = cli("run", *arguments, status=status, **more)
        assert result.out == ""
        assert standin.count("hipMalloc") == 0
        assert not list(cli.folder.glob("*.zarr"))
        return result.error

    return run


def test_missing_and_foreign_files(cli, refused):
    assert "No such file" in refused("absent.gguf")
    (cli.folder / "notes.gguf").write_text("These are my notes, and no model.")
    assert "GGUF" in refused("notes.gguf")
    os.mkfifo(cli.folder / "pipe.gguf")
    assert "pipe.gguf" in refused("pipe.gguf")


def test_unreadable_file(cli, refused, model, stranger):
    locked = cli.folder / "locked.gguf"
    locked.write_bytes(model.path.read_bytes())
    locked.chmod(0)
    assert "Permission denied" in refused(locked, prefix=stranger)


def test_more_devices_than_exist(refused, model, standin):
    assert "8 devices asked for, and hip finds 2" in refused(model.path, "--devices", 8, env=standin.env(2))
    assert "names GPU 5" in refused(model.path, "--device-ids", "0,5", env=standin.env(2))
    assert "at most 128" in refused(model.path, "--devices", 5000, status=2)


def test_model_that_does_not_fit(refused, model, standin):
    error = refused(model.path, env=standin.env(1, memory=3 << 20))
    assert "3 MiB is free" in error
    assert "needs 3.99" in error or "needs 4" in error
    shared = refused(model.path, "--device-ids", "0,0", env=standin.env(1, memory=3 << 20))
    assert "2 devices that share it" in shared


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": 100 << 20, "memory.current": 99 << 20, "memory.stat": f"inactive_file {9 << 20}"},
        {
            "memory/memory.limit_in_bytes": 100 << 20,
            "memory/memory.usage_in_bytes": 99 << 20,
            "memory/memory.stat": f"total_active_file {9 << 20}",
        },
    ],
    ids=["v2", "v1"],
)
def test_buffers_that_do_not_fit_the_cgroup(refused, model, sysroot, files):
    if (":memory:" if "memory.max" not in files else "0::") not in Path("/proc/self/cgroup").read_text():
        pytest.skip("this kernel has no such cgroup hierarchy")
    made_up.write(sysroot / "sys/fs/cgroup", files)
    error = refused(model.path, "--devices", 4)
    assert "its cgroup has 10 MiB available" in error
    assert "need 15.9" in error or "need 16" in error


def test_verify_that_does_not_fit_the_host(refused, sparse_model):
    error = refused(sparse_model(8 << 40), "--verify", "--chunk-size", "1G")
    assert "need 8 TiB" in error
    assert "--verify" in error


def test_gpu_whose_memory_another_job_holds(cli, refused, model, standin, sysroot):
    """GPU 0 drives a desktop. On GPU 3 is a Vulkan server, which HIP does not see."""
    made_up.add_gpu(sysroot, 3, **made_up.vram(16 * GIB, used=10 * GIB))
    env = standin.env(4, used=f"{GIB},0,{12 * GIB},0")
    error = refused(model.path, "--device-ids", "0,2,3", env=env)
    assert re.findall(r"(GPU \d) \(.*?\): (\d+) GiB of its 16 GiB", error) == [("GPU 2", "12"), ("GPU 3", "10")]
    cli("run", model.path, *ONE_PASS, "--device-ids", "2", "--allow-busy", env=env)


def test_gpu_that_another_job_computes_on(refused, model, standin, sysroot):
    made_up.add_gpu(sysroot, 0, gpu_busy_percent=12)
    made_up.add_gpu(sysroot, 1, gpu_busy_percent=97)
    error = refused(model.path, "--device-ids", "1,1,0", env=standin.env(2))
    assert re.findall(r"(GPU \d) .*? (\d+)% busy", error) == [("GPU 1", "97")]
    assert standin.count("hipStreamCreateWithFlags") == 0


def test_gpu_whose_runtime_will_not_load(cli, refused, model, standin, sysroot):
    made_up.add_gpu(sysroot, 0)
    made_up.write(cli.folder, {"broken/lib/libamdhip64.so": "no library"})
    error = refused(model.path, env={"ROCM_PATH": str(cli.folder / "broken")})
    for words in ("AMD GPU at 0000:0a:00.0", "only the unversioned libamdhip64.so", "--backend host"):
        assert words in error
    cli("run", model.path, *ONE_PASS, "--backend", "host")


def test_wrong_usage(refused, model):
    assert "--chunk-size: '64 parsecs'" in refused(model.path, "--chunk-size", "64 parsecs", status=2)
    assert "Raise --chunk-size" in refused(model.path, "--chunk-size", "1", status=2)
    assert "--dashboard" in refused(model.path, "--dashboard", "nonsense:port", status=2)
