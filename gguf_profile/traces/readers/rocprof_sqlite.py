"""rocprofv3's SQLite database (rocpd), through its views. `stack_id` joins a call to its work."""

import contextlib
import sqlite3
import tempfile
from collections.abc import Iterator
from pathlib import Path

from gguf_profile.traces.functions import DIRECTIONS, LAUNCH, UNKNOWN
from gguf_profile.traces.readers.rocprof import arguments
from gguf_profile.traces.source import Source
from gguf_profile.traces.trace import LINK_MASK, UNREADABLE, Trace

MARK = b"SQLite format 3\0"
_CALLS = """
    SELECT guid, pid, tid, name, start, "end", stack_id, event_id FROM regions
    WHERE category LIKE 'HIP%' ORDER BY guid, event_id"""
_ARGUMENTS = "SELECT guid, event_id, value FROM rocpd_arg ORDER BY guid, event_id, position"
_WORK = """
    SELECT guid, pid, name, start, "end", stack_id, size,
        CASE dst_agent_type WHEN 'GPU' THEN dst_agent_type_index ELSE src_agent_type_index END
    FROM memory_copies WHERE 'GPU' IN (dst_agent_type, src_agent_type)
    UNION ALL SELECT guid, pid, NULL, start, "end", stack_id, NULL, agent_type_index FROM kernels"""


def read(source: Source, trace: Trace) -> None:
    try:
        with _opened(source) as database:
            if not database.execute("SELECT 1 FROM sqlite_master WHERE name = 'memory_copies'").fetchone():
                raise source.no_trace("it is an SQLite database without rocprofv3's memory_copies view")
            _read_calls(source, trace, database)
            _read_work(source, trace, database)
            for guid, pid, host in database.execute("SELECT guid, pid, hostname FROM processes"):
                if process := trace.processes.get((source.path, guid, pid)):
                    process.host = str(host or "")
                    query = "SELECT type_index, product_name FROM rocpd_info_agent WHERE type = 'GPU' AND guid = ?"
                    process.gpu_facts = {
                        gpu: {"name": str(name or "")} for gpu, name in database.execute(query, [guid])
                    }
    except (sqlite3.Error, UnicodeDecodeError) as error:
        raise source.damaged(error) from None


@contextlib.contextmanager
def _opened(source: Source) -> Iterator[sqlite3.Connection]:
    with contextlib.ExitStack() as stack:
        path = source.path
        if source.gzipped:
            path = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "trace.db"
            with path.open("wb") as file:
                file.writelines(source.blocks())
        uri = f"{path.absolute().as_uri()}?mode=ro&immutable=1"
        yield stack.enter_context(contextlib.closing(sqlite3.connect(uri, uri=True)))


def _read_calls(source: Source, trace: Trace, database: sqlite3.Connection) -> None:
    """Calls and arguments come in the same order, since the arguments' table has no index to look them up by."""
    values = database.execute(_ARGUMENTS)
    value = next(values, None)
    for guid, pid, tid, name, start, end, link, event in database.execute(_CALLS):
        try:
            own = []
            while value and value[:2] <= (guid, event):
                own += [value[2]] if value[:2] == (guid, event) else []
                value = next(values, None)
            process, function = trace.process((source.path, guid, pid), pid), trace.function(name)
            found = arguments(function, own)
            process.calls.add(start, end - start, function.code, process.thread(tid), link & LINK_MASK, *found)
        except UNREADABLE:
            trace.counts["unread"] += 1


def _read_work(source: Source, trace: Trace, database: sqlite3.Connection) -> None:
    for guid, pid, name, start, end, link, size, gpu in database.execute(_WORK):
        try:
            process = trace.process((source.path, guid, pid), pid)
            kind, size = LAUNCH if name is None else DIRECTIONS[name], UNKNOWN if size is None else size
            process.work.add(start, end - start, process.gpu(int(gpu)), (link or 0) & LINK_MASK, kind, size)
        except UNREADABLE:
            trace.counts["unread"] += 1
