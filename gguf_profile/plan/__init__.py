"""Pure functions: a model, settings and a node's devices give the table of operations that loads it."""

from gguf_profile.plan.knobs import prefers_direct
from gguf_profile.plan.node import Node
from gguf_profile.plan.notes import FIT_REMEDY, SPLIT_INSTEAD
from gguf_profile.plan.planner import Plan, Whole, plan_load, require_tensors
from gguf_profile.plan.preview import Contents, Preview, preview_load
from gguf_profile.plan.settings import Settings, resolve, with_pattern_defaults
from gguf_profile.plan.tables import Tables, source_of

__all__ = [
    "FIT_REMEDY",
    "SPLIT_INSTEAD",
    "Contents",
    "Node",
    "Plan",
    "Preview",
    "Settings",
    "Tables",
    "Whole",
    "plan_load",
    "prefers_direct",
    "preview_load",
    "require_tensors",
    "resolve",
    "source_of",
    "with_pattern_defaults",
]
