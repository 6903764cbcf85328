"""Pure functions: a model, settings and a node's devices give the table of operations that loads it."""

from gguf_profile.plan.arrivals import arrivals
from gguf_profile.plan.knobs import prefers_direct
from gguf_profile.plan.node import Node
from gguf_profile.plan.notes import FIT_REMEDY, SPLIT_INSTEAD
from gguf_profile.plan.opening import through_page_cache
from gguf_profile.plan.ops import COPIES, HOST_TENSORS, KIND_OF_CALL, NONE, OP, Call, Kind, Ops, joined, rows
from gguf_profile.plan.planner import Plan, plan_load, require_tensors
from gguf_profile.plan.preview import Contents, Preview, preview_load
from gguf_profile.plan.ranges import Ranges, file_ranges, merge_ranges, range_bytes
from gguf_profile.plan.settings import Settings, queues_copies, settled, with_pattern_defaults
from gguf_profile.plan.tables import Tables, source_of

__all__ = [
    "COPIES",
    "FIT_REMEDY",
    "HOST_TENSORS",
    "KIND_OF_CALL",
    "NONE",
    "OP",
    "SPLIT_INSTEAD",
    "Call",
    "Contents",
    "Kind",
    "Node",
    "Ops",
    "Plan",
    "Preview",
    "Ranges",
    "Settings",
    "Tables",
    "arrivals",
    "file_ranges",
    "joined",
    "merge_ranges",
    "plan_load",
    "prefers_direct",
    "preview_load",
    "queues_copies",
    "range_bytes",
    "require_tensors",
    "rows",
    "settled",
    "source_of",
    "through_page_cache",
    "with_pattern_defaults",
]
