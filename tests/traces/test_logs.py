"""Logs as people keep them, and how a load is told from what surrounds it."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gguf_profile.ops import Kind
from gguf_profile.traces import source
from gguf_profile.traces.infer.addresses import Allocations
from tests.support.imported import CALLS, SIZES, functions, imported, uploads
from tests.support.traces import FORMATS, Script, amd_log

LOG = amd_log(CALLS)
PLAIN = re.sub("\x1b.*?m", "", LOG)
KEPT = {
    "no colour": PLAIN,
    "escapes lost": LOG.replace("\x1b", ""),
    "cat -v": LOG.replace("\x1b", "^["),
    "grep --color": LOG.replace("hipMemcpy", "\x1b[01;31m\x1b[KhipMemcpy\x1b[m\x1b[K"),
    "CRLF and a mark": "\ufeff" + LOG.replace("\n", "\r\n"),
    "pasted": " ".join(PLAIN.split()),
    "from a web page": PLAIN.replace("  ", " \xa0"),
    "newlines dropped": PLAIN.replace("\n", ""),
    "own output": '{"level": "info"}\n' + LOG.replace("\n:3", "\nload_tensors: 名前 ( 50% )\n...:3"),
    "launcher's prefixes": "".join(f"[2026-01-01 10:00:00] 0: {line}" for line in LOG.splitlines(True)),
}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return imported(tmp_path_factory.mktemp("reference"), LOG).summary


@pytest.mark.parametrize("name", KEPT)
def test_a_log_as_people_keep_it(tmp_path, reference, name):
    summary = imported(tmp_path, KEPT[name]).summary
    assert (summary.functions, summary.traced) == (reference.functions, reference.traced)
    assert summary.trace | {"files": None} == reference.trace | {"files": None}


def test_lines_across_blocks(tmp_path, reference, monkeypatch):
    monkeypatch.setattr(source, "BLOCK_BYTES", 333)
    assert imported(tmp_path, LOG).summary.functions == reference.functions


def test_a_log_cut_off_in_its_load_says_so(tmp_path):
    run = imported(tmp_path, LOG[: LOG.index(f"{SIZES[10]}, hipMemcpyHost") + 3])
    assert (uploads(run).count, uploads(run).bytes, run.summary.trace["unpaired"]) == (10, sum(SIZES[:10]), 1)
    assert "CUT OFF" in run.report()
    assert "CUT OFF" not in imported(tmp_path, LOG[:-40]).report()


def test_damaged_lines_and_failed_calls_are_counted(tmp_path):
    lines = LOG.splitlines(True)
    entries = [index for index, line in enumerate(lines) if "hipMemcpyAsync (" in line]
    lines[entries[0]] = ""
    lines[entries[1]] = lines[entries[1]].replace(str(SIZES[1]), "4O96")
    lines[entries[2] + 1] = lines[entries[2] + 1].replace("hipSuccess", "hipErrorInvalidValue")
    lines[entries[3] + 1] = lines[entries[3] + 1].replace(" us: ", "")
    run = imported(tmp_path, "".join(lines))
    assert (uploads(run).count, uploads(run).bytes) == (16, sum(SIZES[4:]))
    assert "3 lines could not be read and 2 could not be paired. 1 call failed" in run.report(width=200)


def test_several_processes_in_one_file(tmp_path):
    later = [call._replace(pid=4200, start=call.start + 33) for call in CALLS]
    rows = imported(tmp_path, amd_log(CALLS + later, "5")).summary.traced
    assert [(row.pid, row.bytes, row.began_seconds) for row in rows] == [
        (4100, sum(SIZES), 0),
        (4200, sum(SIZES), 33e-6),
    ]
    assert rows[0].seconds == rows[1].seconds


def test_threads_without_names_are_paired_by_their_durations(tmp_path):
    one, other = Script(), Script(start=52_000_010)
    one.upload(0x1000, 1000, duration=50)
    other.upload(0x9000, 9000, duration=300)
    run = imported(tmp_path, amd_log(one.calls + other.calls, "6.3"))
    data = run.dataset().isel(device=0, repeat=0)
    assert (data.bytes.values.tolist(), data.duration_ns.values.tolist()) == ([1000, 9000], [50_000, 300_000])
    assert np.isnan(data.lane).all()
    assert "names no process or thread" in run.report()


def test_each_thread_has_its_own_gpu_and_a_copy_goes_where_its_address_is(tmp_path):
    one, other = Script(), Script(start=52_000_003)
    other.tid = 9
    one.select(2), other.select(3)
    on_two, on_three = one.malloc(4096), other.malloc(4096, at=0x5000_0000)
    one.upload(on_two, 100), other.upload(on_three, 200), one.upload(on_three, 400)
    run = imported(tmp_path, amd_log(one.calls + other.calls))
    assert [(row.ordinal, row.bytes) for row in run.summary.traced] == [(2, 100), (3, 600)]
    data = run.dataset().isel(repeat=0)
    assert data.lane.values[data.kind.values == Kind.COPY].tolist() == [0, 1, 0]


@given(st.lists(st.tuples(st.booleans(), st.integers(1, 40), st.integers(1, 20)), min_size=1, max_size=60))
def test_an_address_belongs_to_the_latest_allocation_that_covers_it(rows):
    made, addresses, sizes = map(np.array, zip(*rows, strict=True))
    ops = {"kind": np.where(made, Kind.ALLOC, Kind.COPY), "destination": addresses.astype(np.uint64), "bytes": sizes}
    expected = [
        max((i for i, (new, base, size) in enumerate(rows[: row + 1]) if new and base <= at < base + size), default=-1)
        for row, at in enumerate(addresses)
    ]
    assert Allocations(ops).holding(ops["destination"]).tolist() == expected


@pytest.mark.parametrize("name", ["log 7", "kineto cuda"])
def test_lazy_initialisation_is_not_allocation(tmp_path, name):
    script = Script()
    for duration in (60_000, 40, 40):
        script.upload(script.malloc(1 << 21, duration), 1 << 21)
    run = imported(tmp_path, FORMATS[name](script.calls))
    times = {row.phase: row.host_seconds for row in run.summary.functions if row.kind == "alloc"}
    assert times == {"init": 0.06, "load": 80e-6}
    assert run.summary.passes[0].seconds == 400e-6
    assert "the first allocation took 60.0 ms" in run.report()


def test_a_large_allocation_is_not_lazy_but_a_slow_first_upload_is_noted(tmp_path):
    script = Script()
    buffer = script.malloc(40 << 30, duration=60_000)
    for index, duration in enumerate([800_000, 100, 100, 100]):
        script.upload(buffer + (index << 20), 1 << 20, duration)
    run = imported(tmp_path, amd_log(script.calls))
    assert functions(run)["load", "hipMalloc", "alloc"].host_seconds == 0.06
    assert run.summary.trace["slow_first_upload_seconds"] == [0.8]


def test_a_loader_that_converts_each_tensor(tmp_path):
    script = Script()
    script.upload(script.malloc(8), 8)
    script.launch(50)
    for size in [64 << 20, 4096, 16 << 20] * 10:
        script.upload(script.malloc(size), size)
        script.launch()
    script.launch(200)
    script.upload(script.malloc(1 << 20), 1 << 20)
    run = imported(tmp_path, amd_log(script.calls))
    assert [uploads(run, phase).count for phase in ("init", "load", "after")] == [1, 30, 1]


def test_weights_streamed_during_inference_are_not_the_load(tmp_path):
    script = Script()
    for _ in range(40):
        script.upload(script.malloc(16 << 20), 16 << 20)
    scratch = script.malloc(16 << 20)
    for _ in range(200):
        script.launch(3)
        script.upload(scratch, 16 << 20)
    run = imported(tmp_path, amd_log(script.calls))
    assert (uploads(run).count, uploads(run, "after").count) == (40, 200)
