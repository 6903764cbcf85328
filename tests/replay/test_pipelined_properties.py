"""What holds for the plans of every team of workers, and for their replay side by side."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from gguf_profile import read_model
from gguf_profile.ops import Call, file_ranges, merge_ranges, range_bytes
from gguf_profile.plan import Node, Settings, plan_load, resolve
from gguf_profile.replay import Replay, Team, direct_block_bytes, shared_ring
from gguf_profile.units import GIB, MIB
from tests.support.loads import write_shards
from tests.support.properties import TENSORS, LateDevice
from tests.support.sparse import write_sparse

KNOBS = st.builds(
    Settings,
    pattern=st.just("pipelined"),
    source=st.sampled_from(["mmap", "buffered", "direct"]),
    staging=st.sampled_from(["pinned", "pinned", "heap"]),
    chunk_size=st.integers(3000, 100_000),
    threads=st.integers(1, 3),
    max_bytes=st.sampled_from([None, None, 50_000]),
)


def team_plans(disk, tensors, shards, knobs, count):
    model = read_model(write_shards(disk / "team", tensors, shards, random=True, block_count=5)[0])
    node = Node(block_bytes=direct_block_bytes(model))
    return model, [plan_load(model, resolve(knobs), [None] * count, [device], node) for device in range(count)]


@settings(max_examples=100)
@given(TENSORS, st.integers(1, 3), KNOBS, st.integers(1, 4))
def test_a_team_reads_each_byte_once_and_meets_in_step(disk, tensors, shards, knobs, count):
    model, plans = team_plans(disk, tensors, shards, knobs, count)
    reads = np.concatenate([plan.ops[np.isin(plan.ops["call"], (Call.READ, Call.STAGE))] for plan in plans])
    begins = (reads["file"].astype(np.int64) << 40) + reads["file_offset"]
    read = merge_ranges([np.column_stack([begins, begins + reads["bytes"]])])
    assert range_bytes(read) == reads["bytes"].sum()
    assert reads["bytes"].max() < knobs.chunk_size + 4096
    for plan in plans:
        assert np.array_equal(file_ranges(model, plan.ops), file_ranges(model, plans[0].copies(0)))
        assert np.array_equal(*(one.ops["lane"][one.ops["call"] == Call.MEET] for one in (plan, plans[0])))
        assert (
            plan.staging_bytes == plan.ops["bytes"][plan.ops["call"] == Call.MAP_RING].sum() <= knobs.threads * 2 * MIB
        )


@settings(max_examples=50)
@given(TENSORS, st.integers(1, 3), KNOBS, st.integers(2, 4), st.sampled_from([None, None, 1, 3_000_000]))
def test_a_team_delivers_the_same_bytes_to_each_device_wherever_it_stops(disk, tensors, shards, knobs, count, limit_ns):
    """A slot that was read into again before its copies were waited for would show as wrong bytes."""
    model, plans = team_plans(disk, tensors, shards, knobs, count)
    with contextlib.ExitStack() as stack:
        ring, replays = stack.enter_context(shared_ring(count * plans[0].staging_bytes)), []
        for number, plan in enumerate(plans):
            device, team = LateDevice(), stack.enter_context(contextlib.closing(Team(ring, number, count)))
            device.reserve(plan.allocations(number)["bytes"].tolist(), keep_all=True)
            replays.append(Replay(model, plan.ops, {number: device}, team))
            stack.callback(replays[-1].release)
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(lambda replay: replay.run(None, limit_ns), replays))
        for replay in replays:
            replay.verify()
            assert replay.verified_bytes == replay.bytes_done == replays[0].bytes_done > 0
            assert limit_ns or replay.bytes_done == min(model.tensor_bytes, knobs.max_bytes or model.tensor_bytes)


@given(TENSORS, KNOBS, st.lists(st.integers(0, 300_000), min_size=2, max_size=8, unique=True))
def test_a_plan_within_ranges_copies_just_those_bytes(disk, tensors, knobs, edges):
    model, (whole,) = team_plans(disk, tensors, 2, knobs, 1)
    ranges = np.sort(edges[: len(edges) // 2 * 2]).reshape(-1, 2)
    copies = plan_load(model, resolve(knobs), [None], [0], Node(), ranges).copies(0)

    def covered(spans):
        return {byte for begin, end in spans.tolist() for byte in range(begin, end)}

    expected = covered(file_ranges(model, whole.ops)) & covered(ranges)
    assert covered(file_ranges(model, copies)) == expected
    assert copies["bytes"].sum() == len(expected)
    for op in copies:
        assert op["file_offset"] == model.tensors[op["tensor"]].offset + op["offset_in_tensor"]


def test_staging_is_bounded_whatever_the_model_and_the_machine(tmp_path):
    for size in (GIB, 200 * GIB):
        model = read_model(write_sparse(tmp_path / f"{size}.gguf", size))
        for source, node, expected in (
            ("direct", Node(cpus=2, cpu_copies=True), 32 * MIB if size == GIB else 128 * MIB),
            ("buffered", Node(cpus=256), 128 * MIB),
            ("direct", Node(cpus=256), 128 * MIB),
        ):
            knobs = Settings(pattern="pipelined", source=source)
            assert plan_load(model, resolve(knobs), [None], [0], node).staging_bytes == expected
