"""Chrome traces of hipprof and its kin: numbers are strings, times are in `args`, and `_Index` joins the two sides."""

import re
from collections.abc import Iterable
from typing import Any

from gguf_profile.ops import Kind
from gguf_profile.traces.functions import DIRECTIONS, FAILED, LAUNCH, UNKNOWN
from gguf_profile.traces.source import Source
from gguf_profile.traces.trace import LINK_MASK, UNREADABLE, Process, Trace

_VALUES = re.compile(r"=([^,)]*)")
_WORK = DIRECTIONS | {"Memset": Kind.MEMSET}


def read(source: Source, trace: Trace, events: Iterable[Any]) -> None:
    processes: dict[Any, Process] = {}
    functions = trace.functions
    for event in events:
        try:
            if event.get("ph") != "X" or "BeginNs" not in (args := event.get("args", ())):
                continue
            name, pid, start = event["name"], args["pid"], int(args["BeginNs"])
            if (process := processes.get(pid)) is None:
                process = processes[pid] = trace.process((source.path, int(pid)), int(pid))
            duration, link = int(args["EndNs"]) - start, int(args.get("_Index", 0)) & LINK_MASK
            if "dev_id" in args:
                gpu, size = process.gpu(int(args["dev_id"])), int(args.get("Bytes", UNKNOWN))
                process.work.add(start, duration, gpu, link, _WORK.get(name, LAUNCH), size)
            elif name.startswith(("hip", "__hip")):
                function = functions.get(name) or trace.function(name)
                arguments = function.bare
                if args.get("State", "0") != "0":
                    trace.counts["failed"] += function.kind not in (Kind.OTHER, Kind.WAIT)
                    arguments = FAILED
                elif function.places and (text := args.get("args")):
                    arguments = function.arguments(_VALUES.findall(text))
                process.calls.add(start, duration, function.code, process.thread(args["tid"]), link, *arguments)
        except UNREADABLE:
            trace.counts["unread"] += 1
