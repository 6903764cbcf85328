"""Stores that earlier releases wrote. released/make.sh makes them."""

import csv
import subprocess
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import gguf_profile
from gguf_profile.store import Store, schema

ARCHIVES = sorted((Path(__file__).parent / "released").glob("*.tar.xz"))
KINDS = ("import", "run", "tuning", "unfinished")


def test_the_first_release_has_a_store_of_each_kind():
    assert {f"0.1.0-{kind}.tar.xz" for kind in KINDS} <= {archive.name for archive in ARCHIVES}


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda archive: archive.name)
def test_opens_whole_reports_and_exports(archive, tmp_path):
    subprocess.run(["tar", "-xJf", archive, "--no-same-owner", "-C", tmp_path], check=True)
    (path,) = tmp_path.iterdir()
    plain, store = xr.open_zarr(path, chunks=None).load(), Store(path)
    assert set(plain.data_vars) <= set(schema.LAYOUT)
    for name, values in zip(schema.LAYOUT, store.read_many(list(schema.LAYOUT), ...), strict=True):
        if name in plain:
            np.testing.assert_array_equal(values, plain[name].values)

    run = gguf_profile.open_run(path)
    summary, text = run.to_dict(), run.report()
    assert run.complete == summary["complete"] == ("INCOMPLETE" not in text) == (path.stem != "unfinished")
    assert "model.gguf" in text
    assert len(summary["devices"]) == plain.sizes["device"]
    if path.stem == "tuning":
        assert summary["tuning"]["results"]
    else:
        assert summary["passes"][0]["seconds"] == pytest.approx(plain.load_ns.values[:, 0].max() / 1e9, rel=0.02)
    assert bool(summary["ceilings"]) == (path.stem == "run")
    assert "model.gguf" in run.write_html(tmp_path / "report.html").read_text()

    gguf_profile.export_run(run, tmp_path / "ops.csv")
    with (tmp_path / "ops.csv").open() as table:
        assert len(list(csv.DictReader(table))) == plain.op_count.sum() > 0
    assert gguf_profile.export_run(run, tmp_path / "ops.json").operations == plain.op_count.sum()
    # A tuning run has many passes, and writing each again takes a while.
    if path.stem != "tuning":
        again = gguf_profile.import_trace(tmp_path / "ops.json", output=tmp_path / "again.zarr")
        assert again.to_dict()["passes"] == summary["passes"]
