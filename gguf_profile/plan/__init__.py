"""Pure functions: a model, a `LoadSpec` and a node's devices give the table of operations that loads it."""

from gguf_profile.plan.loaders import LOADERS
from gguf_profile.plan.loaders.pipelined import prefers_direct
from gguf_profile.plan.node import Node
from gguf_profile.plan.planned import Plan, Whole
from gguf_profile.plan.planner import Tables, plan_load, require_tensors, source_of
from gguf_profile.plan.preview import Contents, Preview, preview_load
from gguf_profile.plan.settings import Settings, in_effect, resolve
from gguf_profile.plan.spec import Loader, LoadSpec

__all__ = [
    "LOADERS",
    "Contents",
    "LoadSpec",
    "Loader",
    "Node",
    "Plan",
    "Preview",
    "Settings",
    "Tables",
    "Whole",
    "in_effect",
    "plan_load",
    "prefers_direct",
    "preview_load",
    "require_tensors",
    "resolve",
    "source_of",
]
