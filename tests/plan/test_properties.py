"""What holds for every plan, and for its replay however early it stops."""

from collections import defaultdict

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from gguf_profile import read_model
from gguf_profile.ops import COPIES, Call
from gguf_profile.plan import LOADERS, Node, Settings, plan_load, resolve
from gguf_profile.replay import Replay, direct_block_bytes
from tests.support.loads import write_shards
from tests.support.properties import TENSORS, LateDevice


@st.composite
def loads(draw):
    count, split = draw(st.integers(1, 4)), draw(st.sampled_from(["replicate", "layer", "row", "none"]))
    knobs = {
        "pattern": st.sampled_from(list(LOADERS)),
        "load_mode": st.sampled_from([None, "mmap", "none", "dio"]),
        "chunk_size": st.none() | st.integers(3000, 100_000),
        "staging": st.sampled_from([None, None, "heap", "pinned"]),
        "threads": st.sampled_from([None, None, 2, 5]),
        "schedule": st.just("solo"),
        "max_bytes": st.sampled_from([None, None, 1, 50_000]),
        "time_limit": st.sampled_from([None, None, 60]),
    }
    if split != "replicate":
        knobs |= {
            "gpu_layers": st.none() | st.integers(0, 7),
            "tensor_split": st.none() | st.lists(st.integers(0, 5), min_size=1, max_size=count).map(tuple),
            "main_gpu": st.integers(0, count - 1),
            "cpu_moe": st.booleans(),
            "override_tensor": st.sampled_from([None, (f"blk.1=ROCm{count - 1}", "attn=CPU")]),
        }
    threads = draw(st.sampled_from([[range(count)], [[device] for device in range(count)]]))
    return Settings(split_mode=split, **draw(st.fixed_dictionaries(knobs))), count, threads


def planned(disk, tensors, shards, load):
    model = read_model(write_shards(disk / "property", tensors, shards, random=True, block_count=5)[0])
    knobs, count, threads = load
    return model, [plan_load(model, resolve(knobs), [None] * count, devices, Node()) for devices in threads]


def assert_disjoint(spans, size):
    edges = [edge for span in sorted(spans) for edge in span]
    assert [0, *edges, size] == sorted([0, *edges, size])


@settings(max_examples=250)
@given(TENSORS, st.integers(1, 3), loads())
def test_each_placed_byte_is_copied_once_within_its_allocation(disk, tensors, shards, load):
    model, plans = planned(disk, tensors, shards, load)
    knobs, count, _ = load
    copied = defaultdict(lambda: defaultdict(list))
    for plan in plans:
        sizes, written = defaultdict(list), defaultdict(list)
        for op in plan.ops:
            device, at, size = int(op["device"]), int(op["device_offset"]), int(op["bytes"])
            assert device in plan.devices
            if op["call"] == Call.ALLOCATE:
                assert op["allocation"] == len(sizes[device])
                sizes[device].append(size)
            elif COPIES[op["call"]] or op["call"] in (Call.FILL_AND_WAIT, Call.FILL_BLOCKING):
                assert 0 <= op["allocation"] < len(sizes[device])
                written[device, op["allocation"]].append((at, at + size))
            if COPIES[op["call"]]:
                tensor, within = model.tensors[op["tensor"]], int(op["offset_in_tensor"])
                assert size > 0
                assert (op["file"], op["file_offset"]) == (tensor.file, tensor.offset + within)
                copied[op["tensor"]][device].append((within, within + size))
        for (device, allocation), spans in written.items():
            assert_disjoint(spans, sizes[device][allocation])

    for device in range(count):
        total = sum(end - start for places in copied.values() for start, end in places.get(device, ()))
        assert total <= (knobs.max_bytes or total)
    for index, tensor in enumerate(model.tensors):
        for spans in copied[index].values():
            assert_disjoint(spans, tensor.bytes)
        totals = [sum(end - start for start, end in spans) for spans in copied[index].values()]
        if any(plan.sample for plan in plans) or not tensor.bytes:
            continue
        if knobs.split_mode == "replicate":
            assert totals == [tensor.bytes] * count
        elif tensor.name == "rope_freqs.weight":
            assert set(totals) <= {tensor.bytes}
        elif tensor.name != "token_embd.weight" and index in plans[0].host_tensors:
            assert not totals
        elif totals or index not in plans[0].host_tensors:
            assert sum(totals) == tensor.bytes
            assert_disjoint([span for spans in copied[index].values() for span in spans], tensor.bytes)


@settings(max_examples=200)
@given(TENSORS, st.integers(1, 3), loads(), st.just(1) | st.floats(0, 1))
def test_any_prefix_of_any_plan_delivers_what_it_counts(disk, tensors, shards, load, share):
    model, plans = planned(disk, tensors, shards, load)
    for plan in plans:
        devices = {number: LateDevice() for number in plan.devices}
        for number, device in devices.items():
            device.reserve(plan.allocations(number)["bytes"].tolist(), keep_all=True)
        ops = plan.ops[: int(share * len(plan.ops))]
        if direct_block_bytes(model) != 4096:
            ops["call"][ops["call"] == Call.OPEN_DIRECT] = Call.OPEN
        replay = Replay(model, ops, devices)
        replay.run()
        assert all(device.done == len(device.queued) for device in devices.values())
        assert len(replay.timings().ops) == len(replay.timings().start_ns) >= replay.rows_done == len(ops)
        replay.verify()
        assert replay.verified_bytes == replay.bytes_done == np.sum(ops["bytes"], where=COPIES[ops["call"]])
        replay.release()
