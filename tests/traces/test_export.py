"""Export, the way back, and the two commands."""

import csv
import gzip

import numpy as np
import pytest
import xarray

import gguf_profile
from gguf_profile import ProfileError, UsageError
from gguf_profile.api.tracing import export_run, import_trace
from gguf_profile.output import Output
from gguf_profile.store import Record, Status, Writer
from gguf_profile.traces.export.spreadsheet import as_text
from tests.support import trace_processor
from tests.support.headers import info_of
from tests.support.imported import CALLS, SIZES, imported
from tests.support.traces import FORMATS, amd_log

NAMES = ["=cmd|' /C calc'!A0", "a;@SUM(1)\r\n-2"]


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """An unfinished sample on RAM: turns, a lost device, overlapping lanes, unknown values and hostile names."""
    path = tmp_path_factory.mktemp("awkward") / "run.zarr"
    marks = {"source": "run", "backend": "host", "gpu_measured": False, "sample": True, "failure": "A worker died."}
    devices = {"host": ["+node", "+node"], "cgroup_limit_bytes": [np.inf, None]}
    writer = Writer(Output.choose(path, False, path), info_of(marks), devices, ["memcpy", "malloc"], 3)
    writer.write_table("tensors", "tensor", {"name": NAMES, "bytes": [4096, 2**40]})
    ops = {"kind": [1, 2, 2], "function": [2, 1, 1], "phase": 2, "lane": 0, "tensor": [np.nan, 0, 1]}
    ops |= {"start_ns": [0, 1001, 1500], "duration_ns": [1001, 999, 7777], "bytes": [np.nan, 4096, 2**40]}
    done = {"status": Status.DONE, "cache": "warm"}
    writer.write_pass(0, [Record(device, done | {"turn": device}, ops) for device in (0, 1)])
    writer.write_pass(1, [Record(0, done | {"turn": 0}, ops), Record(1, {"status": Status.LOST, "turn": 0})])
    return gguf_profile.open_run(path)


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    return imported(tmp_path_factory.mktemp("traced"), FORMATS["hipprof"](CALLS))


@pytest.mark.parametrize(("fixture", "name"), [("awkward", "out.json"), ("traced", "out.json.gz")])
def test_export_and_import_keep_the_whole_store(request, tmp_path, fixture, name):
    run = request.getfixturevalue(fixture)
    export_run(run, tmp_path / name)
    again = import_trace(tmp_path / name, output=tmp_path / "again.zarr")
    xarray.testing.assert_identical(xarray.open_datatree(again.path), xarray.open_datatree(run.path))
    assert again.report() == run.report()


def test_perfetto_loads_every_operation(awkward, traced, tmp_path):
    statements = (
        "SELECT count(*) AS n, sum(dur) AS ns, max(depth) AS depth, min(ts) AS first FROM slice",
        "SELECT name FROM stats WHERE value > 0 AND severity != 'info'",
        "SELECT name FROM process WHERE name IS NOT NULL ORDER BY name",
    )
    slices, errors, processes = trace_processor.query(
        tmp_path / export_run(awkward, tmp_path / "a.json").path, *statements
    )
    assert (slices, errors) == ([(9, 3 * (1001 + 999 + 7777), 0, 0)], [])
    assert processes == [(f"Device {n}, +node, NO GPU WAS MEASURED, SAMPLE, INCOMPLETE",) for n in (0, 1)]
    slices, errors, _ = trace_processor.query(tmp_path / export_run(traced, tmp_path / "t.json").path, *statements)
    assert (slices, errors) == ([(len(CALLS), sum(call.duration for call in CALLS) * 1000, 0, 0)], [])


def test_csv_keeps_text_as_text_and_unknown_as_empty(awkward, tmp_path):
    assert export_run(awkward, tmp_path / "out.csv").operations == 9
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [row["tensor"] for row in rows[:3]] == ["", f"'{NAMES[0]}", "a;'@SUM(1)\\r\\n-2"]
    assert [row["bytes"] for row in rows[:3]] == ["", "4096", str(2**40)]
    assert {(row["host"], row["gpu_measured"], row["sample"]) for row in rows} == {("'+node", "False", "True")}
    with pytest.raises(ProfileError, match="for spreadsheets"):
        import_trace(tmp_path / "out.csv", output=tmp_path / "again.zarr")


@pytest.mark.parametrize("text", ["=1", "+1", "-1", "@a", " =1", '"=1'])
def test_no_text_begins_a_formula(text):
    assert as_text(text) == f"'{text}"


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text[:-200],
        lambda text: text[:200],
        lambda text: text.replace('measured\\": false', 'measured\\": true'),
        lambda text: text.replace('"tensor":1', '"tensor":2'),
    ],
)
def test_an_export_that_was_changed_is_refused(awkward, tmp_path, edit):
    export_run(awkward, path := tmp_path / "out.json")
    path.write_text(edit(path.read_text()))
    with pytest.raises(ProfileError, match="cut off or changed"):
        import_trace(path, output=tmp_path / "again.zarr")
    assert list(tmp_path.iterdir()) == [path]


def test_export_loses_nothing(traced, tmp_path):
    (path := tmp_path / "out.csv.gz").write_text("mine")
    with pytest.raises(ProfileError, match="pass --overwrite"):
        export_run(traced, path)
    assert path.read_text() == "mine"
    (tmp_path / "link.json").symlink_to(traced.path / "zarr.json")
    with pytest.raises(ProfileError, match="inside the store"):
        export_run(traced, tmp_path / "link.json", overwrite=True)
    with pytest.raises(UsageError, match="the name chooses the format"):
        export_run(traced, tmp_path / "out.txt")
    with pytest.raises(ProfileError, match="Cannot write"):
        export_run(traced, tmp_path / "missing" / "out.csv")
    export_run(traced, path, overwrite=True)
    assert gzip.decompress(path.read_bytes()).count(b"\n") == len(CALLS) + 1


def test_the_commands(cli, tmp_path):
    (tmp_path / "load\x1b[31m.log").write_text(amd_log(CALLS))
    first = cli("import", "load\x1b[31m.log", "-o", "real.zarr")
    assert "load\\x1b[31m.log (AMD_LOG_LEVEL log): a load onto 1 hip device" in first.text
    assert (
        "is not a gguf-profile store"
        in cli("import", "load\x1b[31m.log", "-o", "load\x1b[31m.log", "--overwrite", status=1).error
    )
    assert cli("export", "real.zarr", "-o", "real.json", "--json").json["operations"] == len(CALLS)
    again = cli("import", "real.json", "-o", "again.zarr", "--json").json
    assert [(device["copies"], device["bytes"]) for device in again["devices"]] == [(22, sum(SIZES) + 128)]
    assert cli("report", "again.zarr").out == first.out


def test_a_real_run_comes_back_marked(cli, model, tmp_path):
    ran = cli("run", model.path, "--devices", 2, "--cache", "warm", "--repeats", 2, "-o", "run.zarr").out
    assert "no GPU measured" in cli("export", "run.zarr", "-o", "run.json").out
    assert import_trace(tmp_path / "run.json", output=tmp_path / "again.zarr").report() + "\n" == ran
    assert "NO GPU WAS MEASURED" in ran
