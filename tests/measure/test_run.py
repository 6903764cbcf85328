"""The main job on the host back end, through the command."""

import contextlib
import os
import re
import signal
import ssl
import subprocess
import sys
import urllib.request

import numpy as np
import psutil
import pytest
import xarray as xr

import gguf_profile
from tests.support.commands import COMMAND, ROOT, Cli


@pytest.fixture(scope="module")
def eight(model, tmp_path_factory):
    env = {"HSA_XNACK": "1", "HF_TOKEN": "hush", "GPU_API_KEY": "hush", "COLUMNS": "100"}
    cli = Cli(tmp_path_factory.mktemp("eight"), env, fork=True)
    result = cli("run", model.path, "--backend", "host", "--devices", 8, "--verify", "--chunk-size", "64 kb")
    (store,) = cli.folder.glob("*.zarr")
    return cli, result, store


def test_report_fits_a_screen_and_says_what_was_timed(eight):
    cli, result, store = eight
    lines = result.out.splitlines()
    assert len(lines) <= 42
    assert max(map(len, lines)) <= 100
    assert max(map(len, cli("report", store, env={"COLUMNS": "80"}).out.splitlines())) <= 80
    assert "NO GPU WAS MEASURED" in result.out
    assert re.search(r"^cold +n=1 ", result.out, re.M)
    assert re.search(r"^warm +n=3 +\S+ \S+ \(.+–.+\)", result.out, re.M)
    assert len(re.findall(r"^[0-7] ", result.out, re.M)) == 8
    for words in ("pattern chunked", "KV cache", "Every byte read back equal"):
        assert words in result.text


