"""Each finding fires on its planted cause, and names the right device."""

import os

import numpy as np
import pytest

import gguf_profile
from tests.support import sysroot as made_up
from tests.support.simulated import simulate
from tests.support.standin import INIT_COPIES

pytestmark = pytest.mark.quiet

WARM = ("--cache", "warm", "--repeats", 3)
COPY = "hipMemcpyWithStream"
GPU_CLAIMS = {"pageable-slow", "link-degraded", "numa-remote", "contention", "alloc-bound"}
two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")


@pytest.fixture(scope="module")
def large(disk):
    return gguf_profile.synthesize(disk / "findings.gguf", "64MiB", layers=8)


@pytest.fixture
def run(cli, standin):
    def planted(model, *options, devices=1, **settings):
        return cli("run", model.path, *options, "--json", env=standin.env(devices, **settings)).json

    return planted


def found(report, name):
    (finding,) = [one for one in report["findings"] if one["id"] == name]
    return finding


def ids(report):
    return [one["id"] for one in report["findings"]]


def test_fit_recovers_a_planted_latency_and_rate(run, large):
    (fit,) = run(large, *WARM, faults=f"delay {COPY} 0 0 3000; rate {COPY} 0 0 100")["fits"]
    assert 0.003 < fit["latency_seconds"] < 0.005
    assert 0.07 < fit["gb_per_s"] < 0.11


def test_pageable_slow_opens_the_report(run, cli, large):
    report = run(large, *WARM, "--ceilings", faults=f"rate {COPY} -1 0 150")
    finding = found(report, "pageable-slow")
    assert finding["devices"] == []
    assert finding["evidence"]["pageable_gb_per_s"] <= 0.16
    opening = cli("report", *report["stores"]).text[:330]
    for words in ("The load onto stand-in devices takes", "not pinned", "Next: stage through pinned", "estimated gain"):
        assert words in opening


def test_advice_fits_the_flags_in_use(run, model):
    report = run(model, *WARM, "--ceilings", "--pattern", "llama.cpp", faults="delay hipStreamSynchronize -1 0 2000")
    assert "--chunk-size" not in found(report, "small-copies")["advice"]
    cut = run(model, *WARM, "--chunk-size", "16K", faults=f"delay {COPY} -1 0 300")
    assert "--chunk-size 32MiB" in found(cut, "small-copies")["advice"]


@two_cores
def test_contention(run, large):
    faults = f"share {COPY} -1 0 400; share hipMemcpyAsync -1 0 400"
    finding = found(run(large, *WARM, "--ceilings", devices=2, faults=faults), "contention")
    assert finding["evidence"]["together_gb_per_s"] < 0.7 * finding["evidence"]["alone_gb_per_s"]


def test_straggler(run, large):
    faults = f"rate {COPY} -1 0 400; rate {COPY} 2 0 100"
    report = run(large, *WARM, "--schedule", "solo", "--max-bytes", "24M", devices=5, faults=faults)
    assert found(report, "straggler")["devices"] == [2]
    assert "device 2" in report["verdict"]


@two_cores
def test_stalls(run, large):
    nth = INIT_COPIES + 2 * len(large.tensors) + 30
    finding = found(run(large, devices=2, faults=f"delay {COPY} 1 {nth} 1500000"), "stalls")
    assert finding["devices"] == [1]
    assert finding["seconds"] == pytest.approx(1.5, abs=0.3)


@two_cores
def test_rate_decay(run, large):
    faults = f"rate {COPY} -1 0 1000; rate {COPY} 1 -{INIT_COPIES + 45} 50"
    report = run(large, "--cache", "cold", "--repeats", 1, devices=2, faults=faults)
    finding = found(report, "rate-decay")
    assert finding["devices"] == [1]
    assert finding["evidence"]["after_bytes"] == pytest.approx(sum(t.bytes for t in large.tensors[:44]), rel=0.3)
    assert "stalls" not in ids(report)


def test_alloc_bound(run, model):
    report = run(model, *WARM, faults="delay hipMalloc 0 0 5000")
    assert ids(report)[0] == "alloc-bound"
    assert found(report, "alloc-bound")["evidence"]["allocations"] == len(model.tensors)


def test_serial_devices(run, large):
    options = (*WARM, "--pattern", "llama.cpp", "--max-bytes", "8M")
    report = run(large, *options, devices=3, faults="rate hipMemcpyAsync -1 0 100")
    assert found(report, "serial-devices")["seconds"] == pytest.approx(
        report["loads"][0]["seconds"]["median"] * 2 / 3, rel=0.3
    )
    assert sum(row["share"] for row in report["operations"]) == pytest.approx(1)
    assert [row["share"] for row in report["operations"] if row["kind"] == "between"] < [0.2]


def test_noisy(run, model):
    faults = ";".join(f"delay {COPY} 0 {INIT_COPIES + 2 * len(model.tensors) + n} 15000" for n in range(1, 15))
    assert found(run(model, faults=faults), "noisy")["cache"] == "warm"


def test_link_is_a_fault_or_a_narrow_slot(run, large, sysroot):
    made_up.add_gpu(sysroot, 0)
    made_up.add_gpu(sysroot, 1, slot=made_up.link(2.5, 1, best_speed=16, best_width=16))
    made_up.add_gpu(sysroot, 2, slot=made_up.link(2.5, 1))
    # A card of 8 lanes, whose own entry shows the 16 of the bridge inside it.
    made_up.add_gpu(sysroot, 3, slot=made_up.link(2.5, 1) | {"vendor": "0x1002"})
    faults = ";".join(f"rate {COPY} {device} 0 200" for device in (1, 2, 3))
    report = run(large, *WARM, "--schedule", "solo", "--max-bytes", "8M", devices=4, faults=faults)
    links = {tuple(one["devices"]): one["message"] for one in report["findings"] if one["id"] == "link-degraded"}
    assert links.keys() == {(1,), (2,)}
    assert "a fault" in links[1,]
    assert "not a fault" not in links[1,]
    assert "a narrow slot, not a fault" in links[2,]


