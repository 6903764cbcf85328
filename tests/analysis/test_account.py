"""The account of the time, and the verdict that reads it, on scripted stores."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gguf_profile.analysis.charts.collect import chart
from gguf_profile.analysis.tables.pass_table import PassTable
from tests.support.planted import Load, planted, usual

FAST = {"storage": 10, "cache": 20, "link": 10}
RING = {"pattern": "llama.cpp", "load_mode": "none"}
PIPELINED = {"pattern": "pipelined"}
QUEUED = 0.001


def shares(run):
    account = max(run.summary.accounts, key=lambda account: account.seconds)
    return {part.cause.value: part.seconds for part in account.parts if part.seconds > 0.02 * account.seconds}


def gain(run):
    bottleneck = run.summary.bottleneck
    return bottleneck.finding.seconds if bottleneck.finding else bottleneck.part.gain_seconds


def lanes(read, wait, on_device):
    return Load(QUEUED, read=read, wait=wait, on_device=on_device, lanes=4)


CASES = {
    "slow storage": (usual(Load(2.1), Load()), {"storage": 0.5}, {}, {"storage": 2, "link": 0.1}, "storage-bound", 2),
    "latency": (
        usual(Load(2.1), Load()),
        {"storage": 2},
        {},
        {"storage-wait": 1.5, "storage": 0.5, "link": 0.1},
        "page-faults",
        1.5,
    ),
    "a link that is 70% beside page faults": (
        usual(Load(1), Load(0.7)),
        {"link": 1 / 0.7},
        {},
        {"link": 0.7, "storage-wait": 0.2, "storage": 0.1},
        "link-bound",
        0.7,
    ),
    "pinning": (
        usual(None, Load(QUEUED, pin=1.5, read=0.07)),
        {"link": 50},
        RING,
        {"pinning": 1.5, "page-cache": 0.07},
        "slow-pinning",
        1.5,
    ),
    "pageable memory": (usual(None, Load(1)), {}, {}, {"pinning": 0.9, "link": 0.1}, "pageable-slow", 0.9),
    "allocating": (usual(None, Load(alloc=1)), {}, {}, {"allocating": 1, "link": 0.1}, "alloc-bound", 1),
    "a busy CPU": (
        usual(None, Load(0.5, facts={"cpu_wait_ns": 0.4e9})),
        {},
        {},
        {"cpu-wait": 0.4, "link": 0.1},
        "cpu-wait",
        0.4,
    ),
    "storage that hides the link": (
        usual(lanes(2.7, 0, 2), lanes(0.1, 1.9, 2)),
        {"storage": 1 / 2.7, "link": 0.5},
        PIPELINED,
        {"storage": 2.7},
        "storage-bound",
        0.7,
    ),
    "a link that hides the storage": (
        usual(lanes(2, 0.7, 2.7), lanes(0.01, 2.69, 2.7)),
        {"storage": 2, "link": 1 / 2.7},
        PIPELINED,
        {"link": 2.69},
        "link-bound",
        0.7,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_verdict_names_the_largest_part_with_its_gain(tmp_path, name):
    passes, ceilings, options, expected, finding, saved = CASES[name]
    run = planted(tmp_path / "a.zarr", passes, FAST | ceilings, **options)
    assert shares(run) == pytest.approx(expected, abs=0.02)
    assert (run.summary.findings[0].id, gain(run)) == (finding, pytest.approx(saved, abs=0.02))
    assert run.summary.findings[0].advice in run.summary.verdict


def test_a_stall_in_one_pass_is_no_part_of_the_median(tmp_path):
    stalled = Load(np.r_[np.full(39, 0.1 / 40), 1.5])
    run = planted(tmp_path / "a.zarr", [("warm", [load]) for load in (Load(), stalled, Load())], FAST)
    (stalls,) = [finding for finding in run.summary.findings if finding.id == "stalls"]
    assert (stalls.seconds, stalls.evidence["stalled_seconds"]) == (None, pytest.approx(1.5, abs=0.01))
    assert "stall" not in run.summary.verdict
    always = planted(tmp_path / "b.zarr", usual(None, stalled), FAST)
    assert "limited by copies that stall" in always.summary.verdict


def test_a_slow_gpu_is_named_as_its_user_does_though_cores_are_few(tmp_path):
    def load(seconds):
        return Load(seconds + 0.3, facts={"cpu_wait_ns": 0.3e9})

    loads = [load(1 if device == 3 else 0.1) for device in range(8)]
    places = {"cpus": ["0-1"] * 8, "ordinal": list(range(2, 10))}
    run = planted(tmp_path / "a.zarr", usual(None, loads), FAST | {"link together": 2.6}, places)
    assert shares(run) == pytest.approx({"peer-wait": 0.9, "cpu-wait": 0.3, "link": 0.1}, abs=0.02)
    assert "limited by GPU 5 (node0, 0000:0d:00.0), which is slower than its peers" in run.summary.verdict


def test_one_slow_pass_of_one_gpu_is_not_blamed_on_pageable_memory(tmp_path):
    run = planted(tmp_path / "a.zarr", [("warm", [Load(), Load(1)])], FAST)
    assert shares(run) == pytest.approx({"peer-wait": 0.9, "link": 0.1})


def test_with_no_warm_pass_a_slow_gpu_is_not_blamed_on_storage(tmp_path):
    loads = [Load(5 if device == 3 else 1.1) for device in range(8)]
    run = planted(tmp_path / "a.zarr", [("cold", loads)] * 3, FAST | {"storage": 1}, cache="cold")
    assert shares(run)["peer-wait"] == pytest.approx(3.9)
    assert "limited by GPU 3" in run.summary.verdict and "prefetch" not in run.report()


def test_a_slow_gpu_that_hides_behind_slow_storage_is_not_the_verdict(tmp_path):
    run = planted(tmp_path / "a.zarr", usual([Load(1.28), Load(1.3)], [Load(), Load(1)]), FAST)
    assert shares(run) == pytest.approx({"storage-wait": 1.08, "storage": 0.1, "link": 0.1}, abs=0.02)
    assert (run.summary.findings[0].id, gain(run)) == ("page-faults", pytest.approx(0.3))


def test_the_verdict_is_of_the_cold_load_where_a_warm_one_is_slower_by_noise(tmp_path):
    run = planted(tmp_path / "a.zarr", usual(Load(1.4), Load(1.42)), FAST | {"storage": 1.5, "link": 1 / 1.4})
    assert (run.summary.bottleneck.cache, gain(run)) == ("cold", pytest.approx(1.4 - 1 / 1.5))


def test_a_gain_ends_where_the_next_device_would_hold_up_the_pass(tmp_path):
    two = planted(tmp_path / "a.zarr", usual(None, [Load(1 if at in (3, 5) else 0.1) for at in range(8)]), FAST)
    assert gain(two) == pytest.approx(0.9) and "mend the 1 other slow one too" in two.summary.verdict
    loads = [Load(alloc=1), Load(pin=0.98)]
    (finding,) = [one for one in planted(tmp_path / "b.zarr", usual(None, loads), FAST).summary.findings if one.devices]
    assert (finding.id, finding.seconds) == ("alloc-bound", None)


def test_where_the_cache_cannot_be_seen_the_passes_meant_warm_are_the_baseline(tmp_path):
    unseen = {"cache": "unknown", "resident_fraction": None}
    run = planted(tmp_path / "a.zarr", usual(Load(2, facts=unseen), Load(0.5, facts=unseen)), FAST)
    assert shares(run) == pytest.approx({"storage": 1.5, "pinning": 0.4, "link": 0.1})
    assert "limited by reading the file." in run.summary.verdict and "vmtouch" not in run.report()


def test_a_sample_of_one_tiny_copy_projects_nothing(tmp_path):
    tiny = Load([0.002], bytes=3072, facts={"projected_ns": 137e9})
    run = planted(tmp_path / "a.zarr", [("warm", [tiny])], attributes={"sample": True})
    assert run.summary.projected_seconds == {"warm": None}


def test_direct_reads_are_not_told_to_stay_cached(tmp_path):
    load = Load(QUEUED, read=2)
    run = planted(tmp_path / "a.zarr", usual(load, load), FAST | {"storage": 0.5}, pattern="llama.cpp", load_mode="dio")
    assert "which it bypasses" in run.summary.verdict and "`-lm mmap`" in run.summary.verdict
    assert "vmtouch" not in run.report()


def test_a_partly_cached_model_is_no_decay_and_no_cold_load(tmp_path):
    half = Load(np.r_[np.full(20, 0.0025), np.full(20, 0.05)])
    run = planted(tmp_path / "a.zarr", [(("cold", 0.5), [half]), *usual(None, Load())], FAST | {"storage": 0.53})
    assert [finding.id for finding in run.summary.findings if finding.cache != "warm"] == ["storage-bound"]
    assert run.summary.verdict.startswith("No cold load could be measured: up to 50% of the model stayed")


def test_cold_and_warm_stay_apart_when_a_node_is_partly_cached(tmp_path):
    nearly = {"cache": "partial", "resident_fraction": 0.03}
    passes = [("cold", [Load(0.138), Load(0.138, facts=nearly)]), ("warm", [Load(0.014), Load(0.014, facts=nearly)])]
    loads = planted(tmp_path / "a.zarr", passes, nodes=2).summary.loads
    assert {load.cache: load.seconds.median for load in loads} == pytest.approx(
        {"partial, meant cold": 0.138, "partial, meant warm": 0.014}
    )


def test_the_verdict_opens_with_a_cold_load_that_could_not_be_had(tmp_path):
    reason = {"left_out": {"cold": "the model stayed cached. Stop what maps it."}}
    verdict = planted(tmp_path / "a.zarr", usual(None, Load()), FAST, attributes=reason).summary.verdict
    assert verdict.startswith("No cold load could be measured: the model stayed cached. Stop what maps it. The load")


def test_a_ceiling_that_a_pass_beat_is_raised_or_discarded(tmp_path):
    close = planted(tmp_path / "a.zarr", usual(Load(1), Load()), FAST | {"storage": 0.95}).summary
    assert (close.loads[0].bound.share, close.loads[0].bound.gb_per_s) == pytest.approx((1, 1))
    far = planted(tmp_path / "b.zarr", usual(Load(1), Load()), FAST | {"storage": 0.2}).summary
    assert far.loads[0].bound is None and "storage" not in [ceiling.kind for ceiling in far.ceilings]
    assert "limited by reading the file." in far.verdict and "beat the storage ceiling" in " ".join(far.notes)


def test_a_mapping_that_is_only_populated_is_not_held_to_the_ceiling_for_copying(tmp_path):
    load = Load(0.01, map=0.01, bytes=1e8)
    summary = planted(tmp_path / "a.zarr", usual(None, load), FAST | {"cache": 10}, pattern="llama.cpp").summary
    assert (summary.loads[0].bound.ceiling, summary.loads[0].bound.share) == ("link", pytest.approx(0.5))
    assert "cache" in [ceiling.kind for ceiling in summary.ceilings]


def test_a_devices_row_counts_the_nodes_set_up_and_its_own_rate_does_not(tmp_path):
    loads = [Load(0.025, map=1.35, pin=1.3, bytes=5e8), Load(0.025, lag=2.675, bytes=5e8)]
    summary = planted(tmp_path / "a.zarr", [("cold", loads)], pattern="llama.cpp").summary
    timings = [device.loads["cold"] for device in summary.devices]
    assert [timing.seconds for timing in timings] == pytest.approx([2.675, 2.7])
    assert [timing.own_gb_per_s for timing in timings] == pytest.approx([20, 20])
    assert summary.fleet[0].device_seconds.max == pytest.approx(2.7)


def test_processes_on_one_gpu_are_one_gpu(tmp_path):
    places = {"ordinal": [2] * 5, "pci_bus_id": ["0000:0a:00.0"] * 5}
    run = planted(tmp_path / "a.zarr", usual(None, [Load(0.5)] * 5), FAST | {"link together": 2}, places)
    assert [device.label for device in run.summary.devices][:2] == ["GPU 2 process 1", "GPU 2 process 2"]
    assert "onto 1 hip device shared by 5 processes" in run.report()
    assert [one.processes for one in chart(PassTable(run.stores), run.summary).layouts[0].devices] == [5]
    assert "contention" not in [finding.id for finding in run.summary.findings]


seconds = st.sampled_from([0, 0, 0.003, 0.2, 1.7])
rate = st.sampled_from([0.05, 0.9, 30])
loads = st.builds(
    Load,
    copy=st.sampled_from([0.001, 0.1, 2]),
    **dict.fromkeys(("alloc", "pin", "map", "read", "wait", "lag"), seconds),
    lanes=st.sampled_from([1, 3]),
    facts=st.fixed_dictionaries({"cpu_wait_ns": st.sampled_from([0, 3e8, 9e9, None])}),
)


@settings(max_examples=25)
@given(
    st.lists(loads, min_size=4, max_size=4),
    st.sampled_from([0, 0.4]),
    st.fixed_dictionaries({}, optional=dict.fromkeys(("storage", "cache", "link", "link together"), rate)),
    st.sampled_from([{}, RING, PIPELINED, {"pattern": "llama.cpp"}, {"source": "direct"}]),
)
def test_parts_sum_to_the_pass_and_nothing_exceeds_it(tmp_path_factory, loads, cached, ceilings, options):
    passes = [(("cold", cached), loads[:2]), ("warm", loads[2:])]
    summary = planted(tmp_path_factory.mktemp("run") / "a.zarr", passes, ceilings, **options).summary
    lasted = {load.cache: load.seconds.median * (1 + 1e-9) for load in summary.loads}
    assert len(summary.accounts) == len(lasted) == 2
    for account in summary.accounts:
        assert sum(part.seconds for part in account.parts) == pytest.approx(lasted[account.cache])
        assert all(0 <= part.gain_seconds <= part.seconds * (1 + 1e-9) for part in account.parts)
    assert all(finding.seconds <= lasted[finding.cache] for finding in summary.findings if finding.seconds)
    assert all((step.seconds or 0) <= (one.seconds or 0) for one in summary.findings for step in one.steps)
    assert all(0 < one.bound.share <= 1 for one in (*summary.passes, *summary.loads) if one.bound)
    for device, *own in zip(summary.devices, loads[:2], loads[2:], strict=True):
        for (cache, timing), load in zip(device.loads.items(), own, strict=True):
            ops = load.ops()
            last_copy = (ops["start_ns"] + ops["duration_ns"])[ops["kind"] == 2].max() / 1e9
            assert timing.seconds <= lasted[cache] and timing.gb_per_s <= (1 + 1e-9) / last_copy
