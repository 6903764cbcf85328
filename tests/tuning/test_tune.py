import signal
import time
import tomllib
from dataclasses import asdict

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import gguf_profile
from gguf_profile.ops import Kind
from gguf_profile.output import Output
from gguf_profile.store import Phase, Record, Writer
from gguf_profile.tuning.search import Knobs, search

DEFAULT = Knobs("chunked")


class Landscape:
    """Times that rise on each side of a best chunk size and number of threads."""

    def __init__(self, source, chunk_size, threads, noise=0.0, seed=0, trials=1000):
        self.best = Knobs("pipelined", source=source, chunk_size=chunk_size, threads=threads)
        self.noise, self.random, self.left, self.tried = noise, np.random.default_rng(seed), trials, []

    def cost(self, knobs):
        off = abs(np.log2((knobs.chunk_size or 3 << 20) / self.best.chunk_size)) + abs(
            np.log2((knobs.threads or 3) / self.best.threads)
        )
        return (
            (1 + 0.15 * off)
            * (1 if (knobs.source, knobs.staging) == (self.best.source, None) else 1.6)
            * (2 if knobs == DEFAULT else 1)
        )

    def trial(self, knobs):
        self.left -= 1
        self.tried.append(knobs)
        return None if knobs.staging == "none" else self.cost(knobs) * (1 + self.random.exponential(self.noise))

    def has_time(self):
        return self.left > 0


@given(
    st.sampled_from(["buffered", "direct", "mmap"]),
    st.sampled_from([1 << 18, 1 << 20, 1 << 23]),
    st.sampled_from([1, 4, 16]),
    st.integers(0, 100),
)
def test_search_finds_the_best_in_a_fraction_of_the_grid(source, chunk_size, threads, seed):
    bench = Landscape(source, chunk_size, threads, noise=0.01, seed=seed)
    assert bench.cost(search(bench, DEFAULT, cpus=2, numa=True)) == bench.cost(bench.best)
    assert len(bench.tried) < 50


def test_losers_are_dropped_after_one_trial_and_close_calls_get_more():
    bench = Landscape("direct", 1 << 20, 4)
    search(bench, DEFAULT, cpus=2, numa=True)
    assert (bench.tried.count(DEFAULT), bench.tried.count(bench.best)) == (1, 5)


def test_search_stops_when_time_is_up():
    bench = Landscape("direct", 1 << 20, 4, trials=3)
    assert search(bench, DEFAULT, cpus=2, numa=True) in bench.tried
    assert len(bench.tried) == 3


@pytest.mark.quiet
def test_tune_confirms_a_winner_ranks_llamas_flags_and_writes_a_config(cli, model, standin):
    # The default's call is slow, and so is llama.cpp's wait after each tensor under -lm mmap.
    env = standin.env(1, faults="delay hipMemcpyWithStream 0 0 4000; delay hipStreamSynchronize 0 0 2000")
    result = cli("tune", model.path, "--budget", "45s", "--cache", "warm", "-o", "t.zarr", "-ngl", 99, env=env)
    assert "confirmed on whole passes" in result.text
    assert "NO GPU WAS MEASURED" in result.out
    (found,) = cli("report", "t.zarr", "--json").json["tuning"]["results"]
    assert (found["confirmed"], found["winner"]["knobs"]["pattern"]) == (True, "pipelined")
    ranked = [(one["knobs"]["load_mode"], "environment" in one["knobs"]) for one in found["llama_cpp"]]
    assert sorted(ranked) == [("dio", False), ("mmap", False), ("mmap", True), ("none", False)]

    data, trials = (xr.open_zarr(cli.folder / "t.zarr", group=group).load() for group in (None, "trials"))
    assert set(data.trial.values.ravel()) == set(range(trials.sizes["trial_row"]))
    order = [trial for trial in data.trial[0].values if trials.stage[int(trial)] == "confirm"]
    assert {tuple(sorted(order[at : at + 2])) for at in range(0, len(order), 2)} == {
        tuple(sorted((found["winner"]["trial"], found["default"]["trial"])))
    }

    written = tomllib.loads((cli.folder / "t.warm.toml").read_text())
    assert (written["pattern"], written["gpu_layers"]) == ("pipelined", 99)
    assert cli("run", model.path, "--config", "t.warm.toml", "--verify", "--json", env=env).json["complete"]


def test_whole_passes_that_do_not_fit_leave_the_winner_unconfirmed(cli, sparse_model, standin):
    env = standin.env(
        1, discard=1, memory=1 << 40, faults="rate hipMemcpyWithStream 0 0 300; rate hipMemcpyAsync 0 0 2000"
    )
    begun = time.monotonic()
    result = cli("tune", sparse_model(200 << 30, tensors=20_000), "--budget", "15s", "--cache", "cold", env=env)
    # One whole pass would take minutes. benchmarks/ holds the budget to the second.
    assert time.monotonic() - begun < 60
    assert "UNCONFIRMED" in result.out
    assert "UNCONFIRMED" in next(cli.folder.glob("*.cold.toml")).read_text()


def test_interrupt_keeps_the_trials(cli, model):
    tuning = cli.start("tune", model.path, "-o", "t.zarr")
    tuning.wait_for("Searching")
    while not (cli.folder / "t.zarr/status/c.0.1").exists():
        time.sleep(0.05)
    tuning.process.send_signal(signal.SIGINT)
    assert "SIGINT" in tuning.finish(1).error
    assert xr.open_zarr(cli.folder / "t.zarr", group="trials").sizes["trial_row"] >= 2


def test_wrong_usage(cli, model):
    assert "5s or more" in cli("tune", model.path, "--budget", "1s", status=2).error
    (cli.folder / "t.warm.toml").write_text("# mine")
    assert "t.warm.toml exists" in cli("tune", model.path, "-o", "t.zarr", "--overwrite", status=1).error
    with pytest.raises(gguf_profile.UsageError, match="takes no threads"):
        gguf_profile.tune(model.path, threads=2)


def test_a_sample_is_charged_its_share_of_the_hosts_tensors(tmp_path):
    """Both modes copy a tenth of the model in 1 s. One then reads the host's tensors, all of them, for 5 s."""
    header = {"source": "tune", "backend": "host", "model": {"tensor_bytes": 10**10}}
    header["tuning"] = {"winners": {"cold": {"winner": 0, "default": 0, "whole": False}}, "options": {}}
    path = tmp_path / "t.zarr"
    writer = Writer(Output.choose(path, False, path), header, {"host": ["a"]}, ["call"], 2)
    for trial, host_ns in enumerate((0, 5e9)):
        ops = {"kind": [Kind.COPY, Kind.READ], "start_ns": [0, 1e9], "duration_ns": [1e9, host_ns], "bytes": 10**9}
        facts = {"status": "done", "cache": "cold", "trial": trial, "file_bytes": 10**9}
        writer.write_pass(trial, [Record(0, facts, ops | {"phase": Phase.LOAD, "lane": 0})])
    columns = {name: [value] * 2 for name, value in asdict(Knobs("llama.cpp")).items()}
    writer.write_table("trials", "trial_row", columns | {"stage": ["llama.cpp"] * 2, "cache": ["cold"] * 2})
    (result,) = gguf_profile.open_run(writer.finish()).summary.tuning.results
    assert result.llama_cpp[1].speedup == pytest.approx(10 / 15)
