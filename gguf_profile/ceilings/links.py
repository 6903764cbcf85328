"""Pinned memory to a device: first alone, then beside all the others of its node."""

import contextlib
import ctypes
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from gguf_profile.ceilings.rate import Rate, fastest
from gguf_profile.devices import Device, DeviceInfo
from gguf_profile.devices.host import WINDOW_BYTES
from gguf_profile.system import topology
from gguf_profile.units import KIB, MIB, format_size

BUFFER_BYTES = 32 * MIB
_FIRST_BYTES = 512 * KIB
_ROUNDS_PER_SLOT = 8


class LinkRates(NamedTuple):
    alone: Rate | None
    together: Rate | None
    link: topology.Link | None
    """As sampled with copies in flight."""


class _Pump:
    def __init__(self, device: Device, source: int, destination: int, capacity: int) -> None:
        self.device, self._source, self._destination, self._capacity = device, source, destination, capacity
        self._offset = 0

    def queue(self, size: int, count: int) -> int:
        for _ in range(count):
            if self._offset + size > self._capacity:
                self._offset = 0
            self.device.copy_async(self._destination + self._offset, self._source, size)
            self._offset += size
        return size * count


@contextlib.contextmanager
def _pump(device: Device, capacity: int) -> Iterator[_Pump]:
    device.select()
    with contextlib.ExitStack() as stack:
        source = device.pin(min(capacity, BUFFER_BYTES))
        stack.callback(device.unpin, source)
        ctypes.memset(source, 1, min(capacity, BUFFER_BYTES))
        destination = device.allocate(capacity)
        stack.callback(device.free, destination)
        stack.callback(device.synchronize)
        yield _Pump(device, source, destination, capacity)


def link_ceilings(
    device: Device, info: DeviceInfo, allocated: int, slot: int, slots: int, seconds: float, start: Callable[[], float]
) -> LinkRates:
    """From the instant that `start` returns, time is cut into slots of `seconds`. The device has number `slot` to
    itself, and the two after the node's `slots` with the others. It takes no more memory than its load did."""
    capacity = min(allocated, WINDOW_BYTES)
    with _pump(device, capacity) as pump:
        origin = start()
        time.sleep(max(0, origin + slot * seconds - time.monotonic()))
        alone, size, count = _alone(pump, min(capacity, BUFFER_BYTES), origin + (slot + 1) * seconds, seconds)
        together = None
        if slots > 1:
            time.sleep(max(0, (begun := origin + slots * seconds) - time.monotonic()))
            done = 0
            while time.monotonic() < begun + 2 * seconds or not done:
                done += pump.queue(size, count)
                device.synchronize()
            together = Rate(done, time.monotonic() - begun, _method(size))
        pump.queue(size, count)
        return LinkRates(alone, together, topology.slowest_link(info.pci_bus_id))


def _method(size: int) -> str:
    return f"pinned copies of {format_size(size)}"


def _alone(pump: _Pump, largest: int, until: float, seconds: float) -> tuple[Rate | None, int, int]:
    """The best round, with its copies' size and number. A GPU likes large copies, and RAM those that a cache holds.

    Rounds grow only while they stay short, so that a slow link keeps to its slot.
    """
    small = min(largest, _FIRST_BYTES)
    best, shape, total, large = None, (small, 1), small, False
    while best is None or time.monotonic() < until - seconds / _ROUNDS_PER_SLOT:
        size = min(total, largest) if large else small
        begun = time.monotonic()
        done = pump.queue(size, total // size)
        pump.device.synchronize()
        rate = Rate(done, time.monotonic() - begun, _method(size))
        if rate.seconds < seconds / _ROUNDS_PER_SLOT / 2:
            # A round this short would time a CPU's cache, or the clock.
            total *= 2
        elif fastest(best, rate) is rate:
            best, shape = rate, (size, total // size)
        large = not large
    return best, *shape
