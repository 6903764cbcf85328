import os
import threading
import time

import numpy as np
import pytest
import xarray as xr

import gguf_profile
from gguf_profile.ceilings import cache_ceiling, cache_rates, storage_ceiling
from gguf_profile.storage import page_cache
from tests.support.commands import COMMAND
from tests.support.slowfs import Profile

CPUS = os.sched_getaffinity(0)


@pytest.mark.quiet
def test_a_default_run_measures_them_after_its_passes(cli, model, standin):
    env = standin.env(2, faults="rate hipMemcpyAsync 1 0 100; rate hipMemcpyWithStream 1 0 50")
    result = cli(model.path, "-o", "run.zarr", command=[*COMMAND, "run"], env=env)
    table = xr.open_zarr(cli.folder / "run.zarr", group="ceilings").to_dataframe()
    assert sorted(zip(table.kind, table.scope, table.device.fillna(-1), strict=True)) == [
        ("cache", "alone", -1),
        *(("link", scope, device) for scope in ("alone", "together") for device in (0, 1)),
        ("storage", "alone", -1),
    ]
    assert table[table.device == 1].gb_per_s.between(0.05, 0.1).all()
    for calls in standin.calls().values():
        names = [call.function for call in calls]
        assert "hipMemcpyWithStream" not in names[names.index("hipMemcpyAsync") :] if "hipMalloc" in names else True
    assert "Ceilings, GB/s: storage" in result.out
    assert len(result.out.splitlines()) <= 42

    warm = cli("report", "run.zarr", "--json").json["passes"][-1]
    (rate,) = table[(table.device == 1) & (table.scope == "alone")].gb_per_s
    assert warm["bound"]["ceiling"] == "link"
    assert warm["bound"]["share"] == pytest.approx(model.tensor_bytes / 1e9 / rate / warm["seconds"])


def test_the_page_cache_is_measured_in_all_workers_at_once(model):
    rates = cache_rates(model, np.array([[0, model.files[0].bytes]]), 0.06, CPUS, 1, 1 << 30, time.monotonic)
    assert [rate.method for rate in rates] == ["read, 1 thread of 512 KiB", "mapped, 1 thread of 512 KiB"]
    assert cache_ceiling([rates] * 3).gb_per_s == pytest.approx(3 * max(rate.gb_per_s for rate in rates))


@pytest.mark.quiet
def test_a_spinning_disk_is_read_in_order(disk, slow_storage):
    """Seeks of 50 ms, so that no load on this machine lets parallel readers win."""
    path = slow_storage(gguf_profile.synthesize(disk / "seeks.gguf", "48MiB").path, Profile(100, 200, 50_000))
    assert 0.14 < storage_ceiling(gguf_profile.read_model(path), 0.6, CPUS, may_evict=False).gb_per_s < 0.23


def test_threads_that_cannot_start_end_the_ceiling_at_once(model, monkeypatch):
    start, room = threading.Thread.start, iter(range(5))

    def limited(thread):
        if next(room, None) is None:
            raise RuntimeError("can't start new thread")
        start(thread)

    before = threading.active_count()
    monkeypatch.setattr(threading.Thread, "start", limited)
    with pytest.raises(gguf_profile.ProfileError, match="ulimit -u"):
        storage_ceiling(model, 1, CPUS, may_evict=False)
    assert threading.active_count() == before


def test_storage_is_read_past_the_cache_and_leaves_it_alone(model):
    whole = np.array([[0, model.files[0].bytes]])
    model.path.read_bytes()
    rate = storage_ceiling(model, 1, CPUS, may_evict=False)
    assert rate.method.startswith("direct")
    assert page_cache.resident_fraction(model, whole) == 1


def test_storage_that_refuses_direct_reads(model, monkeypatch):
    real_open = os.open

    def no_direct(path, flags, *more):
        if flags & os.O_DIRECT:
            raise OSError(22, "Invalid argument")
        return real_open(path, flags, *more)

    monkeypatch.setattr(os, "open", no_direct)
    assert storage_ceiling(model, 1, CPUS, may_evict=True).method.startswith("buffered")
    assert storage_ceiling(model, 1, CPUS, may_evict=False) is None


def test_ram_never_passes_for_storage():
    path = f"/dev/shm/gguf-profile-test-{os.getpid()}.gguf"
    model = gguf_profile.synthesize(path, "1MiB")
    try:
        assert storage_ceiling(model, 1, CPUS, may_evict=True) is None
    finally:
        model.path.unlink()


def test_passes_stand_when_a_ceiling_cannot_be_measured(cli, model, standin):
    env = standin.env(2, faults="fail hipHostMalloc 1 0 2")
    report = cli("run", model.path, "--ceilings", "--repeats", 1, "--json", env=env).json
    assert (report["complete"], report["ceilings"]) == (True, [])
    assert {one["bound"] for one in report["passes"]} == {None}
    assert any("ceilings were not measured: GPU 1" in note for note in report["notes"])


def test_a_sample_that_ends_before_the_last_gpu_keeps_its_ceilings(cli, model, standin):
    env = standin.env(2, faults="delay hipMemcpyAsync 0 0 2000")
    options = ("--pattern", "llama.cpp", "--time-limit", "1ms", "--repeats", 1, "--ceilings", "--json")
    report = cli("run", model.path, *options, env=env).json
    assert [one["count"] for one in report["ceilings"] if (one["kind"], one["scope"]) == ("link", "alone")] == [2]
