"""Has a loader plan one worker's operations, and keeps the table that each pass of a run replays."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from gguf_profile.errors import ProfileError
from gguf_profile.model import Model
from gguf_profile.ops.ranges import Ranges
from gguf_profile.ops.table import Call, Ops
from gguf_profile.plan.node import Node
from gguf_profile.plan.planned import Plan
from gguf_profile.plan.spec import LoadRequest, LoadSpec


def require_tensors(model: Model) -> None:
    if not model.tensor_bytes:
        raise ProfileError(
            f"{model.path} has no tensors with data, so there is nothing to load. It may be a vocabulary alone: "
            "name a whole model."
        )


def plan_load(
    model: Model,
    spec: LoadSpec,
    free_bytes: Sequence[int | None],
    devices: Sequence[int],
    node: Node | None = None,
    within: Ranges | None = None,
) -> Plan:
    """Plan the worker that feeds `devices`, on a node whose devices have `free_bytes` (None: unknown).

    A source that is left to each pass is planned as buffered. `within` leaves only those bytes to load.
    """
    require_tensors(model)
    return spec.loader.plan(LoadRequest(model, spec, free_bytes, list(devices), node or Node(), within))


class Tables:
    """With `picks`, there is one for direct reads beside the one for buffered reads."""

    def __init__(self, spec: LoadSpec, planner: Callable[[LoadSpec, Ranges | None], Plan], picks: bool) -> None:
        self._planner = planner
        self._specs = [spec, dataclasses.replace(spec, source="direct")] if picks else [spec]
        self.plans = [planner(each, None) for each in self._specs]

    def for_pass(self, direct: bool) -> Plan:
        return self.plans[-1 if direct else 0]

    def keep_only(self, sample: Ranges) -> None:
        self.plans = [self._planner(each, sample) for each in self._specs]


def source_of(ops: Ops) -> str | None:
    """How a table reads the model, if it does."""
    calls = set(np.unique(ops["call"]).tolist())
    if calls & {Call.MAP, Call.POPULATE}:
        return "mmap"
    if Call.OPEN_DIRECT in calls:
        return "direct"
    return "buffered" if Call.OPEN in calls else None
