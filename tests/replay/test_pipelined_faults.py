"""Workers that share a ring, when one of them is slow, fails, hangs or dies, and when the run is stopped."""

import os
import signal
from pathlib import Path

import pytest
import xarray as xr

from gguf_profile import ProfileError
from gguf_profile.ops import Kind
from gguf_profile.replay import Team, shared_ring
from tests.support.commands import wait_until

SHARED = ("--pattern", "pipelined", "--chunk-size", "256K", "--threads", 2, "-o", "run.zarr")
ONE_PASS = ("--cache", "cold", "--repeats", 1)


@pytest.mark.parametrize(
    ("fault", "words", "statuses"),
    [
        ("die hipMemcpyAsync 1 5 0", "died", ["cut short", "lost"]),
        ("fail hipHostRegister 1 2 2", "hipHostRegister failed with hipErrorOutOfMemory", ["cut short"] * 2),
        ("hang hipEventSynchronize 1 2 0", "no progress for 3 s", ["cut short"] * 2),
    ],
)
def test_only_the_worker_at_fault_is_blamed_and_none_is_left_waiting(cli, model, standin, fault, words, statuses):
    env = standin.env(2, faults=fault)
    error = cli("run", model.path, *SHARED, *ONE_PASS, "--stall-timeout", "3s", env=env, status=1).error
    assert error.startswith("GPU 1 (")
    assert words in error
    assert "GPU 0" not in error
    assert xr.open_zarr(cli.folder / "run.zarr").status.values.ravel().tolist() == statuses


def test_waiting_for_a_slow_worker_does_not_trip_the_watchdog(cli, model, standin):
    load = ("--pattern", "pipelined", "--chunk-size", "1M", "--threads", 1, "--max-bytes", "2100K")
    env = standin.env(2, faults="delay hipMemcpyAsync 1 -2 450000")
    report = cli("run", model.path, *load, *ONE_PASS, "--stall-timeout", "2.5s", "--json", env=env).json
    assert max(row["max_seconds"] for row in report["operations"] if row["kind"] == "wait") > 4


def test_a_time_limit_stops_all_at_the_same_byte_and_later_passes_take_that_sample(cli, model, standin):
    env = standin.env(2, faults="delay hipMemcpyAsync 1 0 40000")
    report = cli(
        "run", model.path, *SHARED, "--time-limit", "300ms", "--repeats", 1, "--verify", "--json", env=env
    ).json
    data = xr.open_zarr(cli.folder / "run.zarr").load()
    copied = data.bytes.where(data.kind == Kind.COPY).sum("op").values
    assert report["sample"]
    assert data.cache.values.tolist() == [["cold", "warm"]] * 2
    assert (copied[0] == copied[1]).all()
    assert 0 < copied[0, 1] <= copied[0, 0] < model.tensor_bytes
    assert (data.verified == 1).all()


def test_a_warm_pass_that_meets_the_time_limit_does_not_shrink_the_next(cli, model, standin):
    model.path.read_bytes()
    env = standin.env(1, faults="delay hipMalloc 0 2 1500000")
    report = cli("run", model.path, "--cache", "warm", "--repeats", 2, "--time-limit", "1s", "--json", env=env).json
    assert [measured["bytes"] for measured in report["passes"]] == [model.tensors[0].bytes, model.tensor_bytes]


def rings(process):
    return [path for path in Path(f"/proc/{process.pid}/fd").iterdir() if "gguf-profile-ring" in str(path.resolve())]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_ring_is_private_and_goes_with_its_workers(cli, model, standin, number):
    env = standin.env(2, faults="delay hipMemcpyAsync 1 -3 700000")
    run = cli.start("run", model.path, *SHARED, *ONE_PASS, env=env)
    wait_until(lambda: standin.count("hipMemcpyAsync") >= 8)
    held = {process.pid: paths for process in run.family() if (paths := rings(process))}
    assert len(held) == 2
    # With no name anywhere, it ends with the last process that holds it, and `finish` sees that none is left.
    assert {(path.stat().st_mode & 0o777, path.stat().st_nlink) for paths in held.values() for path in paths} == {
        (0o600, 0)
    }
    os.kill(run.process.pid, number)
    run.finish(1 if number == signal.SIGINT else -number, seconds=20)


def test_a_ring_that_is_another_file_here_is_refused():
    with shared_ring(1) as ours, shared_ring(1) as theirs, pytest.raises(ProfileError, match="--schedule serial"):
        Team(ours._replace(path=theirs.path), 1, 2)
