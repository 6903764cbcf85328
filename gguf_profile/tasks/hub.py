"""What the client runs on the scheduler, which is the nearest to every worker and owns the common clock."""

import asyncio
import pickle
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from distributed import Scheduler
from distributed.protocol.serialize import deserialize

from gguf_profile.tasks import worker
from gguf_profile.tasks.messages import METRIC, NODES_TOPIC

_HOLDER = "gguf-profile-run"
_PINGS = 30
_MARGIN_NS = 5_000_000


class Offset(NamedTuple):
    """A worker's clock less the scheduler's, and the most by which that can be wrong."""

    offset_ns: int
    uncertainty_ns: int


class Beat(NamedTuple):
    silent_seconds: float
    pulse: dict[str, Any]


def claim(client: str, run: str, dask_scheduler: Scheduler) -> bool:
    """Take the cluster for one run. A claim dies with its client's connection."""
    holder = dask_scheduler.task_metadata.get(_HOLDER)
    if holder and holder[0] in dask_scheduler.clients:
        return False
    dask_scheduler.task_metadata[_HOLDER] = (client, run)
    return True


def unclaim(client: str, run: str, dask_scheduler: Scheduler) -> None:
    if dask_scheduler.task_metadata.get(_HOLDER) == (client, run):
        del dask_scheduler.task_metadata[_HOLDER]


def beats(dask_scheduler: Scheduler) -> dict[str, Beat]:
    return {
        address: Beat(time.time() - state.last_seen, state.metrics.get(METRIC, {}))
        for address, state in dask_scheduler.workers.items()
    }


def announced(dask_scheduler: Scheduler) -> dict[str, int]:
    """How many workers each node said that it runs, whether or not they are still here."""
    return dict(node for _, node in dask_scheduler.get_events(NODES_TOPIC))


async def _run(scheduler: Scheduler, address: str, function: Callable[..., object], *arguments: object) -> Any:
    reply = await scheduler.rpc(address).run(function=pickle.dumps(function), args=pickle.dumps(arguments))
    if reply["status"] != "OK":
        raise OSError(reply["exception_text"])
    # The scheduler leaves payloads packed, since it usually only passes them on.
    return deserialize(reply["result"].header, reply["result"].frames)


async def _offset(scheduler: Scheduler, address: str) -> Offset:
    """From the quickest of several round trips: the worker read its clock at some time within it."""
    offsets = []
    for _ in range(_PINGS):
        sent = time.monotonic_ns()
        read = await _run(scheduler, address, time.monotonic_ns)
        half = (time.monotonic_ns() - sent) // 2
        offsets.append(Offset(read - sent - half, half))
    return min(offsets, key=lambda offset: offset.uncertainty_ns)


async def barrier(
    run: str, clocks: Mapping[str, str], seconds: float, dask_scheduler: Scheduler
) -> dict[str, Offset] | None:
    """If every worker is waiting, give them one instant to start at. None: not yet.

    `clocks` maps each worker to its clock's id. Offsets are measured for each pass, since clocks drift.
    """

    async def all_waiting() -> bool:
        return all(await asyncio.gather(*(_run(dask_scheduler, at, worker.is_waiting, run) for at in clocks)))

    try:
        async with asyncio.timeout(seconds):
            if not await all_waiting():
                return None
            offsets = {worker.clock_id(): Offset(0, 0)}
            for address, clock in clocks.items():
                if clock not in offsets:
                    offsets[clock] = await _offset(dask_scheduler, address)
            asked = time.monotonic_ns()
            await all_waiting()
    except OSError:
        # The watchdog names a worker that has died or is cut off.
        return None
    now = time.monotonic_ns()
    start_ns = now + _MARGIN_NS + 3 * (now - asked)
    releases = [
        asyncio.create_task(_run(dask_scheduler, address, worker.release, run, start_ns + offsets[clock].offset_ns))
        for address, clock in clocks.items()
    ]
    await asyncio.wait([asyncio.gather(*releases, return_exceptions=True)], timeout=seconds)
    return {address: offsets[clock] for address, clock in clocks.items()}
