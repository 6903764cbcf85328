"""`run --like`: an imported load, replayed."""

import pytest

import gguf_profile
from tests.support.commands import SHARED
from tests.support.standin import INIT_COPIES
from tests.support.traces import FORMATS, Script, llama_session

ONCE = ("--cache", "warm", "--repeats", 1)
SIZES = [4096, 300_000, 70_000, 1 << 20, 512]


def imported(tmp_path, calls, form="log 7", **options):
    (tmp_path / "trace").write_bytes(FORMATS[form](calls))
    return gguf_profile.import_trace(tmp_path / "trace", output=tmp_path / "trace.zarr", **options)


def load_of(run):
    """By device: each allocation and upload of the load."""
    data = run.dataset().isel(repeat=-1).load()
    own = data.kind.isin([1, 2]) & (data.phase == 2)
    return [
        list(zip(data.kind[d][own[d]].values.tolist(), data.bytes[d][own[d]].values.tolist(), strict=True))
        for d in range(data.sizes["device"])
    ]


@pytest.mark.parametrize("with_model", [False, True])
def test_replay_makes_the_traces_calls_and_compares_with_it(cli, standin, model, tmp_path, with_model):
    trace = imported(tmp_path, llama_session(SIZES, 3))
    source = [model.path] if with_model else []
    result = cli("run", *source, "--like", trace.path, "--verify", "-o", "replay.zarr", env=standin.env(2))
    replay = gguf_profile.open_run(tmp_path / "replay.zarr")
    assert load_of(replay) == load_of(trace)
    assert all(one.verified for one in replay.summary.passes)
    assert [load.cache for load in replay.summary.loads] == ["cold", "warm"][not with_model :]
    assert ("Generated data" in result.out) != with_model
    assert "replay of an imported trace" in result.text

    changes = {one["cache"]: one for one in cli("compare", trace.path, replay.path, "--json").json["changes"]}
    assert changes["warm"]["base"] == pytest.approx(trace.summary.loads[0].seconds.median)
    assert changes["warm, in uploads"]["new"] < changes["warm"]["new"]


def test_trace_of_more_gpus_than_there_are(cli, standin, tmp_path):
    script = Script()
    for gpu in (0, 1):
        script.select(gpu)
        script.upload(script.malloc(1 << 20), 1 << 20)
    like = ("run", "--like", imported(tmp_path, script.calls).path)
    assert "--device-ids 0,0" in cli(*like, env=standin.env(1), status=1).error
    cli(*like, "--device-ids", "0,0", "--schedule", "solo", "--repeats", 2, "-o", "solo.zarr", env=standin.env(1))
    assert {change.new_n for change in gguf_profile.compare(like[2], tmp_path / "solo.zarr").changes} == {2}


def test_what_cannot_be_replayed(cli, model, tmp_path):
    trace = imported(tmp_path, llama_session(SIZES, 3)).path
    assert "Name a model" in cli("run", status=2).error
    assert "--chunk-size has no effect" in cli("run", "--like", trace, "--chunk-size", "1M", status=2).error
    assert "no cold pass" in cli("run", "--like", trace, "--cache", "cold", status=2).error
    assert "is the trace to replay" in cli("run", "--like", trace, "-o", trace, "--overwrite", status=2).error
    assert "one GPU for each" in cli("run", "--like", trace, "--device-ids", "0,0,0", status=2).error
    cli("run", model.path, *ONCE, "-o", "run.zarr")
    assert "not an imported trace" in cli("run", "--like", "run.zarr", status=1).error


@pytest.mark.skipif(not SHARED.exists(), reason="no shared data")
def test_five_processes_on_one_gpu(cli, standin, tmp_path):
    trace = gguf_profile.import_trace(SHARED / "traces/pytorch-5proc-hipprof.json.gz", output=tmp_path / "trace.zarr")
    report = cli("run", "--like", trace.path, *ONCE, "--json", env=standin.env(2, discard=1)).json
    assert [one["bytes"] for one in report["devices"]] == [one.bytes for one in trace.summary.traced]
    uploading = [
        calls for calls in standin.calls().values() if sum("Memcpy" in c.function for c in calls) > INIT_COPIES
    ]
    assert len(uploading) == 5
    assert {call.device for calls in uploading for call in calls} == {0}