def test_numa_remote(run, large, sysroot):
    mine = ",".join(map(str, os.sched_getaffinity(0)))
    made_up.write(sysroot / "sys/devices/system/node", {"node0/cpulist": mine, "node1/cpulist": "9000-9007"})
    for ordinal in (0, 1):
        made_up.add_gpu(sysroot, ordinal, numa_node=ordinal)
    assert found(run(large, *WARM, devices=2, faults=f"rate {COPY} 1 0 300"), "numa-remote")["devices"] == [1]


def test_not_representative_and_no_claim_about_gpus_on_host(cli, sparse_model, model, sysroot):
    made_up.write(sysroot / "sys/devices/system/node", {"node0/cpulist": "0-9999"})
    one_core = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    report = cli("run", sparse_model(64 << 20), "--devices", 2, "--ceilings", "--json", prefix=one_core).json
    messages = [one["message"] for one in report["findings"] if one["id"] == "not-representative"]
    assert len(messages) == 2
    assert "sparse" in messages[0]
    assert "2 workers shared 1 core" in messages[1]
    assert not GPU_CLAIMS & set(ids(report))
    assert "GPU" not in report["verdict"]


def test_cache_too_small(cli, large, sysroot):
    files = {"memory.max": 60 << 20, "memory.current": 20 << 20}
    files |= {"memory/memory.limit_in_bytes": 60 << 20, "memory/memory.usage_in_bytes": 20 << 20}
    made_up.write(sysroot / "sys/fs/cgroup", files)
    finding = found(cli("run", large.path, "--max-bytes", "8M", "--json").json, "cache-too-small")
    assert "can cache 40 MiB under a cgroup limit of 60 MiB" in finding["message"]


def test_slow_real_disk_is_storage_bound(cli, large, slow_disk):
    report = cli("run", large.path, "--ceilings", "--json", prefix=slow_disk(large.path, 40 << 20)).json
    finding = found(report, "storage-bound")
    assert finding["gain"] == "measured"
    assert finding["evidence"]["file_gb_per_s"] < 0.06
    assert report["loads"][0]["bound"]["ceiling"] == "storage"
    assert "page-faults" not in ids(report)


def test_disk_that_is_slow_by_the_request_shows_as_page_faults(cli, large, slow_disk):
    report = cli("run", large.path, "--ceilings", "--json", prefix=slow_disk(large.path, iops=100)).json
    assert found(report, "page-faults")["evidence"]["major_faults"] > 0


def storage(devices, alone, together=None):
    hosts = [f"node{node:03}" for node in range(devices // 8)]
    rates = {"alone": alone} | ({"together": together} if together else {})
    rows = [("storage", scope, host, None, rate) for scope, rate in rates.items() for host in hosts]
    return dict(zip(("kind", "scope", "host", "device", "gb_per_s"), map(list, zip(*rows, strict=True)), strict=True))


@pytest.mark.parametrize(
    ("devices", "ceilings", "expected"),
    [
        (8, storage(8, 2.2), ["storage-bound"]),
        (8, storage(8, 9), ["page-faults"]),
        (32, storage(32, 9, 2.2), ["storage-bound", "shared-storage"]),
        (32, storage(32, 2.3, 2.2), ["storage-bound"]),
    ],
)
def test_what_binds_a_cold_load(tmp_path, devices, ceilings, expected):
    report = gguf_profile.open_run(simulate(tmp_path / "a.zarr", devices, ceilings=ceilings)).to_dict()
    assert ids(report) == expected
    stakes = [one["seconds"] for one in report["findings"]]
    assert stakes == sorted(stakes, reverse=True)


def test_without_ceilings_it_says_what_would_tell_the_causes_apart(tmp_path):
    finding = found(gguf_profile.open_run(simulate(tmp_path / "a.zarr")).to_dict(), "storage-bound")
    assert "--pattern pipelined --cache cold" in finding["advice"]


def test_healthy_fleets_accuse_no_device(tmp_path):
    for seed, devices in enumerate((1, 2, 3, 4, 8, 8, 24, 256)):
        path = simulate(tmp_path / f"{seed}.zarr", devices, noise=np.linspace(0.02, 0.12, 8)[seed], seed=seed)
        assert [one for one in gguf_profile.open_run(path).summary.findings if one.devices] == []


@two_cores
def test_one_slow_gpu_of_two_is_a_straggler_and_not_pageable_memory(run, large):
    report = run(large, *WARM, "--ceilings", devices=2, faults=f"rate {COPY} 1 0 100")
    assert (report["findings"][0]["id"], report["findings"][0]["devices"]) == ("straggler", [1])


def test_device_that_does_the_nodes_own_work_is_no_straggler(run, large):
    options = ("--pattern", "llama.cpp", "-ts", "1,0,6,6,6", "--schedule", "solo", "--cache", "cold")
    report = run(large, *options, devices=5, faults="rate hipMemcpyAsync -1 0 300")
    assert "straggler" not in ids(report)
    assert report["devices"][1]["bytes"] == 0
    assert report["nodes"][0]["loads"]["cold"]["n"] == 3


def test_verdict_does_not_credit_the_cache_for_direct_reads(run, model):
    assert "bypasses" in run(model, *WARM, "--pattern", "llama.cpp", "-lm", "dio")["verdict"]
