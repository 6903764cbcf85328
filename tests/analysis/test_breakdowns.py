"""The figures behind the breakdowns and the plots."""

from collections import Counter

import numpy as np
import pytest

import gguf_profile
from gguf_profile.analysis.charts.collect import MOST_BARS, chart
from gguf_profile.analysis.tables.pass_table import PassTable
from gguf_profile.ops import Kind
from tests.support.scripted import QUEUE, in_turn, scripted
from tests.support.simulated import simulate

TENSORS = {"token_embd.weight": "F16", "blk.10.ffn_up.weight": "Q4_K", "blk.2.ffn_up.weight": "Q6_K"}


def charts_of(*paths, devices=None):
    run = gguf_profile.open_run(*paths)
    return chart(PassTable(run.stores), run.summary, devices)


def parts(path, by):
    (breakdown,) = gguf_profile.open_run(path).breakdown(by)
    return {part.name: part for part in breakdown.parts}


def test_time_and_bytes_go_to_the_right_layer_role_and_type(tmp_path):
    kinds = np.array([Kind.OPEN, Kind.COPY, Kind.READ, Kind.COPY, Kind.COPY])
    ops = in_turn(
        [1e6, 2e6, 3e6, 4e6, 10e6], kind=kinds, tensor=[np.nan, 0, 1, 1, 2], bytes=[np.nan, 2e6, 8e6, 8e6, 5e6]
    )
    path = scripted(tmp_path / "a.zarr", lambda *_: ops, devices=2, tensors=TENSORS)
    layers = parts(path, "layer")
    assert list(layers) == ["2", "10", "outside the layers", "no one tensor"]
    assert [part.share for part in layers.values()] == pytest.approx([0.5, 0.35, 0.1, 0.05])
    assert (layers["10"].bytes, layers["10"].seconds, layers["10"].copy_gb_per_s) == (16e6, 0.014, 2)
    up = parts(path, "role")["ffn_up"]
    assert (up.tensors, up.copies, up.bytes, up.seconds) == (2, 4, 26e6, 0.034)
    assert list(parts(path, "type")) == ["Q6_K", "Q4_K", "F16", "no one tensor"]
    with pytest.raises(gguf_profile.UsageError, match="Did you mean layer"):
        parts(path, "layers")


def test_the_command_breaks_down_a_real_run(cli, model):
    cli("run", model.path, "--devices", 2, "--cache", "warm", "--repeats", 1, "-o", "a.zarr")
    found = cli("report", "a.zarr", "--by", "type", "--json").json
    expected = Counter()
    for tensor in model.tensors:
        expected[tensor.type] += 2 * tensor.bytes
    assert {part["name"]: part["bytes"] for part in found["breakdowns"][0]["parts"] if part["tensors"]} == expected
    assert found["gpu_measured"] is False
    text = cli("report", "a.zarr", "--by", "role").text
    assert "NO GPU WAS MEASURED" in text and "ffn_down" in text


@pytest.mark.parametrize(("on_device", "rate"), [(np.nan, None), (5e5, 2)])
def test_a_queued_copy_has_the_devices_rate_or_none(tmp_path, on_device, rate):
    ops = in_turn([1e3] * 80, pause_ns=499e3, function=QUEUE, device_duration_ns=on_device, tensor=0)
    path = scripted(tmp_path / "a.zarr", lambda *_: ops, tensors=TENSORS)
    charts = charts_of(path)
    assert parts(path, "type")["F16"].copy_gb_per_s == rate
    assert charts.size_rates[0].gb_per_s.tolist() == ([rate] if rate else [])
    assert charts.size_rates[0].untimed_copies == (0 if rate else 80)
    assert charts.load_rates[0].gb_per_s.tolist() == pytest.approx([rate] * 40 if rate else [])


def test_downsampling_keeps_every_operation_and_shows_every_stall(tmp_path):
    """More operations on a device than one chunk of the store holds."""
    count, random = 150_000, np.random.default_rng(0)
    durations, pauses = random.uniform(900, 1100, count).round(), np.zeros(count)
    stalls = [0, 70, 65_535, 65_536, count - 1]
    durations[stalls], pauses[100_000] = 20_000, 30_000
    ops = in_turn(durations, pauses, tensor=np.isin(np.arange(count), stalls))
    charts = charts_of(scripted(tmp_path / "a.zarr", lambda *_: ops, tensors=TENSORS))
    (timeline,) = charts.timelines
    bars = timeline.bars
    assert len(bars.seconds) <= MOST_BARS and timeline.operations == count
    assert (bars.bytes.sum(), bars.seconds.sum()) == pytest.approx((count * 1e6, durations.sum() / 1e9))
    alone = (bars.operations == 1) & (bars.tensor == 1)
    assert bars.start_seconds[alone] * 1e9 == pytest.approx(ops["start_ns"][stalls])
    assert (bars.start_seconds[1:] - (bars.start_seconds + bars.seconds)[:-1]).max() == pytest.approx(30e-6)
    assert timeline.merged_up_to_seconds == pytest.approx(1100e-9)
    slowest = charts.size_rates[0].gb_per_s.argmin()
    assert (charts.size_rates[0].copies[slowest], charts.size_rates[0].gb_per_s[slowest]) == (len(stalls), 50)


