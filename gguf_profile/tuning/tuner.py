"""`tune`: shares a hard budget among searching, confirming, and ranking llama.cpp's options."""

import contextlib
import dataclasses
import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distributed import Client

from gguf_profile.cluster import connect
from gguf_profile.config import Config
from gguf_profile.errors import ProfileError
from gguf_profile.measure.deployment import Deployment
from gguf_profile.measure.job import deployed
from gguf_profile.output import Output
from gguf_profile.progress import Progress
from gguf_profile.signals import Interrupt
from gguf_profile.tuning.search import Knobs, search
from gguf_profile.tuning.trials import Outcome, Trials
from gguf_profile.units import MIB

DEFAULT = Knobs("chunked")
ALWAYS_STAGE = "GPU_PINNED_MIN_XFER_SIZE=1048576"
"""HIP then stages every pageable copy and pins none, whether it counts the value in KiB (to 6.2) or in MiB."""
MIN_ROUNDS, _MOST_ROUNDS = 3, 7
_OWN_SHARE, _SEARCH_SHARE = 0.78, 0.78
_CLOSING_SECONDS = 1.5
_SEARCH_TRIALS = 35
_LEAST_LIMIT_SECONDS = 0.15
_LEAST_SAMPLE_BYTES = 16 * MIB
_FRESH_WORKERS_SECONDS = 8

Winners = dict[str, dict[str, Any]]


@dataclass
class _Stage:
    """Trials of one cache state, until a deadline."""

    trials: Trials
    deployment: Deployment
    cache: str
    name: str
    until: float
    deadline: float
    """The stage begins no trial that should end after `until`, and none can run past this."""
    pass_seconds: float
    """No pass on a sample runs longer, which is how a very slow candidate is dropped early."""
    sample_bytes: int | None = None
    last: dict[Knobs, Outcome] = dataclasses.field(default_factory=dict)
    paces: dict[Knobs, list[float]] = dataclasses.field(default_factory=dict)
    sampled: set[Knobs] = dataclasses.field(default_factory=set)
    """Those with a pass that was not whole."""

    def has_time(self, passes: int = 1, late: bool = False) -> bool:
        usual = statistics.mean([last.seconds for last in self.last.values()] or [0])
        needed = passes * (usual + self.trials.overhead_seconds)
        return self.cache not in self.trials.left_out and time.monotonic() + needed < (
            self.deadline if late else self.until
        )

    def trial(self, knobs: Knobs, deployment: Deployment | None = None) -> float | None:
        # A warm pass may have to fill the cache first, for as long again.
        seconds = min(self.pass_seconds, (self.deadline - time.monotonic() - self.trials.overhead_seconds) / 2)
        if seconds <= 0:
            return None
        outcome = self.trials.run(
            deployment or self.deployment, knobs, self.cache, self.name, self.sample_bytes, seconds
        )
        if outcome:
            self.last[knobs] = outcome
            self.paces.setdefault(knobs, []).append(outcome.seconds / outcome.bytes)
            self.sampled |= set() if outcome.whole else {knobs}
        return outcome.seconds / outcome.bytes if outcome else None

    def rounds(self, entrants: Mapping[Knobs, Deployment]) -> None:
        """Whole rounds, in an order that rotates. Fewer than three would tell nothing, so those may run late."""
        order = list(entrants)
        for done in range(_MOST_ROUNDS):
            if self.has_time(len(order), late=done < MIN_ROUNDS):
                order = [knobs for knobs in order if self.trial(knobs, entrants[knobs])]
                order = order[1:] + order[:1]


