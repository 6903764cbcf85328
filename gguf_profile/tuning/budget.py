"""Shares a hard budget among searching, confirming, and ranking llama.cpp's options."""

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

from gguf_profile.progress import Progress
from gguf_profile.tuning.search import Knobs, Space, search
from gguf_profile.tuning.stage import MIN_ROUNDS, Clock, Runner, Stage, way_of
from gguf_profile.units import KIB

_OWN_SHARE, _SEARCH_SHARE = 0.7, 0.78
_WARM_RANKING_SHARE = 0.4
_FILL_SHARE = 0.3
_LONGER_RECHECK = 2.5
_SEARCH_TRIALS, _LEAST_SEARCH_SECONDS = 40, 2.5
_LEAST_PASS_SECONDS = 0.15
_CLOSING_SECONDS, _CLOSING_TRIALS = 1.5, 8
_FIRST_SAMPLE_BYTES = 512 * KIB


@dataclass(frozen=True)
class Choice:
    """The fastest settings for a cache state, and the stage whose passes show it."""

    winner: Knobs
    stage: str
    whole: bool
    finished: bool
    """Whether the search tried all that it meant to."""


class Budget:
    def __init__(self, runner: Runner, deadline: float, progress: Progress, clock: Clock = time.monotonic) -> None:
        self._runner, self._end, self._progress, self._clock = runner, deadline, progress, clock
        self._rates = {"cold": 0.0, "warm": 0.0, "fill": math.inf}
        """In bytes a second for each device: the default's, and that of reading more of the model into the cache."""
        self.choices: dict[str, Choice] = {}
        self.left_out: dict[str, str] = {}

    @property
    def _deadline(self) -> float:
        """For trials. Finishing the store and reporting come after it, and slow down with the machine as trials do."""
        return self._end - max(_CLOSING_SECONDS, _CLOSING_TRIALS * self._runner.overhead_seconds)

    @property
    def seconds_left(self) -> float:
        return self._deadline - self._clock()

    def _after(self, share: float, end: float) -> float:
        now = self._clock()
        return now + share * (end - now)

    def _first_bytes(self, knobs: Knobs, cache: str, seconds: float, fill_seconds: float = 0) -> int:
        """A sample that the default would load in `seconds`, from where these knobs take it."""
        from_storage = cache == "cold" or knobs.source == "direct" or knobs.load_mode == "dio"
        size = self._rates["cold" if from_storage else "warm"] * seconds
        if fill_seconds:
            size = min(size, self._rates["fill"] * fill_seconds)
        return max(_FIRST_SAMPLE_BYTES, int(size))

    def tune(self, caches: Sequence[str], space: Space, whole_bytes: int) -> None:
        end = self._after(_OWN_SHARE, self._deadline)
        for index, cache in enumerate(caches):
            until = self._after(1 / (len(caches) - index), end)
            self._progress.say(f"Searching for the fastest {cache} load.")
            # A budget too short for every stage is best spent on one search.
            searching = max(
                self._after(_SEARCH_SHARE, until), min(self._deadline, self._clock() + _LEAST_SEARCH_SECONDS)
            )
            if searched := self._search(cache, space, searching):
                self._confirm(searched, space.default, whole_bytes, until)

    def _search(self, cache: str, space: Space, until: float) -> Stage | None:
        seconds = until - self._clock()
        each = max(_LEAST_PASS_SECONDS, seconds / _SEARCH_TRIALS)

        def first_bytes(knobs: Knobs) -> int | None:
            if knobs == space.default or (cache == "warm" and knobs.source == "direct"):
                return self._first_bytes(knobs, "cold", each)
            return stage.samples[space.default]

        stage = Stage(self._runner, self._clock, cache, "search", until, self._deadline, each, 2 * each, first_bytes)
        stage.fill_seconds = _FILL_SHARE * seconds * (cache == "warm")
        if not stage.trial(space.default):
            self.left_out |= {cache: stage.left_out} if stage.left_out else {}
            return None
        (first,), size = stage.outcomes[space.default], stage.samples[space.default] or 0
        stage.limit_seconds = max(_LEAST_PASS_SECONDS, min(2 * each, 3 * first.seconds))
        loaded = min(size, first.bytes)
        self._rates[cache] = loaded / first.seconds
        if cache == "warm":
            stage.fill_seconds, stage.most_bytes = 0, size
            if stage.filled_seconds and not first.whole:
                self._rates["fill"] = loaded / stage.filled_seconds
        found = search(stage, space, first.pace, warm=cache == "warm")
        winner = found.best if found.best in stage.outcomes else space.default
        self._choose(stage, winner, space.default, found.finished)
        return stage

    def _choose(self, stage: Stage, winner: Knobs, default: Knobs, finished: bool) -> None:
        whole = all(outcome.whole for knobs in (winner, default) for outcome in stage.outcomes[knobs])
        self.choices[stage.cache] = Choice(winner, stage.name, whole, finished)

    def _confirm(self, searched: Stage, default: Knobs, whole_bytes: int, until: float) -> None:
        """The search favours lucky passes, so its winner is measured afresh: on whole passes, if they fit."""
        cache, choice = searched.cache, self.choices[searched.cache]
        if choice.winner == default:
            return
        pair = [choice.winner, default]
        whole = [searched.outcomes[knobs][-1].pace * whole_bytes for knobs in pair]
        # A short cold pass is much slowed by its start, before the read-ahead has grown, and the default's most of all.
        each = searched.pass_seconds * (_LONGER_RECHECK if cache == "cold" else 1)
        fill = searched.filled_seconds * (1 / searched.outcomes[default][0].share - 1)
        stage = Stage(
            self._runner,
            self._clock,
            cache,
            "recheck",
            until,
            self._deadline,
            each,
            2 * each,
            lambda knobs: searched.samples[way_of(knobs)],
        )
        if fill + (MIN_ROUNDS + 1) * (sum(whole) + 2 * self._runner.overhead_seconds) < until - self._clock():
            stage.name, stage.first_bytes, stage.pass_seconds = "confirm", lambda _: None, statistics.mean(whole)
            stage.limit_seconds = min((until - self._clock()) / 2, 0.5 + fill + 3 * max(whole))
            self._progress.say(f"Confirming the {cache} winner on whole passes.")
        stage.rounds(pair, grow=cache == "cold")
        if choice.winner in stage.dropped:
            self._choose(searched, default, default, finished=False)
        elif len(stage.outcomes) == len(pair):
            fastest = min(pair, key=lambda knobs: statistics.median(one.pace for one in stage.outcomes[knobs]))
            self._choose(stage, fastest, default, choice.finished)

    def rank(self, entrants: Sequence[Knobs], devices: int) -> None:
        """Against the first entrant. Warm loads come first, while the cache still holds what the search put there."""
        for index, cache in enumerate(reversed(self.choices)):
            until = self._after(_WARM_RANKING_SHARE if index + 1 < len(self.choices) else 1, self._deadline)
            share = (until - self._clock()) / len(entrants)
            fill = _FILL_SHARE * share * (cache == "warm")
            each = max(_LEAST_PASS_SECONDS, (share - fill) / (MIN_ROUNDS + 2) - self._runner.overhead_seconds)
            if cache == "cold":
                each = max(each, _FIRST_SAMPLE_BYTES / self._rates["cold"])
            # One thread feeds the devices in turn, and then reads as much of the host's tensors.
            first = {
                knobs: self._first_bytes(knobs, cache, each / (devices + 1), fill / (devices + 1)) for knobs in entrants
            }
            # A late round may take from the next stage, though not all of it.
            deadline = min(self._deadline, self._after(1.25, until))
            stage = Stage(
                self._runner, self._clock, cache, "llama.cpp", until, deadline, each, max(1, 4 * each), first.get, fill
            )
            stage.rounds(entrants, grow=True)
