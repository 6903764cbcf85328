"""Stores whose every operation a test chooses."""

import numpy as np

from gguf_profile.ops import Kind
from gguf_profile.output import Output
from gguf_profile.store import Phase, Record, Writer
from tests.support.headers import config_of, info_of

COPY, QUEUE = 1, 2
"""Codes of `function`."""


def in_turn(duration_ns, pause_ns=0, **columns):
    """Copies of 1 MB, one after another, unless `columns` says otherwise. A pause comes before its operation."""
    duration_ns = np.asarray(duration_ns, float)
    start_ns = (duration_ns + pause_ns).cumsum() - duration_ns
    ops = {"kind": np.full(len(start_ns), Kind.COPY), "function": COPY, "phase": Phase.LOAD, "lane": 0, "bytes": 1e6}
    return ops | {"start_ns": start_ns, "duration_ns": duration_ns} | columns


def scripted(path, ops, devices=1, caches=("warm",), tensors=None, facts=None, host="node", **attributes):
    """`ops(device, repeat)` gives the operations. `tensors` maps names to types."""
    model = {"name": "made-up.gguf", "fingerprint": "0" * 64, "tensor_bytes": 1 << 20}
    header = {"source": "run", "backend": "hip", "gpu_measured": True, "config": config_of().to_dict(), "model": model}
    places = {"host": [f"{host}{device // 8}" for device in range(devices)]}
    functions = ["hipMemcpy", "hipMemcpyAsync"]
    writer = Writer(
        Output.choose(path, False, path), info_of(header | attributes), places, functions, len(ops(0, 0)["kind"])
    )
    if tensors:
        writer.write_table("tensors", "tensor", {"name": list(tensors), "type": list(tensors.values())})
    for repeat, cache in enumerate(caches):
        known = {"status": "done", "cache": cache, "intent": cache, "turn": 0} | (facts(repeat) if facts else {})
        writer.write_pass(repeat, (Record(device, known, ops(device, repeat)) for device in range(devices)))
    return writer.finish()
