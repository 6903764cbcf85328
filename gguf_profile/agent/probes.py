"""The ceilings' tasks, as a worker runs them."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

from gguf_profile import ceilings
from gguf_profile.agent.session import Session
from gguf_profile.ceilings.links import LinkRates
from gguf_profile.ops import Ranges
from gguf_profile.system.ram import available_ram


def storage(session: Session, seconds: float, cpus: set[int], may_evict: bool, wait: bool) -> ceilings.Rate | None:
    if wait:
        time.sleep(max(0, session.await_start() - time.monotonic_ns()) / 1e9)
    return ceilings.storage_ceiling(session.model(), seconds, cpus, may_evict)


def page_cache(session: Session, ranges: Ranges, seconds: float, cpus: set[int], workers: int) -> list[ceilings.Rate]:
    """`workers` share the `cpus` and the RAM."""
    threads, room = -(-len(cpus) // workers), available_ram().bytes // workers
    return ceilings.cache_rates(
        session.model(), ranges, seconds, cpus, threads, room, lambda: session.await_start() / 1e9
    )


def links(session: Session, slots: dict[int, int], seconds: float) -> dict[int, LinkRates]:
    """`slots` gives each device of the node that takes part its turn. Each of this worker's gets a thread."""
    own = [number for number in slots if number in session.devices]
    origin: list[float] = []
    ready = threading.Barrier(len(own), lambda: origin.append(session.await_start() / 1e9))

    def start() -> float:
        ready.wait()
        return origin[0]

    def measure(number: int) -> LinkRates | None:
        try:
            device, info, allocated = (
                session.devices[number],
                session.hardware.infos[number],
                session.allocated_bytes(number),
            )
            return ceilings.link_ceilings(device, info, allocated, slots[number], len(slots), seconds, start)
        except threading.BrokenBarrierError:
            return None
        except Exception:
            ready.abort()
            raise

    with ThreadPoolExecutor(len(own)) as pool:
        return {number: rates for number, rates in zip(own, pool.map(measure, own), strict=True) if rates}
