"""The table that each pass of a run replays."""

import dataclasses
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from gguf_profile.model import Model
from gguf_profile.ops.ranges import Ranges, file_ranges
from gguf_profile.ops.table import Call, Ops
from gguf_profile.plan.planner import Plan
from gguf_profile.plan.settings import Settings
from gguf_profile.plan.steps.opening import through_page_cache

Planner = Callable[[Settings, Ranges | None], Plan]
"""Plans a load, or that of only some ranges."""


class Tables:
    """With `picks`, there is one for direct reads beside the one for buffered reads."""

    def __init__(self, model: Model, settings: Settings, planner: Planner, picks: bool) -> None:
        self._model, self._planner = model, planner
        self._settings = [settings, *[dataclasses.replace(settings, source="direct", load_mode="dio")] * picks]
        self.plans = [planner(each, None) for each in self._settings]
        self._tables = [plan.ops for plan in self.plans]
        self._last = 0

    def for_pass(self, direct: bool, fill: bool) -> Ops:
        """A pass that is to `fill` the page cache makes no direct reads, whatever the settings."""
        self._last = len(self._tables) - 1 if direct and not fill else 0
        return through_page_cache(self._tables[0]) if fill else self._tables[self._last]

    def keep_only(self, done: NDArray[np.bool]) -> None:
        """Later passes take the same sample as the last, which did these of its rows."""
        ops = self._tables[self._last][done]
        sample = file_ranges(self._model, ops)
        self._tables = [
            ops if index == self._last else self._planner(settings, sample).ops
            for index, settings in enumerate(self._settings)
        ]


def source_of(ops: Ops) -> str | None:
    """How a table reads the model, if it does."""
    calls = set(np.unique(ops["call"]).tolist())
    if calls & {Call.MAP, Call.POPULATE}:
        return "mmap"
    return "direct" if Call.OPEN_DIRECT in calls else "buffered" if Call.OPEN in calls else None
