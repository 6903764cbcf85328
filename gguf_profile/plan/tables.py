"""The table that each pass of a run replays."""

import dataclasses
from collections.abc import Callable

import numpy as np

from gguf_profile.ops.ranges import Ranges
from gguf_profile.ops.table import Call, Ops
from gguf_profile.plan.planner import Plan
from gguf_profile.plan.settings import Settings

Planner = Callable[[Settings, Ranges | None], Plan]
"""Plans a load, or that of only some ranges."""


class Tables:
    """With `picks`, there is one for direct reads beside the one for buffered reads."""

    def __init__(self, settings: Settings, planner: Planner, picks: bool) -> None:
        self._planner = planner
        self._settings = [settings, *[dataclasses.replace(settings, source="direct", load_mode="dio")] * picks]
        self.plans = [planner(each, None) for each in self._settings]

    def for_pass(self, direct: bool) -> Plan:
        return self.plans[-1 if direct else 0]

    def keep_only(self, sample: Ranges) -> None:
        self.plans = [self._planner(each, sample) for each in self._settings]


def source_of(ops: Ops) -> str | None:
    """How a table reads the model, if it does."""
    calls = set(np.unique(ops["call"]).tolist())
    if calls & {Call.MAP, Call.POPULATE}:
        return "mmap"
    return "direct" if Call.OPEN_DIRECT in calls else "buffered" if Call.OPEN in calls else None