def test_log_lines_are_timestamped_and_end_with_the_outcome(eight):
    _, result, store = eight
    lines = result.err.splitlines()
    assert all(re.match(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d", line) for line in lines)
    assert re.findall(r"\[(\d)/4\] (\w+)", result.err) == [("1", "cold"), ("2", "warm"), ("3", "warm"), ("4", "warm")]
    assert "http://127.0.0.1:" in lines[0]
    assert re.search(r"will read (15\.9\d|16) MiB", lines[1])
    assert lines[-1].endswith(f"Done, no GPU measured. Stored in {store}")


def test_json_agrees_with_plain_xarray(eight, model):
    cli, _, store = eight
    report, data = cli("report", store, "--json").json, xr.open_zarr(store).load()
    assert (report["backend"], report["complete"], report["gpu_measured"]) == ("host", True, False)
    ends = (data.start_ns + data.duration_ns).max(("device", "op")) / 1e9
    assert [one["seconds"] for one in report["passes"]] == pytest.approx(ends.values)
    assert {one["bytes"] for one in report["passes"]} == {8 * model.tensor_bytes}
    assert {one["file_bytes"] for one in report["passes"]} == {model.tensor_bytes}

    warm = data.duration_ns.where(data.kind == 2).isel(repeat=slice(1, None)) / 1e9
    assert [row["copy_seconds"] for row in report["devices"]] == pytest.approx(warm.sum("op").median("repeat").values)
    assert {row["copies"] for row in report["devices"]} == {sum(-(-t.bytes // 65536) for t in model.tensors)}
    (row,) = [row for row in report["operations"] if (row["cache"], row["kind"]) == ("warm", "copy")]
    assert row["count"] == warm.count()
    for name, figure in (("min", "min"), ("median", "median"), ("mean", "mean"), ("max", "max"), ("total", "sum")):
        assert row[f"{name}_seconds"] == pytest.approx(float(getattr(warm, figure)()))
    gaps = (data.start_ns - (data.start_ns + data.duration_ns).shift(op=1, fill_value=0)).isel(repeat=0)
    (between,) = [row for row in report["operations"] if (row["cache"], row["kind"]) == ("cold", "between")]
    assert between["total_seconds"] == pytest.approx(float(gaps.sum()) / 1e9)
    for cache in ("cold", "warm"):
        assert sum(row["share"] for row in report["operations"] if row["cache"] == cache) == pytest.approx(1)


def test_each_device_has_a_process_and_the_store_keeps_no_secret(eight):
    data = xr.open_zarr(eight[2])
    assert len(set(data.pid.values)) == 8
    (variables,) = data.attrs["environment"].values()
    assert variables["HSA_XNACK"] == "1"
    assert "hush" not in (eight[2] / "zarr.json").read_text()
    assert data.init_ns.isnull().all()
    assert data.device_duration_ns.isnull().all()


def test_options_override_the_file_and_the_store_records_the_result(cli, model):
    (cli.folder / "run.toml").write_text('chunk-size = "1M"\nrepeats = 5\ncache = "warm"\nverify = true\n')
    report = cli("run", model.path, "--config", "run.toml", "--repeats", 2, "--no-verify", "--json").json
    wanted = {"chunk_size": 1 << 20, "repeats": 2, "cache": "warm", "verify": False, "schedule": "together"}
    assert wanted.items() <= xr.open_zarr(report["stores"][0]).attrs["config"].items()
    assert [one["cache"] for one in report["passes"]] == ["warm", "warm"]
    assert len(report["devices"]) == 1


def test_max_bytes_is_a_sample_everywhere(cli, model):
    result = cli("run", model.path, "--max-bytes", "1MiB", "--verify", "-o", "run.zarr")
    assert "SAMPLE" in result.out
    assert "a sample" in result.err.splitlines()[-1]
    report = cli("report", "run.zarr", "--json").json
    assert report["sample"]
    assert [(one["cache"], one["bytes"]) for one in report["passes"]] == [("cold", 1 << 20)] + [("warm", 1 << 20)] * 3


def test_hold_keeps_a_dashboard_up_and_everything_is_on_loopback_with_tls(cli, model):
    run = cli.start("run", model.path, "--devices", 2, "--hold", "--repeats", 1)
    run.wait_for("until Ctrl-C")
    url = re.search(r"http://\S+", run.err)[0]
    with urllib.request.urlopen(url, timeout=30) as page:
        assert b"Dask" in page.read()
    sockets = [one for process in run.family() for one in process.net_connections("inet")]
    assert {one.laddr.ip for one in sockets} == {"127.0.0.1"}

    context = ssl.create_default_context()
    context.check_hostname = False
    protocols = []
    for one in (one for one in sockets if one.status == psutil.CONN_LISTEN):
        with pytest.raises(OSError) as refused:
            urllib.request.urlopen(f"https://127.0.0.1:{one.laddr.port}", timeout=0.5, context=context)
        protocols.append("tls" if "CERTIFICATE_VERIFY_FAILED" in str(refused.value) else "http")
    assert protocols.count("tls") == 3  # the scheduler and both workers
    run.process.send_signal(signal.SIGINT)
    assert "Done" in run.finish().err.splitlines()[-1]


def test_a_terminal_gets_a_bar_with_rate_and_time_left(cli, model, standin):
    ours, theirs = os.openpty()
    env = os.environ | cli.env | standin.env(1, faults="delay hipMemcpyWithStream 0 0 80000") | {"TERM": "xterm"}
    arguments = ["run", model.path, "--cache", "cold", "--repeats", "1"]
    with subprocess.Popen([*COMMAND, *arguments], cwd=cli.folder, env=env, stdout=theirs, stderr=theirs) as run:
        os.close(theirs)
        screen = b""
        with contextlib.suppress(OSError):
            while True:
                screen += os.read(ours, 65536)
    os.close(ours)
    assert run.returncode == 0
    assert re.search(r"\[1/1\] cold .*━.* GB/s, \d+ s left", screen.decode())
    assert not re.search(r"\d\d:\d\d:\d\d", screen.decode())


def test_names_stay_text(cli, model, disk):
    odd = disk / "[red]\x1b[2J\udcff.gguf"
    os.link(model.path, odd)
    result = cli("run", odd, "--repeats", 1)
    assert "[red]\\x1b[2J" in result.out
    assert "\x1b" not in result.out + result.err


@pytest.mark.parametrize("arguments", [["--help"], ["run", "--help"], ["inspect", "MODEL"], ["plan", "MODEL"]])
def test_light_commands_import_neither_dask_nor_zarr(cli, model, arguments):
    words = [model.path if word == "MODEL" else word for word in arguments]
    imports = cli(*words, env={"PYTHONPROFILEIMPORTTIME": "1"}).err
    packages = {line.rpartition("|")[2].strip().partition(".")[0] for line in imports.splitlines()}
    assert "click" in packages
    assert not packages & {"dask", "distributed", "zarr", "xarray", "bokeh", "scipy"}


def test_api_runs_twice_in_one_process_and_leaves_it_as_it_was(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = dict(os.environ), signal.getsignal(signal.SIGINT), os.sched_getaffinity(0), psutil.Process().children()
    runs = [gguf_profile.profile(model.path, 2, backend="host", chunk_size=size, repeats=1) for size in ("1M", 4096)]
    assert before == (
        dict(os.environ),
        signal.getsignal(signal.SIGINT),
        os.sched_getaffinity(0),
        psutil.Process().children(),
    )
    assert runs[0].path != runs[1].path
    again = gguf_profile.open_run(runs[1].path)
    assert again.to_dict() == runs[1].to_dict()
    assert again.dataset().bytes.where(again.dataset().kind == 2).max() == 4096
    assert list(again.dataset("tensors").name.values) == [tensor.name for tensor in model.tensors]
    with pytest.raises(gguf_profile.UsageError, match="Did you mean repeats"):
        gguf_profile.profile(model.path, repeat=2)


def test_solo_gives_each_device_a_cold_pass_of_its_own(cli, model):
    result = cli("run", model.path, "--devices", 3, "--schedule", "solo", "--repeats", 2, "-o", "solo.zarr")
    data = xr.open_zarr(cli.folder / "solo.zarr")
    assert data.cache.values.tolist() == [["cold", "warm", "warm"]] * 3
    assert np.array_equal(data.turn, [[0] * 3, [1] * 3, [2] * 3])
    assert "Slowest device alone" in result.out
    assert "[9/9]" in result.err


def test_workflow_script(cli, model):
    result = cli(model.path, "--devices", 2, command=[sys.executable, ROOT / "workflows/contention.py"])
    assert re.search(r"device 1: .* alone, .* together", result.out)


def test_every_example_configuration_runs(cli, model):
    for path in sorted((ROOT / "configs").glob("*.toml")):
        assert cli("plan", model.path, "--config", path, "--json").json["devices"]
    assert cli("run", model.path, "--config", ROOT / "configs/quick.toml", "--json").json["complete"]
