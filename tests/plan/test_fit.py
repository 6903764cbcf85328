"""Whether a load fits, as `plan` and `run` both decide it."""

import pytest

from gguf_profile import UsageError, plan_model
from gguf_profile.ops import joined
from gguf_profile.plan import Settings
from gguf_profile.plan.fit import READ_INSTEAD, SPLIT_INSTEAD, DeviceDemand, NodeDemand, Ram, fit_load
from gguf_profile.plan.loaders import trace
from gguf_profile.report.model import plan_text
from tests.support import sysroot as made_up


@pytest.mark.parametrize(
    ("options", "split_mode", "fits"),
    [
        ({"device_ids": "0,1", "device_memory": "5M"}, "replicate", [True, True]),
        ({"device_ids": "0,0", "device_memory": "9M"}, "replicate", [True, True]),
        ({"device_ids": "0,0", "device_memory": "5M"}, "layer", [True, True]),
        ({"device_ids": "0,0", "device_memory": "3M"}, "layer", [False, False]),
        ({"device_ids": "2,1,2", "device_memory": "5M", "split_mode": "replicate"}, "replicate", [False, True, False]),
        ({"device_ids": "0,0"}, "replicate", [None, None]),
    ],
)
def test_devices_on_one_gpu_share_its_memory(model, options, split_mode, fits):
    preview = plan_model(model.path, **options)
    assert (preview.settings.split_mode, [device.fits for device in preview.devices]) == (split_mode, fits)
    assert ("2 devices that share it" in plan_text(preview, 1000)) == (False in fits)


def test_plan_has_no_more_devices_than_are_named(model):
    with pytest.raises(UsageError, match="--device-ids names 2"):
        plan_model(model.path, devices=3, device_ids="0,1")


def on_an_apu(available, devices=1, in_ram=True, fixed=False, **options):
    """A model of 100 bytes, which takes 10 more for staging where it is read."""

    def plan(settings):
        each = 100 if settings.replicas else 100 // devices
        demands = [DeviceDemand(number, "the APU", 0, each, 1000, in_ram) for number in range(devices)]
        return None, [NodeDemand(demands, Ram("the host", available, 0 if settings.source == "mmap" else 10, 100))]

    return fit_load(Settings(**options), plan, integrated=True, loader=trace.replaying(joined()) if fixed else None)


@pytest.mark.parametrize(
    ("available", "options", "source", "notes"),
    [
        (200, {}, "mmap", []),
        (199, {}, "buffered", [READ_INSTEAD]),
        (199, {"load_mode": "auto"}, "buffered", [READ_INSTEAD]),
        (150, {"devices": 2}, "buffered", [SPLIT_INSTEAD, READ_INSTEAD]),
        (110, {"pattern": "llama.cpp"}, "buffered", []),
        (50, {"in_ram": False}, "mmap", []),
    ],
)
def test_an_apu_maps_the_model_only_where_ram_holds_it_twice(available, options, source, notes):
    fit = on_an_apu(available, **options)
    assert (fit.refusal, fit.spec.source, fit.notes) == (None, source, notes)


@pytest.mark.parametrize(
    ("available", "options", "words"),
    [
        (199, {"load_mode": "mmap"}, "would thrash. Read the file with -lm none"),
        (199, {"staging": "none"}, "would thrash"),
        (199, {"fixed": True}, "would thrash. Free some RAM"),
        (109, {}, "needs 110 B, and the GPU's memory is RAM, of which the host has 109 B available"),
    ],
)
def test_an_apu_refuses_what_ram_cannot_hold(available, options, words):
    assert words in on_an_apu(available, **options).refusal


def test_run_on_an_apu_reads_a_model_that_ram_cannot_hold_twice(cli, model, standin, sysroot):
    limit = 7 << 20
    version_1 = {"memory/memory.limit_in_bytes": limit, "memory/memory.usage_in_bytes": 0}
    made_up.write(sysroot / "sys/fs/cgroup", {"memory.max": limit, "memory.current": 0} | version_1)
    # The runtime counts the page cache as used, and so finds 1 MiB free.
    env = standin.env(1, integrated=1, memory=16 << 20, used=15 << 20)
    options = ("--chunk-size", "64K", "--cache", "warm", "--repeats", 1, "--no-ceilings", "--json")
    report = cli("run", model.path, *options, env=env).json
    assert (report["complete"], report["config"]["source"]) == (True, "buffered")
    assert READ_INSTEAD in report["notes"]
