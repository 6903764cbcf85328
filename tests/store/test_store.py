import itertools
import json
import shutil
import sys

import numpy as np
import pytest
import xarray as xr
from zarr.storage import LocalStore

from gguf_profile import ProfileError, open_run
from gguf_profile.output import Output
from gguf_profile.store import Phase, Record, Writer, schema
from tests.support.commands import ROOT
from tests.support.simulated import simulate


def new_writer(path, devices=3):
    header = {"source": "run", "backend": "host"}
    return Writer(Output.choose(path, False, path), header, {"host": ["a"] * devices}, ["memmove"], 2)


def record(device, durations, **facts):
    ops = {"kind": [2] * len(durations), "duration_ns": durations, "start_ns": np.cumsum(durations), "lane": 0}
    return Record(device, {"status": "done", "cache": "warm", "turn": 0} | facts, ops | {"phase": Phase.LOAD})


def test_passes_may_differ_and_padding_spoils_no_statistic(tmp_path):
    writer = new_writer(tmp_path / "a.zarr")
    writer.write_pass(0, [record(0, [5, 7]), record(2, [9])])
    writer.write_pass(0, [record(1, [6], turn=1)])
    writer.write_pass(1, [record(0, [8, 8, 8, 8, 8]), Record(1, {"status": "lost"})])
    data = xr.open_zarr(writer.finish()).load()
    assert data.status.values.tolist() == [["done", "done"], ["done", "lost"], ["done", "not run"]]
    assert (data.duration_ns.min(), data.duration_ns.sum(), data.duration_ns.median()) == (5, 67, 8)
    assert ((data.kind == 0) == data.duration_ns.isnull()).all()
    np.testing.assert_array_equal(data.op_count, [[2, 5], [1, np.nan], [1, np.nan]])
    assert data.bytes.isnull().all()
    assert xr.open_zarr(writer.path, group="summary").bytes.sel(kind="copy").isnull().all()
    assert open_run(writer.path).summary.passes[0].bytes is None


def test_plain_xarray_opens_it_with_no_warning_and_without_this_package(cli, tmp_path):
    script = (
        "import sys; sys.modules['gguf_profile'] = None; import xarray as xr;"
        "print(xr.open_zarr('a.zarr').load().attrs['format_version'], *xr.open_datatree('a.zarr').children)"
    )
    simulate(tmp_path / "a.zarr")
    result = cli("-W", "error", "-c", script, command=[sys.executable])
    assert (result.out, result.err) == ("1 summary\n", "")


@pytest.mark.filterwarnings("error")
def test_a_crash_at_any_write_leaves_whole_passes_alone(tmp_path, monkeypatch):
    writer = new_writer(tmp_path / "a.zarr")
    writer.write_pass(0, [record(device, [1, 2]) for device in range(3)])
    write, numbers = LocalStore.set, itertools.count()
    copies = []

    async def copy_then_write(store, key, value, *more):
        if next(numbers) % 9 == 0 or key == "zarr.json" or key.startswith("status"):
            copies.append(tmp_path / f"crash{len(copies)}.zarr")
            # Temporary files of other writes come and go meanwhile.
            shutil.copytree(writer.path, copies[-1], ignore=shutil.ignore_patterns("*.partial"))
        await write(store, key, value, *more)

    monkeypatch.setattr(LocalStore, "set", copy_then_write)
    writer.write_pass(1, [record(device, [3, 4, 5]) for device in range(3)])
    writer.finish()
    monkeypatch.undo()
    totals = []
    for copy in copies:
        data = xr.open_zarr(copy, chunks=None)
        assert data.attrs["complete"] is False
        assert (data.status == "done").all()
        totals.append((data.sizes["repeat"], int(data.duration_ns.sum())))
    assert len(totals) > 5
    assert set(totals) == {(1, 9), (2, 45)}


def test_store_with_no_pass_yet_reports(tmp_path):
    run = open_run(new_writer(tmp_path / "a.zarr").path)
    assert run.to_dict()["passes"] == []
    assert run.to_dict()["devices"][0]["bytes"] is None
    assert "INCOMPLETE" in run.report()


def test_what_is_no_store_or_a_newer_or_damaged_one(tmp_path):
    def refusal(path):
        with pytest.raises(ProfileError) as caught:
            open_run(path).report()
        return str(caught.value)

    assert "does not exist" in refusal(tmp_path / "absent")
    assert "not a gguf-profile store" in refusal(tmp_path)
    path = simulate(tmp_path / "a.zarr")
    (path / "duration_ns/c.0.0.0").write_bytes(b"cut")
    assert "damaged" in refusal(path)
    (path / "duration_ns/c.0.0.0").unlink()
    assert "damaged" in refusal(path)
    shutil.rmtree(path / "status")
    assert "damaged" in refusal(path)
    root = json.loads((path / "zarr.json").read_text())
    root["attributes"]["format_version"] = 2
    (path / "zarr.json").write_text(json.dumps(root))
    assert "Upgrade" in refusal(path)


def test_every_variable_is_documented():
    page = (ROOT / "docs/store.md").read_text()
    names = schema.OP_VARIABLES | schema.PASS_VARIABLES | schema.DEVICE_VARIABLES | schema.SUMMARY_VARIABLES
    names |= schema.PACE_VARIABLES
    assert [name for name in [*names, *schema.KINDS] if f"`{name}`" not in page] == []
