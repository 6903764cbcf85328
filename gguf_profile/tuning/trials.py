"""Runs a tuning's trials on live workers, each within what is left of a hard budget, and stores them all."""

import json
import statistics
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from gguf_profile.agent.session import Session
from gguf_profile.config import Config, load_config
from gguf_profile.errors import ProfileError
from gguf_profile.measure.checks import plan_and_check
from gguf_profile.measure.deployment import Deployment
from gguf_profile.measure.passes import LeftOut, Passes
from gguf_profile.measure.recorder import Recorder
from gguf_profile.output import Output
from gguf_profile.progress import Progress
from gguf_profile.store import Column
from gguf_profile.tuning.search import Knobs

_FIRST_OVERHEAD_SECONDS = 0.4


@dataclass(frozen=True)
class Outcome:
    seconds: float
    bytes: int
    whole: bool
    """Whether it loaded the whole model."""


@dataclass
class Trials:
    """`options` are those of every trial, under its knobs."""

    options: Mapping[str, Any]
    output: Output
    recorder: Recorder | None = None
    left_out: dict[str, str] = field(default_factory=dict)
    """Why a cache state cannot be had."""
    refusal: ProfileError | None = None
    _rows: dict[tuple[Knobs, str, str], tuple[int, Config]] = field(default_factory=dict)
    _overheads: list[float] = field(default_factory=list)
    _repeats: int = 0

    @property
    def overhead_seconds(self) -> float:
        """What a trial takes beyond its pass."""
        return statistics.median(self._overheads[-9:] or [_FIRST_OVERHEAD_SECONDS])

    def run(
        self, deployment: Deployment, knobs: Knobs, cache: str, stage: str, max_bytes: int | None, seconds: float
    ) -> Outcome | None:
        """One pass of at most `seconds`, and as long again if the cache must be filled. None if it cannot run."""
        begun = time.monotonic()
        limits = {"max_bytes": max_bytes, "time_limit": max(seconds, 0.01), "cache": cache}
        try:
            config, planned = plan_and_check(deployment, load_config(**{**self.options, **knobs.options(), **limits}))
        except ProfileError as error:
            deployment.fleet.check()
            self.refusal = error
            return None
        init_ns = deployment.fleet.step("initialise", Session.ready, dict.fromkeys(planned, ()))
        self.recorder = self.recorder or Recorder(self.output, deployment, config, planned, init_ns)
        try:
            measured = Passes(deployment, config, planned, Progress()).measure(deployment.slots, cache, 1, 1)
        except LeftOut as reason:
            if stage == "search":
                self.left_out[cache] = f"{cache.capitalize()} loads were not tuned: {reason}."
            return None
        if measured.offsets:
            trial, _ = self._rows.setdefault((knobs, cache, stage), (len(self._rows), config))
            self.recorder.record(measured, self._repeats, 0, trial=trial)
            self._repeats += 1
        if measured.error:
            raise measured.error
        self._overheads.append(time.monotonic() - begun - measured.seconds)
        cut = any(ended.timed_out for ended in measured.ended.values())
        sampled = any(plan.sample for plan in planned.values())
        loaded_all = measured.bytes == sum(plan.copied_bytes for plan in planned.values())
        return Outcome(measured.seconds, measured.bytes, loaded_all and not cut and not sampled)

    def number(self, knobs: Knobs, cache: str, stage: str) -> int | None:
        return self._rows.get((knobs, cache, stage), (None,))[0]

    def config(self, trial: int) -> Config:
        return next(config for number, config in self._rows.values() if number == trial)

    def table(self) -> dict[str, Column]:
        rows = [
            {"stage": stage, "cache": cache, **asdict(knobs), "config": json.dumps(config.to_dict())}
            for (knobs, cache, stage), (_, config) in self._rows.items()
        ]
        texts = {"source", "staging", "load_mode", "environment"}
        return {name: [row[name] or "" if name in texts else row[name] for row in rows] for name in rows[0]}