def test_rate_against_bytes_shows_a_decay_and_who_is_slowest(tmp_path):
    def ops(device, _):
        return in_turn(np.r_[np.full(40_000, 1e5), np.full(40_000, 1e6 if device else 1e5)])

    (rates,) = charts_of(scripted(tmp_path / "a.zarr", ops, devices=2)).load_rates
    assert rates.min_gb_per_s == pytest.approx([10] * 20 + [1] * 20)
    assert rates.gb_per_s == pytest.approx([10] * 20 + [2 / 1.1] * 20)
    assert (rates.slowest_device[-1], rates.to_bytes[-1]) == (1, 80e9)


def test_lanes_share_their_devices_row(tmp_path):
    ops = in_turn([1e6] * 4, start_ns=[0, 0, 1e6, 1e6], lane=[0, 3, 0, 3])
    charts = charts_of(scripted(tmp_path / "a.zarr", lambda *_: ops, devices=2))
    (timeline,) = charts.timelines
    assert timeline.y == pytest.approx([-0.42, -0.42, 0, 0, 0.58, 0.58, 1, 1])
    assert timeline.height == pytest.approx([0.42] * 8) and timeline.merged_up_to_seconds is None


def test_passes_are_labelled_by_rank_and_trials_are_not_mixed(tmp_path):
    lasts, trials = [3, 9, 1, 2, 0.5], [0, 1, 0, 0, 2]
    path = scripted(
        tmp_path / "a.zarr",
        lambda _, repeat: in_turn([lasts[repeat] * 1e9]),
        caches=["warm"] * 5,
        facts=lambda repeat: {"trial": trials[repeat]},
    )
    charts = charts_of(path)
    seconds = {timeline.label: timeline.bars.seconds.item() for timeline in charts.timelines}
    assert seconds == {"warm, median of 3": 2, "warm, slowest of 3": 3, "warm, fastest of 3": 1}
    assert charts.trial == 0


def test_joined_runs_keep_their_devices_apart_and_the_slow_one_is_shown_close(tmp_path):
    paths = [
        simulate(tmp_path / "a.zarr", 16, columns={"slot_link_gts": [16] * 16, "slot_link_width": [8] + [16] * 15}),
        simulate(tmp_path / "b.zarr", 16, first_node=2, slowdown=lambda device, _: 3 if device == 5 else 1),
    ]
    charts = charts_of(*paths)
    assert {(timeline.devices[0], len(timeline.devices)) for timeline in charts.timelines} == {(21, 8)}
    assert charts.fleet_timelines[0].in_turns and not charts_of(paths[0]).timelines[0].in_turns
    bars = charts.fleet_timelines[0].bars
    assert set(bars.device) == set(range(32)) and bars.device[bars.start_seconds.argmax()] == 21
    assert [layout.hosts for layout in charts.layouts] == [["node002", "node003"], ["node000"], ["node001"]]
    assert charts_of(*paths, devices=[30, 2]).timelines[0].devices == [2, 30]
    with pytest.raises(gguf_profile.UsageError, match="from 0 to 31"):
        charts_of(*paths, devices=[32])


def test_waits_are_shared_out_among_queued_copies(tmp_path):
    """The small tensor took longer to queue, and the wait for the large one names no tensor."""
    kinds = np.array([Kind.COPY, Kind.COPY, Kind.WAIT])
    ops = in_turn([1e3, 9e3, 990e3], kind=kinds, function=QUEUE, tensor=[0, 1, np.nan], bytes=[9e6, 1e6, np.nan])
    by_bytes = parts(scripted(tmp_path / "a.zarr", lambda *_: ops, tensors=TENSORS), "type")
    assert {name: part.share for name, part in by_bytes.items()} == pytest.approx(
        {"F16": 0.9, "Q4_K": 0.1, "no one tensor": 0}
    )
    timed = ops | {"device_duration_ns": [600e3, 400e3, np.nan]}
    assert parts(scripted(tmp_path / "b.zarr", lambda *_: timed, tensors=TENSORS), "type")["F16"].seconds == 600e-6


@pytest.mark.parametrize(
    ("columns", "rate"),
    [({"function": QUEUE, "duration_ns": 10.0, "device_duration_ns": 1e6}, 1), ({"lane": np.arange(8)}, 8)],
)
def test_copies_that_begin_together_show_no_rate_beyond_their_own(tmp_path, columns, rate):
    ops = in_turn([1e6] * 8, start_ns=np.arange(8) * 10.0) | columns
    (rates,) = charts_of(scripted(tmp_path / "a.zarr", lambda *_: ops)).load_rates
    assert rates.max_gb_per_s.tolist() == pytest.approx([rate] * 40, rel=0.01)
