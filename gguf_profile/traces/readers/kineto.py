"""Chrome traces of the PyTorch profiler, on ROCm and CUDA: one process a file, joined by `correlation`."""

import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from gguf_profile.errors import ProfileError
from gguf_profile.ops import Kind
from gguf_profile.traces.functions import ANY_WAY, DIRECTIONS, LAUNCH, UNKNOWN, Arguments, Function, address
from gguf_profile.traces.readers import jsonstream
from gguf_profile.traces.source import Source
from gguf_profile.traces.trace import LINK_MASK, UNREADABLE, Trace

# The capitalised categories are those of PyTorch 1.
_CALLS = {"cuda_runtime", "cuda_driver", "Runtime"}
_WORK = {"kernel": LAUNCH, "gpu_memset": Kind.MEMSET, "gpu_memcpy": ANY_WAY}
_WORK |= {"Kernel": LAUNCH, "Memset": Kind.MEMSET, "Memcpy": ANY_WAY}
CATEGORIES = _CALLS | _WORK.keys()
_ZERO, _BEYOND = Decimal(0), Decimal(1 << 63)
"""A time is checked before it is converted, which for 1e999990 would take minutes."""
_WAYS = {"HtoD": Kind.COPY, "HtoA": Kind.COPY, "DtoH": Kind.COPY_BACK, "AtoH": Kind.COPY_BACK}


def read(source: Source, trace: Trace, events: Iterable[Any]) -> None:
    process = trace.process(source.path)
    for event in events:
        try:
            if (category := event.get("cat")) not in CATEGORIES or event["ph"] != "X":
                continue
            name, args = event["name"], event["args"]
            start, duration = _ns(event["ts"]), _ns(event["dur"])
            link = int(args.get("correlation", 0)) & LINK_MASK
            if category in _WORK:
                kind = _WORK[category]
                if kind == ANY_WAY:
                    kind = _WAYS.get(name[7:11], Kind.COPY_OTHER)
                gpu = process.gpu(int(args.get("device", event["pid"])))
                process.work.add(start, duration, gpu, link, kind, int(args.get("bytes", UNKNOWN)))
                continue
            if event["pid"] != process.pid:
                if process.pid not in (None, pid := int(event["pid"])):
                    raise ProfileError(f"{source.path} merges several processes' traces. Name their own files instead.")
                process.pid = trace.process(source.path, pid).pid or pid
            function = trace.functions.get(name) or trace.function(name)
            arguments = _arguments(function, args) if function.places else function.bare
            process.calls.add(start, duration, function.code, process.thread(event["tid"]), link, *arguments)
        except UNREADABLE:
            trace.counts["unread"] += 1
    try:
        for gpu in jsonstream.in_head(source, "deviceProperties") or ():
            process.gpu_facts[gpu["id"]] = {"name": str(gpu["name"]), "total_bytes": float(gpu["totalGlobalMem"])}
    except UNREADABLE:
        trace.counts["unread"] += 1
    names = trace.functions or [facts["name"] for facts in process.gpu_facts.values()]
    if any(re.match("cu|NVIDIA|Tesla", name) for name in names):
        trace.backend = "cuda"


def _ns(microseconds: Any) -> int:
    if not _ZERO <= microseconds < _BEYOND:
        raise ValueError(microseconds)
    return int(microseconds * 1000)


def _arguments(function: Function, args: dict[str, Any]) -> Arguments:
    """ROCm gives some; CUDA gives none."""
    return (
        DIRECTIONS.get(str(args.get("kind")), ANY_WAY) if function.kind == ANY_WAY else function.kind,
        int(args.get("size", args.get("bytes", UNKNOWN))),
        address(args.get("dst") or args.get("ptr") or ""),
        address(args.get("src") or ""),
    )
