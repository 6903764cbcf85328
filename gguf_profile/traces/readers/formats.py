"""Tells a file's format by its content, and reads it."""

import codecs
import re
from collections.abc import Sequence

from gguf_profile.errors import ProfileError, UsageError
from gguf_profile.traces.export import spreadsheet
from gguf_profile.traces.readers import amdlog, chrome, rocprof_csv, rocprof_json, rocprof_sqlite
from gguf_profile.traces.source import Source
from gguf_profile.traces.trace import Trace

_JSON = re.compile(rb'\s*(\{\s*["}]|\[\s*[{\]])')
_PACKED = {
    b"PK\3\4": "zip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\xfd7zXZ": "xz",
    b"BZh9": "bzip2",
    b"\x1f\x8b": "gzip twice",
}


def read_trace(sources: Sequence[Source]) -> tuple[str, Trace]:
    """Files of one format and one machine, as one trace. Also returns the format's name."""
    trace, names = Trace(), []
    for index, source in enumerate(sources):
        if any(source.path.samefile(other.path) for other in sources[:index]):
            raise UsageError(f"{source.path} is named twice, and would count twice. Name it once.")
        names.append(_read(source, trace))
        if names[-1] != names[0]:
            raise UsageError(
                f"{sources[0].path} ({names[0]}) and {source.path} ({names[-1]}) differ in format. Import them apart."
            )
    return names[0], trace


def _read(source: Source, trace: Trace) -> str:
    head = source.head
    if head.startswith(rocprof_sqlite.MARK):
        rocprof_sqlite.read(source, trace)
        return "rocprofv3 database"
    _refuse_others(source)
    if rocprof_json.MARK.match(head):
        rocprof_json.read(source, trace)
        return "rocprofv3 JSON"
    if not amdlog.STAMP.search(head):
        if _JSON.match(head):
            return chrome.read(source, trace)
        if b'"traceEvents"' in head:
            raise source.damaged("something stands before its JSON")
        if rocprof_csv.HEADER.search(head):
            rocprof_csv.read(source, trace)
            return "rocprofv3 CSV"
    amdlog.read(source, trace)
    return "AMD_LOG_LEVEL log"


def _refuse_others(source: Source) -> None:
    head = source.head
    if not head:
        raise source.no_trace("it is empty")
    if head.startswith(b"GGUF"):
        raise source.no_trace("it is a GGUF model, which goes after --model")
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise ProfileError(f"{source.path} is UTF-16 text. Convert it first: iconv -f UTF-16 -t UTF-8")
    if head.replace(b'"', b"").startswith(spreadsheet.MARK):
        raise ProfileError(f"{source.path} is a CSV export, which is for spreadsheets. Import a .json export.")
    if packing := next((name for mark, name in _PACKED.items() if head.startswith(mark)), None):
        raise ProfileError(f"{source.path} is packed with {packing}. Unpack it first: only gzip is read as it is.")
    if head[257:262] == b"ustar":
        raise ProfileError(f"{source.path} is a tar archive. Unpack it, and name the trace's files.")
    if b"\0" in head and not amdlog.STAMP.search(head) and not _JSON.match(head):
        raise source.no_trace("it is binary (of rocprofv3's outputs, csv, json and rocpd are read, and pftrace is not)")
