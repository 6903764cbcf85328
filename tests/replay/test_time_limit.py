"""A limit that is not reached changes nothing, one that is reached holds, and a sample projects the whole load."""

import contextlib
import dataclasses
import time

import numpy as np
import pytest

from gguf_profile import read_model, synthesize
from gguf_profile.analysis.tables.loads import list_passes, sum_up_loads
from gguf_profile.analysis.tables.pass_table import PassTable
from gguf_profile.analysis.tables.projection import projected_seconds
from gguf_profile.devices.host import HostDevice
from gguf_profile.ops import COPIES, Call, joined, rows
from gguf_profile.plan import LOADERS, Node, Settings, Whole, plan_load, resolve
from gguf_profile.replay import Replay, Timings, project_ns
from gguf_profile.storage import page_cache
from gguf_profile.store import Store
from gguf_profile.units import GIB, MIB
from tests.support import slowfs
from tests.support.loads import F32, needs_shared, restore_shared_models, write_model

HOUR_NS = 3600 * 10**9
LOADS = [
    *({"pattern": pattern} for pattern in LOADERS),
    {"pattern": "llama.cpp", "load_mode": "none"},
    {"pattern": "llama.cpp", "chunk_size": 16 * MIB, "staging": "pinned"},
    {"pattern": "pipelined", "chunk_size": 16 * MIB},
    {"pattern": "chunked", "threads": 2},
]


class Link(HostDevice):
    """Notes the size of each copy, and takes as long over it as `bytes_per_s` says."""

    def __init__(self, bytes_per_s=np.inf):
        super().__init__()
        self.sizes, self.bytes_per_s = [], bytes_per_s

    def copy(self, destination, source, size):
        self.sizes.append(size)
        time.sleep(size / self.bytes_per_s)
        super().copy(destination, source, size)

    copy_and_wait = copy_blocking = copy_async = copy


@pytest.fixture(scope="module")
def huge(disk):
    """One tensor of 48 MiB."""
    tensors = {"blk.0.ffn_up.weight": ((4096, 3072), F32)}
    return read_model(write_model(disk / "huge.gguf", tensors, random=True, block_count=1))


@pytest.fixture(scope="module")
def large(disk):
    return synthesize(disk / "projected.gguf", "64MiB")


@contextlib.contextmanager
def replayed(model, load, device, cache, limit_ns):
    plan = plan_load(model, resolve(Settings(**load)), [None], [0], Node())
    device.reserve(plan.allocations(0)["bytes"].tolist(), keep_all=True)
    replay = Replay(model, plan.ops, {0: device})
    try:
        if limit_ns:
            replay.pace(cache)
        replay.run(None, limit_ns)
        yield replay
    finally:
        replay.release()


@needs_shared
@pytest.mark.parametrize("pattern", LOADERS)
def test_a_limit_does_not_change_the_plan(tmp_path, pattern):
    model = read_model(restore_shared_models(tmp_path) / "qwen3moe-30b-q4_k_m.gguf")
    settings = Settings(pattern=pattern, cpu_moe=True)
    plain, limited = (
        plan_load(model, resolve(dataclasses.replace(settings, time_limit=t)), [None], [0]) for t in (None, 3600)
    )
    assert np.array_equal(plain.ops, limited.ops)
    assert (plain.notes, plain.sample) == (limited.notes, limited.sample)
    if pattern.startswith("llama.cpp"):
        populated = limited.ops["bytes"][limited.ops["call"] == Call.POPULATE].sum()
        assert populated == limited.whole.file_bytes == model.files[0].bytes > 17 * GIB


@pytest.mark.parametrize("load", LOADS, ids=str)
def test_a_limit_that_is_not_reached_changes_no_call(huge, load):
    found = []
    for limit_ns in (None, HOUR_NS):
        with replayed(huge, load, device := Link(), "cold", limit_ns) as replay:
            assert replay.all_done
            found.append((sorted(replay.timings().ops.tolist()), sorted(device.sizes)))
    assert found[0] == found[1]


@pytest.mark.parametrize("load", LOADS, ids=str)
def test_a_limit_holds_within_one_tensor_on_slow_storage(huge, slow_storage, load):
    """The storage would take 2.5 s. What it has served tells when the pass stopped, however busy the machine is."""
    remote = read_model(slow_storage(huge.path, slowfs.Profile(100, 20)))
    page_cache.evict(remote)
    before = slowfs.served(remote.path.parent)[1]
    with replayed(remote, load, Link(), "cold", 10**8) as replay:
        assert slowfs.served(remote.path.parent)[1] - before < 10 * MIB
        assert not replay.all_done
        replay.verify()
        ops = replay.timings().ops
        assert 0 < replay.verified_bytes == replay.bytes_done == ops["bytes"][COPIES[ops["call"]]].sum()


def test_a_limit_holds_within_one_copy_on_a_slow_link(huge):
    huge.path.read_bytes()
    with replayed(huge, {"pattern": "llama.cpp"}, Link(100e6), "warm", 10**8) as replay:
        assert 0 < replay.bytes_done <= 12 * MIB


def timed(*calls):
    """One lane's operations, each a call, its MiB and its milliseconds."""
    durations = np.array([ms * 10**6 for *_, ms in calls])
    ops = joined(*(rows(call, 1, bytes=size * MIB, device=0) for call, size, _ in calls))
    return Timings(ops, durations.cumsum() - durations, durations, np.full(len(ops), np.nan))


@pytest.mark.parametrize(
    ("calls", "whole", "milliseconds"),
    [
        ([(Call.PIN, 1, 500), (Call.ALLOCATE, 10, 40), (Call.COPY, 10, 7)], Whole({0: 100 * MIB}, 0, 0, True), 610),
        ([(Call.OPEN, 0, 5), (Call.ALLOCATE, 10, 40), (Call.COPY, 10, 7)], Whole({0: 100 * MIB}, 0), 475),
        ([(Call.POPULATE, 20, 30), (Call.COPY, 10, 7)], Whole({0: 100 * MIB}, 2000 * MIB), 3070),
        ([(Call.POPULATE, 20, 30), (Call.COPY, 1, 7)], Whole({0: 100 * MIB}, 2000 * MIB), 3007),
        ([(Call.READ, 10, 10), (Call.COPY, 10, 7)], Whole({0: 100 * MIB}, 1000 * MIB, 900 * MIB), 1070),
    ],
    ids=["fixed costs", "an allocation for each tensor", "populating", "only populating", "host tensors"],
)
def test_projection(calls, whole, milliseconds):
    assert project_ns(timed(*calls), whole) == pytest.approx(milliseconds * 1e6)


def test_a_run_projects_the_storage_and_the_link(cli, large, slow_storage, standin):
    """The cold pass ends in populating, so the copies' rate comes from the warm one."""
    remote = slow_storage(large.path, slowfs.Profile(100, 40))
    env = standin.env(1, faults="rate hipMemcpyAsync 0 0 40")
    load = ("--pattern", "llama.cpp", "--time-limit", "600ms", "--repeats", 1)
    report = cli("run", remote, *load, "--json", env=env).json
    assert report["sample"]
    cells = PassTable([Store(cli.folder / report["stores"][0])])
    cold, warm = (projected_seconds(cells, load) for load in sum_up_loads(cells, list_passes(cells)))
    # Neither can be faster than what was planted. A busy machine makes both slower.
    link_seconds, storage_seconds = cells.of_devices("whole_bytes")[0] / 40e6, large.files[0].bytes / 40e6
    assert link_seconds <= warm < 3 * link_seconds
    assert 0.8 * storage_seconds <= cold - link_seconds < 5 * storage_seconds
