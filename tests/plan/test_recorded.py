"""Plans, and runs on the stand-in, against what real loaders were recorded doing."""

import csv
import gzip
import json
import re
import shlex
from pathlib import Path

import pytest

from gguf_profile import plan_model, read_model, synthesize
from gguf_profile.config import load_config
from gguf_profile.plan import Node, preview_load
from gguf_profile.plan.steps.allocators import caching_allocator
from tests.support.commands import SHARED
from tests.support.loads import counted_calls, needs_shared, planned_calls, restore_shared_models
from tests.support.standin import INIT_COPIES

RECORDINGS = [Path(__file__).with_name("recorded") / "llama-cpp-f5e6915.jsonl", *SHARED.glob("llamacpp/calls.jsonl")]
LOADS = [json.loads(line) for path in RECORDINGS for line in path.read_text().splitlines()]


def named(load):
    return f"{load['model']} {load['devices']} {' '.join(load['flags'])}"


def first(model, devices, *flags):
    """A list of the first such load, which is empty for a model of ../shared where that is absent."""
    alike = (load for load in LOADS if load["model"].startswith(model) and load["devices"] == devices)
    return [load for load in alike if set(flags) <= set(load["flags"])][:1]


@pytest.fixture(scope="module")
def models(disk):
    folder = disk / "recorded"
    synthesize(folder / "synth-48MiB.gguf", "48MiB", layers=6)
    return restore_shared_models(folder) if SHARED.is_dir() else folder


@pytest.mark.parametrize("load", LOADS, ids=named)
def test_llama_cpp(models, load):
    settings = load_config(llama_args=shlex.join(load["flags"]))
    preview = preview_load(read_model(models / load["model"]), settings, [None] * load["devices"], Node())
    assert planned_calls(preview) == load["per_device"]


@pytest.mark.parametrize(
    "load", first("synth", 2, "-ot") + first("mistral", 2, "-ot") + first("glm4moe", 2, "--n-cpu-moe"), ids=named
)
def test_llama_cpp_with_its_flags_as_options(cli, models, load):
    planned = cli("plan", models / load["model"], "--pattern", "llama.cpp", "--devices", 2, *load["flags"], "--json")
    assert load["per_device"] == {
        str(plan["device"]): counted_calls(plan["allocs"], plan["memsets"], [copy["bytes"] for copy in plan["copies"]])
        for plan in planned.json["devices"]
    }


@pytest.mark.parametrize(
    "load",
    first("synth", 2, "2,1", "none")
    + first("smollm2", 2, "mmap")
    + first("smol-split", 3, "none")
    + first("smol-split", 2, "dio"),
    ids=named,
)
def test_llama_cpp_as_the_runtime_sees_it(cli, models, standin, load):
    if "dio" in load["flags"] and (models / load["model"]).stat().st_blksize != 4096:
        pytest.skip("recorded with a block of 4,096 bytes")
    options = ("--pattern", "llama.cpp", "--cache", "cold", "--repeats", 1, *load["flags"])
    cli("run", models / load["model"], *options, env=standin.env(load["devices"], discard=1))
    (calls,) = (calls for calls in standin.calls().values() if any(call.function == "hipMalloc" for call in calls))
    seen = {}
    for device in load["per_device"]:
        own = [call for call in calls if call.device == int(device)]
        assert sum(call.function == "hipMemcpyWithStream" for call in own) == INIT_COPIES
        own = own[[call.function for call in own].index("hipFree") :]
        sizes = {name: [call.size for call in own if call.function == name] for name in {call.function for call in own}}
        seen[device] = counted_calls(sizes["hipMalloc"], len(sizes["hipMemsetAsync"]), sizes["hipMemcpyAsync"])
    assert seen == load["per_device"]


@needs_shared
def test_llama_cpp_2023(models):
    with (SHARED / "traces/llamacpp-b1663-2xRX6600M.copies.csv").open() as file:
        recorded = list(csv.DictReader(file))
    preview = plan_model(models / "mistral-7b-q8_0-b1663.gguf", pattern="llama.cpp-2023", devices=2)
    assert sum(len(plan.copies) for plan in preview.devices) == len(recorded) == 515
    for plan in preview.devices:
        copies = plan.copies[["tensor", "offset_in_tensor", "bytes"]].tolist()
        assert [(preview.model.tensors[tensor].name, offset, size) for tensor, offset, size in copies] == [
            (row["tensor"], int(row["offset_in_tensor"]), int(row["bytes"]))
            for row in recorded
            if int(row["device"]) == plan.device
        ]
        assert plan.allocations["bytes"].tolist() == plan.copies["bytes"].tolist()


@needs_shared
def test_pytorch_allocator():
    with gzip.open(SHARED / "traces/pytorch-5proc-hipprof.json.gz") as file:
        events = json.load(file)["traceEvents"]
    for process in "0123":
        calls = sorted(
            (int(event["args"]["BeginNs"]), event["args"]["args"])
            for event in events
            if event.get("pid") == process and event.get("name") in ("hipMalloc", "hipMemcpyWithStream")
        )
        text = "\n".join(call for _, call in calls)
        segments = re.findall(r"hipMalloc\(ptr=(\w+), size=(\d+)", text)[:26]
        copies = re.findall(r"WithStream\(dst=(\w+), src=\w+, sizeBytes=(\d+), kind=1", text)
        assert len(copies) == 207
        sizes, places = caching_allocator(int(size) for _, size in copies)
        assert sizes == [int(size) for _, size in segments]
        assert [int(segments[at][0], 16) + offset for at, offset in places] == [int(to, 16) for to, _ in copies]
