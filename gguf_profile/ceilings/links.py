"""Pinned memory to a device: first alone, then beside all the others of its node."""

import contextlib
import ctypes
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from gguf_profile.ceilings.rate import Rate
from gguf_profile.devices import Device, DeviceInfo
from gguf_profile.devices.host import WINDOW_BYTES
from gguf_profile.system import topology
from gguf_profile.units import KIB, MIB, format_size

BUFFER_BYTES = 32 * MIB
_FIRST_BYTES = 512 * KIB
_ROUNDS_PER_SLOT = 8
_WARM_UP_ROUNDS, _LEAST_ROUNDS = 4, 4


class LinkRates(NamedTuple):
    alone: Rate | None
    together: Rate | None
    link: topology.Link | None
    """As sampled with copies in flight, without any hop that claims less than was measured."""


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

    def round(self, size: int, count: int) -> Rate:
        begun = time.monotonic()
        done = self.queue(size, count)
        self.device.synchronize()
        return Rate(done, time.monotonic() - begun, f"pinned copies of {format_size(size)}")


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
    small, largest = min(capacity, _FIRST_BYTES), min(capacity, BUFFER_BYTES)
    # A GPU likes large copies. RAM may prefer those that a cache holds.
    sizes = (largest,) if info.pci_bus_id else (small, largest)
    with _pump(device, capacity) as pump:
        _warm_up(pump, small, seconds)
        origin = start()
        _wake(pump, small, origin + slot * seconds)
        alone, size, count = _alone(pump, small, sizes, origin + (slot + 1) * seconds, seconds)
        together = None
        if slots > 1:
            _wake(pump, small, origin + slots * seconds)
            together = _sustained(pump, size, count, origin + (slots + 2) * seconds)
        measured = max(rate.gb_per_s for rate in (alone, together) if rate)
        pump.queue(size, count)
        return LinkRates(alone, together, topology.slowest_link(info.pci_bus_id, measured_gb_per_s=measured))


def _warm_up(pump: _Pump, size: int, seconds: float) -> None:
    until = time.monotonic() + seconds
    for _ in range(_WARM_UP_ROUNDS):
        if time.monotonic() < until:
            pump.round(size, 1)


def _wake(pump: _Pump, size: int, at: float) -> None:
    """Sleep until then, and make a copy that is not timed: the first after a pause can stall for 25 ms."""
    time.sleep(max(0, at - time.monotonic()))
    pump.round(size, 1)


def _alone(pump: _Pump, total: int, sizes: Sequence[int], until: float, seconds: float) -> tuple[Rate, int, int]:
    """The best round, with its copies' size and number. A round of `total` bytes is cut into each of `sizes` in turn.

    Rounds grow only while they stay short, so that a slow link keeps to its slot.
    """
    rounds: list[tuple[Rate, int, int]] = []
    turns = itertools.cycle(sizes)
    # A stall, or a wait for a CPU, makes a short round look long, so one or two are not enough.
    while len(rounds) < _LEAST_ROUNDS or time.monotonic() < until - seconds / _ROUNDS_PER_SLOT:
        size = min(total, next(turns))
        rate = pump.round(size, total // size)
        if rate.seconds < seconds / _ROUNDS_PER_SLOT / 2:
            # A round this short would time a CPU's cache, or the clock.
            total *= 2
        else:
            rounds.append((rate, size, total // size))
    return max(rounds, key=lambda one: one[0].gb_per_s)


def _sustained(pump: _Pump, size: int, count: int, until: float) -> Rate:
    begun = time.monotonic()
    rounds = [pump.round(size, count)]
    while time.monotonic() < until:
        rounds.append(pump.round(size, count))
    return Rate(sum(one.bytes for one in rounds), time.monotonic() - begun, rounds[0].method)
