"""Fleet statistics, stragglers and joined runs, on simulated stores."""

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from gguf_profile import ProfileError, open_run
from gguf_profile.analysis.stats import medians_by
from gguf_profile.analysis.tables import operations
from tests.support.simulated import simulate


def accused(path):
    return [(found.whole_node, found.devices) for found in open_run(path).summary.stragglers]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    def slowdown(device, _repeat):
        return 2 if device == 517 else 1.5 if device // 8 == 100 else 1

    return simulate(tmp_path_factory.mktemp("fleet") / "fleet.zarr", 1024, slowdown=slowdown)


def test_a_thousand_devices_fit_a_screen_that_names_what_holds_them_up(fleet):
    text = open_run(fleet).report()
    assert len(text.splitlines()) <= 42
    assert max(map(len, text.splitlines())) <= 100
    assert "Device 517 (node064, 0000:0f:00.0)" in text
    assert "node100" in text
    assert accused(fleet) == [(False, [517]), (True, list(range(800, 808)))]


def test_percentiles_agree_with_xarray(fleet):
    data = xr.open_zarr(fleet).isel(repeat=slice(1, None)).load()
    seconds = (data.start_ns + data.duration_ns).max("op") / 1e9
    summary = open_run(fleet).summary
    warm = summary.fleet[1]
    for found, times in ((warm.device_seconds, seconds), (warm.node_seconds, seconds.coarsen(device=8).max())):
        expected = np.percentile(times.median("repeat"), [50, 95, 100])
        assert [found.p50, found.p95, found.max] == pytest.approx(expected)
    assert summary.loads[1].seconds.median == pytest.approx(float(seconds.max("device").median()))


def test_medians_of_a_large_store_are_within_their_stated_error(fleet, monkeypatch):
    exact = [row.median_seconds for row in open_run(fleet).summary.operations if row.count]
    monkeypatch.setattr(operations, "EXACT_UP_TO", 0)
    rounded = [row.median_seconds for row in open_run(fleet).summary.operations if row.count]
    assert rounded != exact
    assert rounded == pytest.approx(exact, rel=5e-4)


@given(st.lists(st.tuples(st.integers(0, 4), st.floats(0, 1e9))))
def test_medians_by_group(pairs):
    groups, values = np.array([g for g, _ in pairs], int), np.array([v for _, v in pairs], float)
    expected = [np.median(values[groups == group]) if group in groups else np.nan for group in range(5)]
    np.testing.assert_allclose(medians_by(groups, values, 5), expected)


def test_like_is_compared_with_like(tmp_path):
    def older(device, _repeat):
        return 3 if device >= 6 else 1

    assert accused(simulate(tmp_path / "same.zarr", slowdown=older)) != []
    for name, column in (("name", ["new"] * 6 + ["old"] * 2), ("slot_link_width", [16] * 6 + [4] * 2)):
        assert accused(simulate(tmp_path / f"{name}.zarr", slowdown=older, columns={name: column})) == []
    assert accused(simulate(tmp_path / "bytes.zarr", sizes=lambda device: 4 if device == 2 else 1)) == []


def test_device_that_holds_up_a_shared_ring_is_named(tmp_path):
    path = simulate(
        tmp_path / "a.zarr", pattern="pipelined", staging="pinned", on_device=lambda d: 1 if d == 5 else 0.3
    )
    assert accused(path) == [(False, [5])]


def test_noisy_peer_does_not_hide_a_device_that_is_many_times_slower(tmp_path):
    path = simulate(tmp_path / "a.zarr", 2, slowdown=lambda device, repeat: 25 if device else (1, 1, 4, 2)[repeat])
    assert accused(path) == [(False, [1])]


def test_one_bad_pass_makes_no_straggler(tmp_path):
    assert accused(simulate(tmp_path / "a.zarr", slowdown=lambda *cell: 5 if cell == (3, 2) else 1)) == []


def test_pass_that_lost_a_device_counts_for_neither_fleet_nor_node(tmp_path):
    def facts(device, repeat):
        return {"status": "lost"} if (device, repeat) == (9, 3) else {}

    summary = open_run(simulate(tmp_path / "a.zarr", 16, facts=facts)).summary
    assert summary.loads[1].n == 2
    assert [node.loads["warm"].n for node in summary.nodes] == [3, 2]
    assert [device.loads["warm"].n for device in summary.devices[8:11]] == [3, 2, 3]


def test_separate_runs_join(cli, tmp_path):
    paths = [
        simulate(tmp_path / f"{node}.zarr", first_node=node, seed=node, slowdown=lambda *_, n=node: 2 if n == 3 else 1)
        for node in range(6)
    ]
    report = cli("report", *paths, "--json").json
    assert len(report["devices"]) == 48
    assert report["loads"][1]["seconds"] == open_run(paths[3]).to_dict()["loads"][1]["seconds"]
    assert [found["host"] for found in report["stragglers"]] == ["node003"]
    assert "6 separate runs" in open_run(*paths).report()

    again = open_run(paths[0], simulate(tmp_path / "again.zarr", seed=9)).summary
    assert (len(again.devices), [load.n for load in again.loads]) == (8, [2, 6])


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"chunk_size": "1M"}, "chunk_size is 33554432 in one and 1048576 in the other"),
        ({"attributes": {"backend": "host"}}, "backend is hip in one and host"),
        ({"attributes": {"model": {"fingerprint": "1" * 64}}}, "model fingerprint"),
        ({"devices": 4}, "share some devices of node000"),
        ({"first_node": 1, "caches": ("cold",)}, "no kind of pass in common"),
        (None, "count twice"),
    ],
)
def test_runs_that_are_not_comparable_are_refused(tmp_path, other, words):
    first = simulate(tmp_path / "a.zarr", caches=("warm",))
    with pytest.raises(ProfileError, match=words):
        open_run(first, simulate(tmp_path / "b.zarr", **other) if other else first)
