"""The table of operations, which planners write, the replay runs and the store keeps."""

from gguf_profile.ops.arrivals import arrivals
from gguf_profile.ops.ranges import Ranges, file_ranges, in_files, merge_ranges, overlaps, range_bytes, without
from gguf_profile.ops.table import COPIES, HOST_TENSORS, KIND_OF_CALL, NONE, OP, Call, Kind, Ops, joined, rows

__all__ = [
    "COPIES",
    "HOST_TENSORS",
    "KIND_OF_CALL",
    "NONE",
    "OP",
    "Call",
    "Kind",
    "Ops",
    "Ranges",
    "arrivals",
    "file_ranges",
    "in_files",
    "joined",
    "merge_ranges",
    "overlaps",
    "range_bytes",
    "rows",
    "without",
]
