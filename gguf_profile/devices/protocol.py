"""What a back end provides. Addresses, of the host and of a device, are plain `int`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from gguf_profile.errors import ProfileError
from gguf_profile.system.topology import Link


class DeviceError(ProfileError):
    """A runtime that will not load, or one of its calls that failed."""


class Memory(NamedTuple):
    free_bytes: int
    total_bytes: int


@dataclass(frozen=True)
class DeviceInfo:
    """`ordinal` is the runtime's number for the device. None is unknown."""

    ordinal: int
    name: str
    pci_bus_id: str | None = None
    total_bytes: int | None = None
    integrated: bool = False
    numa_node: int | None = None
    slot_link: Link | None = None
    """The best that the PCIe path to the device can do."""
    card_link: Link | None = None
    """The best that the card could do in any slot."""
    carved_out: bool = False
    """Whether an integrated GPU allocates from RAM that the firmware set aside, which Linux does not count."""


class Stopwatch(Protocol):
    """Times one thread's copies by the device's own clock."""

    def copy_async(self, destination: int, source: int, size: int) -> None: ...

    def durations_ns(self) -> list[float]:
        """Of the copies so far, all of which must have arrived."""

    def close(self) -> None: ...


class Device(Protocol):
    """One device with one stream, which threads may share. A failed call raises DeviceError."""

    def select(self) -> None:
        """Make this the calling thread's device, as every other method expects."""

    def memory(self) -> Memory | None:
        """The device's own memory, or None where it has none."""

    def host_bytes(self, allocations: list[int], keep_all: bool) -> int:
        """The RAM that `reserve` would take."""

    def reserve(self, allocations: list[int], keep_all: bool) -> None:
        """Get ready, untimed, for allocations of these sizes. `keep_all`: every byte must read back."""

    def allocate(self, size: int) -> int: ...

    def free(self, address: int) -> None: ...

    def copy(self, destination: int, source: int, size: int) -> None:
        """Copy to the device on the stream, and return when the data has arrived."""

    def copy_and_wait(self, destination: int, source: int, size: int) -> None:
        """Like `copy`, in two calls: queue it, and wait for the stream."""

    def copy_blocking(self, destination: int, source: int, size: int) -> None:
        """Like `copy`, on the runtime's default stream where that too waits for the data."""

    def copy_async(self, destination: int, source: int, size: int) -> None:
        """Queue a copy to the device. The source must stay as it is until the stream reaches it."""

    def fill_async(self, destination: int, value: int, size: int) -> None: ...

    def fill_and_wait(self, destination: int, value: int, size: int) -> None: ...

    def fill_blocking(self, destination: int, value: int, size: int) -> None:
        """On the stream of `copy_blocking`."""

    def synchronize(self) -> None:
        """Wait for everything queued on the stream."""

    def read_back(self, destination: int, source: int, size: int) -> None:
        """Copy to the host. It does not wait for the stream, so a missing wait shows as wrong bytes."""

    def create_event(self) -> Any:
        """One that keeps no time."""

    def record_event(self, event: Any) -> None: ...

    def wait_event(self, event: Any) -> None:
        """Wait for what was queued before the event was last recorded, if it ever was."""

    def destroy_event(self, event: Any) -> None: ...

    def stopwatch(self, copies: int) -> Stopwatch | None:
        """For that many copies. None where the device has no clock."""

    def pin(self, size: int) -> int:
        """Allocate pinned host memory, which begins on a page."""

    def unpin(self, address: int) -> None: ...

    def register(self, address: int, size: int) -> None:
        """Pin host memory that the caller owns."""

    def unregister(self, address: int) -> None: ...

    def close(self) -> None: ...


class Backend(Protocol):
    name: str
    in_ram: bool
    """Whether RAM stands in for its devices."""

    @property
    def functions(self) -> Mapping[str, str]:
        """The runtime calls behind each `Device` method."""

    def devices(self) -> list[DeviceInfo]: ...

    def open(self, ordinal: int) -> Device: ...

    def version(self) -> str | None: ...

    def drives_gpu(self) -> bool:
        """Whether a kernel GPU driver is behind this runtime, as opposed to RAM or a stand-in."""

    def busy_percent(self, device: DeviceInfo) -> int | None: ...
