"""Pure functions: a model, settings and a node's devices give the table of operations that loads it."""

from gguf_profile.plan.ops import COPIES, KIND_OF_CALL, NONE, OP, Call, Kind, Ops
from gguf_profile.plan.planner import Plan, plan_load
from gguf_profile.plan.preview import Preview, preview_load
from gguf_profile.plan.ranges import Ranges, file_ranges, merge_ranges, range_bytes
from gguf_profile.plan.settings import Settings, with_pattern_defaults

__all__ = [
    "COPIES",
    "KIND_OF_CALL",
    "NONE",
    "OP",
    "Call",
    "Kind",
    "Ops",
    "Plan",
    "Preview",
    "Ranges",
    "Settings",
    "file_ranges",
    "merge_ranges",
    "plan_load",
    "preview_load",
    "range_bytes",
    "with_pattern_defaults",
]