class Tuner:
    def __init__(
        self,
        model: str,
        config: Config,
        options: Mapping[str, Any],
        output: Output,
        deadline: float,
        progress: Progress,
    ) -> None:
        self._model, self._config, self._progress = model, config, progress
        self._trials = Trials(options, output)
        self._deadline = deadline - _CLOSING_SECONDS
        self._caches = list(dict.fromkeys(config.intents))
        self._rates: dict[str, float] = {}
        self._winners: Winners = {}
        self._notes: list[str] = []

    def run(self, client: Client, interrupt: Interrupt, local: bool) -> tuple[Path, ProfileError | None]:
        """Like `run_job`. Only a `local` cluster can be given fresh workers."""
        error = None
        try:
            with deployed(client, self._model, self._config, self._progress, interrupt) as (deployment, self._notes):
                end = self._after(_OWN_SHARE, self._deadline)
                for index, cache in enumerate(self._caches):
                    self._tune(deployment, cache, self._after(1 / (len(self._caches) - index), end))
                backend = deployment.slots[0].survey.backend
            if self._winners:
                self._rank_llama(client, interrupt, fresh=local and backend == "hip")
                if backend == "hip" and not local:
                    self._notes.append(f"To try {ALWAYS_STAGE}, start the cluster's workers with it and tune again.")
        except ProfileError as failure:
            error = failure
        return self._store(error)

    def _after(self, share: float, end: float) -> float:
        return time.monotonic() + share * (end - time.monotonic())

    def _tune(self, deployment: Deployment, cache: str, until: float) -> None:
        searching = self._after(_SEARCH_SHARE, until)
        each = max(_LEAST_LIMIT_SECONDS, (searching - time.monotonic()) / _SEARCH_TRIALS)
        stage = _Stage(self._trials, deployment, cache, "search", searching, self._deadline, each)
        self._progress.say(f"Searching for the fastest {cache} load.")
        # The default shows how much can be loaded in a trial's time, and that is the sample.
        if not stage.trial(DEFAULT):
            return
        if not (first := stage.last[DEFAULT]).whole:
            stage.sample_bytes = max(_LEAST_SAMPLE_BYTES, first.bytes // len(deployment.slots))
        stage.pass_seconds = max(_LEAST_LIMIT_SECONDS, min(2 * each, 3 * first.seconds))
        self._rates[cache] = first.bytes / first.seconds
        cpus = len({cpu for slot in deployment.slots for cpu in deployment.opened[slot.address].cpus})
        numa = any(slot.info.numa_node is not None for slot in deployment.slots)
        # Where time ran out after trials that could not run, the search returns one of those.
        winner = found if (found := search(stage, DEFAULT, cpus, numa)) in stage.last else DEFAULT
        self._winners[cache] = self._numbers(winner, stage)
        if winner != DEFAULT:
            self._confirm(stage, winner, until)

    def _confirm(self, searched: _Stage, winner: Knobs, until: float) -> None:
        """The search favours lucky passes, so the winner is measured afresh: on whole passes, if they fit."""
        deployment, pair = searched.deployment, (winner, DEFAULT)
        whole_bytes = deployment.model.tensor_bytes * (len(deployment.slots) if self._config.split_mode is None else 1)
        whole = [
            last.seconds * (1 if last.whole else whole_bytes / last.bytes)
            for last in map(searched.last.__getitem__, pair)
        ]
        left = until - time.monotonic()
        stage = dataclasses.replace(searched, name="recheck", until=until, last={}, paces={}, sampled=set())
        if (MIN_ROUNDS + 1) * (sum(whole) + 2 * self._trials.overhead_seconds) < left:
            stage.name, stage.sample_bytes, stage.pass_seconds = "confirm", None, min(left / 4, 0.5 + 3 * max(whole))
            self._progress.say(f"Confirming the {stage.cache} winner on whole passes.")
        stage.rounds(dict.fromkeys(pair, deployment))
        if len(stage.last) == len(pair):
            fastest = min(pair, key=lambda knobs: statistics.median(stage.paces[knobs]))
            self._winners[stage.cache] = self._numbers(fastest, stage)

    def _numbers(self, winner: Knobs, stage: _Stage) -> dict[str, Any]:
        trials = {"winner": winner, "default": DEFAULT}
        numbers = {name: self._trials.number(knobs, stage.cache, stage.name) for name, knobs in trials.items()}
        return numbers | {"whole": not stage.sampled & set(trials.values())}

    def _rank_llama(self, client: Client, interrupt: Interrupt, fresh: bool) -> None:
        if self._deadline - time.monotonic() < 1:
            return
        config = dataclasses.replace(self._config, schedule="serial", allow_busy=True)
        self._progress.say("Ranking llama.cpp's options.")
        with contextlib.ExitStack() as stack:
            deployment, _ = stack.enter_context(deployed(client, self._model, config, Progress(), interrupt))
            entrants = {Knobs("llama.cpp", load_mode=mode): deployment for mode in ("mmap", "none", "dio")}
            if fresh and self._deadline - time.monotonic() > _FRESH_WORKERS_SECONDS:
                variables = dict([ALWAYS_STAGE.split("=")])
                other = stack.enter_context(connect.local_client(config, "0", Progress(), interrupt, variables))
                staging, _ = stack.enter_context(deployed(other, self._model, config, Progress(), interrupt))
                entrants[Knobs("llama.cpp", load_mode="mmap", environment=ALWAYS_STAGE)] = staging
            elif fresh:
                self._notes.append(f"The budget left no time for the fresh workers that {ALWAYS_STAGE} needs.")
            devices = len(deployment.slots)
            for index, (cache, rate) in enumerate(self._rates.items()):
                until = self._after(1 / (len(self._rates) - index), self._deadline)
                each = (until - time.monotonic()) / (MIN_ROUNDS + 1) / len(entrants)
                # One thread feeds the devices in turn, and a mode may be several times slower than the default.
                sample = max(_LEAST_SAMPLE_BYTES, int((each - self._trials.overhead_seconds) * rate / 2 / devices))
                limit = max(1, 4 * each)
                _Stage(
                    self._trials, deployment, cache, "llama.cpp", until, self._deadline, limit, sample // devices
                ).rounds(entrants)

    def _store(self, error: ProfileError | None) -> tuple[Path, ProfileError | None]:
        trials = self._trials
        if trials.recorder is None or trials.recorder.writer.discard_if_empty():
            reasons = " ".join(trials.left_out.values()) or "The budget ran out first. Raise --budget."
            raise error or trials.refusal or ProfileError(f"No trial could run. {reasons}")
        writer = trials.recorder.writer
        try:
            writer.write_table("trials", "trial_row", trials.table())
            untuned = [
                trials.left_out.get(cache, f"The budget left no time for {cache} loads.")
                for cache in self._caches
                if cache not in self._winners
            ]
            trials.recorder.note(*self._notes, *([] if error else untuned))
            first = next(iter(self._winners.values()), {"winner": 0, "whole": False})
            shown = first["winner"]
            about = {"winners": self._winners, "reported_trial": shown, "options": dict(trials.options)}
            writer.update(
                source="tune",
                tuning=about,
                sample=not first["whole"],
                config=trials.config(shown).to_dict(),
                failure=error and str(error),
            )
            return (writer.path, error) if error else (writer.finish(), None)
        except ProfileError as failure:
            return writer.path, error or failure
