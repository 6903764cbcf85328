"""RAM as the device: times the real storage and page-cache path on a machine with no GPU."""

import ctypes
import mmap
from collections.abc import Iterator

import numpy as np

from gguf_profile.devices.protocol import DeviceError, DeviceInfo
from gguf_profile.units import MIB

WINDOW_BYTES = 256 * MIB
"""Memory must not grow with the model, and a smaller window would time the CPU's cache."""
MAX_DEVICES = 128
_ALIGNMENT = 256  # what hipMalloc and cudaMalloc guarantee


def address_of(memory: mmap.mmap) -> int:
    return int(np.frombuffer(memory, np.uint8).ctypes.data)


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


class HostDevice:
    """Allocations lie end to end in an address space that wraps round one pre-faulted window."""

    def __init__(self) -> None:
        self._window: mmap.mmap | None = None
        self._base = self._window_bytes = self._reserved_bytes = self._next = 0
        self._live: set[int] = set()
        self._pinned: dict[int, mmap.mmap] = {}

    def select(self) -> None:
        """RAM has no current device."""

    def memory(self) -> None:
        return None

    def host_bytes(self, allocations: list[int], keep_all: bool) -> int:
        total = sum(map(_aligned, allocations))
        return total if keep_all else min(total, WINDOW_BYTES)

    def reserve(self, allocations: list[int], keep_all: bool) -> None:
        if (size := self.host_bytes(allocations, keep_all)) != self._window_bytes:
            self.close()
            if size:
                self._window = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE)
                self._base, self._window_bytes = address_of(self._window), size
        self._reserved_bytes = self.host_bytes(allocations, keep_all=True)

    def allocate(self, size: int) -> int:
        address = self._next
        if address + size > self._reserved_bytes:
            raise DeviceError(f"An allocation of {size:,} bytes goes beyond what was reserved")
        self._next += _aligned(size)
        self._live.add(address)
        return address

    def free(self, address: int) -> None:
        self._live.remove(address)
        if not self._live:
            self._next = 0

    def _pieces(self, address: int, size: int) -> Iterator[tuple[int, int, int]]:
        """Each stretch between wraps: where it is in RAM, how far into the range, and its length."""
        done = 0
        while done < size:
            offset = (address + done) % self._window_bytes
            length = min(size - done, self._window_bytes - offset)
            yield self._base + offset, done, length
            done += length

    def copy(self, destination: int, source: int, size: int) -> None:
        offset = destination % self._window_bytes
        if offset + size <= self._window_bytes:
            ctypes.memmove(self._base + offset, source, size)
            return
        for place, done, length in self._pieces(destination, size):
            ctypes.memmove(place, source + done, length)

    copy_and_wait = copy_blocking = copy_async = copy

    def fill_async(self, destination: int, value: int, size: int) -> None:
        for place, _, length in self._pieces(destination, size):
            ctypes.memset(place, value, length)

    fill_and_wait = fill_blocking = fill_async

    def synchronize(self) -> None:
        """Every copy has ended by the time that it returns."""

    def read_back(self, destination: int, source: int, size: int) -> None:
        for place, done, length in self._pieces(source, size):
            ctypes.memmove(destination + done, place, length)

    def create_event(self) -> None:
        """Nothing is ever queued, so an event has nothing to mark."""

    def record_event(self, event: None) -> None:
        """See `create_event`."""

    wait_event = destroy_event = record_event

    def stopwatch(self, copies: int) -> None:
        return None

    def pin(self, size: int) -> int:
        """Plain memory, whose pages the first read into it faults in."""
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self._pinned[address := address_of(memory)] = memory
        return address

    def unpin(self, address: int) -> None:
        self._pinned.pop(address).close()

    def register(self, address: int, size: int) -> None:
        """The CPU needs no pinning."""

    def unregister(self, address: int) -> None:
        """Nothing was pinned."""

    def close(self) -> None:
        if self._window is not None:
            self._window.close()
        self._window, self._window_bytes, self._reserved_bytes = None, 0, 0


class HostBackend:
    name = "host"
    in_ram = True

    def __init__(self) -> None:
        self.functions = {
            "allocate": "window_offset",
            "pin": "mmap_anonymous",
            "unpin": "munmap",
            **dict.fromkeys(("copy", "copy_and_wait", "copy_blocking", "copy_async"), "memmove"),
            **dict.fromkeys(("fill_async", "fill_and_wait", "fill_blocking"), "memset"),
            **dict.fromkeys(("select", "synchronize", "register"), "nothing"),
            **dict.fromkeys(("create_event", "record_event", "wait_event", "destroy_event"), "nothing"),
        }

    def devices(self) -> list[DeviceInfo]:
        return [DeviceInfo(0, "RAM (no GPU)")]

    def open(self, ordinal: int) -> HostDevice:
        return HostDevice()

    def version(self) -> None:
        return None

    def drives_gpu(self) -> bool:
        return False

    def busy_percent(self, device: DeviceInfo) -> None:
        return None
