"""Starts tasks that wait at the barrier, all at one instant."""

import time
from collections.abc import Iterable, Mapping
from typing import Any

from distributed import Future

from gguf_profile.cluster import scheduler_side
from gguf_profile.cluster.client_side import CALL_SECONDS, Fleet
from gguf_profile.measure.assignment import DeviceSlot


def start_together(
    fleet: Fleet, slots: Iterable[DeviceSlot], futures: Mapping[str, Future[Any]]
) -> scheduler_side.Start:
    """Returns once the tasks have been given their start, or a worker has failed to answer."""
    clocks, pause = {slot.address: slot.identity.clock for slot in slots if slot.address in futures}, 0.01
    patience = 4 * CALL_SECONDS + 0.1 * len(set(clocks.values()))
    while True:
        time.sleep(pause := min(0.25, 1.5 * pause))
        start: scheduler_side.Start = fleet.on_scheduler(scheduler_side.barrier, fleet.run, clocks, seconds=patience)
        if start.offsets or start.silent:
            return start
        # A task can end before the barrier only by failing.
        fleet.wait({address: future for address, future in futures.items() if future.done()})
        fleet.check(futures)
