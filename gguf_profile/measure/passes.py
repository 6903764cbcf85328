"""Runs passes: puts the page cache in order, starts the devices at one instant, and sees each pass to its end."""

import contextlib
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from distributed import Future

from gguf_profile.agent.messages import Ended, Failure, Planned, Residency
from gguf_profile.agent.session import Session
from gguf_profile.cluster import scheduler_side, worker_side
from gguf_profile.cluster.client_side import Fleet, SchedulerLost
from gguf_profile.config import Config
from gguf_profile.errors import ProfileError
from gguf_profile.measure import live_page
from gguf_profile.measure.assignment import DeviceSlot, by_node, by_worker
from gguf_profile.measure.barrier import start_together
from gguf_profile.measure.deployment import Deployment
from gguf_profile.ops import Ranges, merge_ranges, range_bytes
from gguf_profile.progress import Progress
from gguf_profile.replay import RingHandle
from gguf_profile.storage.page_cache import DROPPED_AT_OPEN, cache_label, common_label
from gguf_profile.text import listed
from gguf_profile.units import format_seconds, format_size

_GRACE_SECONDS = 2
_FILL = "fill cache"


@dataclass
class Pass:
    """What is known of one pass, so far. Its timings stay on the workers until they are stored."""

    fleet: Fleet
    slots: Sequence[DeviceSlot]
    intent: str
    resident: Mapping[str, float | None]
    """By node."""
    offsets: Mapping[str, scheduler_side.Offset] = field(default_factory=dict)
    """By worker. Empty until the pass has started."""
    ended: Mapping[str, Ended] = field(default_factory=dict)
    """By worker. One that is absent is lost."""
    error: ProfileError | None = None

    @property
    def bytes(self) -> int:
        return sum(ended.copied_bytes for ended in self.ended.values())

    @property
    def seconds(self) -> float:
        return max(ended.seconds for ended in self.ended.values())


class LeftOut(Exception):
    """The page cache cannot be put in the state that a pass needs. The message says why."""


def turns(slots: Sequence[DeviceSlot], schedule: str | None) -> list[list[DeviceSlot]]:
    """The groups of devices that start together, in order."""
    groups = defaultdict(list)
    for slot in slots:
        groups[slot.number if schedule == "solo" else slot.node if schedule == "by-node" else 0].append(slot)
    return list(groups.values())


class Passes:
    def __init__(
        self, deployment: Deployment, config: Config, planned: Mapping[str, Planned], progress: Progress
    ) -> None:
        self._fleet = deployment.fleet
        self._config = config
        self._progress = progress
        self._planned = planned
        self._ranges = {address: plan.ranges for address, plan in planned.items()}
        self._bytes = {address: plan.copied_bytes for address, plan in planned.items()}
        live_page.begin(deployment, config, planned)

    def measure(self, slots: Sequence[DeviceSlot], intent: str, number: int, total: int) -> Pass:
        """Raises LeftOut. A failure once the pass has started is returned in it, with all that was saved."""
        resident = self._make_cold(slots) if intent == "cold" else self._make_warm(slots)
        label = common_label(map(cache_label, resident.values()))
        self._progress.begin_pass(number, total, label, sum(self._bytes[address] for address in by_worker(slots)))
        live_page.begin_pass(self._fleet, slots, number, total, label)
        measured = self._load(Pass(self._fleet, slots, intent, resident), f"load {label}", self._config.verify)
        live_page.end_pass(self._fleet, label, not measured.error, measured.ended)
        if measured.error:
            self._progress.end_pass("cut short")
        else:
            verified = ", verified" if self._config.verify else ""
            self._progress.end_pass(f"{format_size(measured.bytes)} in {format_seconds(measured.seconds)}{verified}")
        return measured

    def node_ranges(self, slots: Sequence[DeviceSlot]) -> Ranges:
        return merge_ranges(self._ranges[address] for address in by_worker(slots))

    def _residency(self, slots: Sequence[DeviceSlot], evict: bool) -> dict[str, Residency]:
        """One worker acts for each node, while no worker reads. Nodes on one kernel share a cache, so take turns."""
        kernels = defaultdict(list)
        for group in by_node(slots).values():
            kernels[group[0].identity.kernel].append(group)
        found: dict[str, Residency] = {}
        for batch in itertools.zip_longest(*kernels.values()):
            groups = {group[0].address: group for group in batch if group}
            arguments = {address: (self.node_ranges(group), evict) for address, group in groups.items()}
            answers = self._fleet.step("evict cache" if evict else "probe cache", Session.residency, arguments)
            found |= {groups[address][0].node: answer for address, answer in answers.items()}
        return found

    def _make_cold(self, slots: Sequence[DeviceSlot]) -> dict[str, float | None]:
        found = self._residency(slots, evict=True)
        if all(cache_label(state.fraction) == "warm" for state in found.values()):
            raise LeftOut(f"the model stayed in the page cache when evicted. {next(iter(found.values())).obstacle}")
        return {node: state.fraction for node, state in found.items()}

    def _make_warm(self, slots: Sequence[DeviceSlot]) -> dict[str, float | None]:
        nodes = by_node(slots)
        found = self._residency(slots, evict=False)
        # A time limit shrinks the sample to what this read reaches, so that much may well fit.
        unread = [
            slot
            for node, group in nodes.items()
            if cache_label(found[node].fraction) != "warm"
            and found[node].obstacle != DROPPED_AT_OPEN
            and (self._config.time_limit or range_bytes(self.node_ranges(group)) <= found[node].room.bytes)
            for slot in group
        ]
        if unread:
            self._progress.say("Reading the model into the page cache, untimed.")
            if error := self._load(Pass(self._fleet, unread, "warm", {}), _FILL, verify=False).error:
                raise error
            found |= self._residency(unread, evict=False)
        if all(cache_label(state.fraction) in ("cold", "partial") for state in found.values()):
            node, state = next(iter(found.items()))
            raise LeftOut(
                state.obstacle
                or f"the model does not stay in memory on {listed(list(found), 3)}. Of its "
                f"{format_size(range_bytes(self.node_ranges(nodes[node])))}, {state.fraction:.0%} was cached, and "
                f"{state.room.limited_by} has room for {format_size(state.room.bytes)}"
            )
        return {node: state.fraction for node, state in found.items()}

    def _share_rings(self, slots: Sequence[DeviceSlot]) -> dict[str, RingHandle]:
        """By node. Each pass has a new one, so that it pays for the pages as a real loader would."""
        nodes = {group[0].address: group for group in by_node(slots).values()}
        sizes = {
            address: (len(group) * self._planned[address].staging_bytes,)
            for address, group in nodes.items()
            if self._planned[address].shares_ring
        }
        handles = self._fleet.step("share staging", Session.share_ring, sizes)
        return {nodes[address][0].node: handle for address, handle in handles.items()}

    def _load(self, measured: Pass, step: str, verify: bool) -> Pass:
        fleet, workers = self._fleet, by_worker(measured.slots)
        # A warm pass that the time limit ends has only been unlucky, and says nothing of what the cache holds.
        shrink = step == _FILL or measured.intent == "cold"
        rings = self._share_rings(measured.slots)
        arguments = {
            address: (step == _FILL, measured.resident.get(slot.node), rings.get(slot.node))
            for address, (slot, *_) in workers.items()
        }
        with fleet.submit(step, Session.load, arguments) as futures:
            try:
                measured.offsets, silent = start_together(fleet, measured.slots, futures)
                if silent:
                    fleet.raise_lost(silent)
                fleet.wait(futures, self._watch(workers, step, futures))
                closing = "verify and free" if verify else "free"
                measured.ended = fleet.step(closing, Session.finish, dict.fromkeys(workers, (verify, shrink)))
                fleet.raise_failures({at: Failure(end.failure) for at, end in measured.ended.items() if end.failure})
            except ProfileError as error:
                measured.error = error
                if measured.offsets and not measured.ended:
                    with contextlib.suppress(SchedulerLost):
                        measured.ended = self._salvage(futures)
                return measured
        for address, ended in measured.ended.items():
            if ended.timed_out and shrink:
                self._ranges[address], self._bytes[address] = ended.ranges, ended.copied_bytes
        return measured

    def _watch(
        self, workers: Mapping[str, object], step: str, futures: Mapping[str, Future[Any]]
    ) -> Callable[[Mapping[str, scheduler_side.Beat]], None]:
        def done_bytes(address: str, beat: scheduler_side.Beat) -> int:
            if futures[address].done():
                return self._bytes[address]
            return int(beat.pulse["bytes"]) if beat.pulse.get("step") == step else 0

        return lambda beats: self._progress.advance(sum(done_bytes(at, beats[at]) for at in workers))

    def _salvage(self, futures: Mapping[str, Future[Any]]) -> dict[str, Ended]:
        """Stop the pass, and learn how far each worker that can be reached has got."""
        fleet = self._fleet
        fleet.on_workers(futures, worker_side.call, fleet.run, Session.stop)
        stuck = fleet.watchdog.unreachable.keys() | fleet.watchdog.hung.keys()
        deadline = time.monotonic() + _GRACE_SECONDS
        while time.monotonic() < deadline and not all(f.done() or at in stuck for at, f in futures.items()):
            time.sleep(0.01)
        answers = fleet.on_workers(futures, worker_side.call, fleet.run, Session.ended)
        return {address: answer for address, answer in answers.items() if isinstance(answer, Ended)}
