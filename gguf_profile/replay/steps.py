"""Binds each row of a plan to the call that carries it out, and owns what those calls acquire."""

import contextlib
import mmap
import os
from collections.abc import Callable, Mapping

from gguf_profile.devices import Backend, Device
from gguf_profile.devices.host import address_of
from gguf_profile.errors import ProfileError
from gguf_profile.model import Model
from gguf_profile.plan import Call, Ops
from gguf_profile.units import KIB, MIB

Step = tuple[Callable[..., None], tuple[int, ...]]

# A runtime stages a small copy and pins a large one, and sets each path up on first use.
_FIRST_COPIES = (4 * KIB, 2 * MIB)


def function_names(backend: Backend) -> list[str]:
    """What each `Call` really calls on this back end, in the order of their values."""
    names = {Call.OPEN: "open", Call.MAP: "mmap"}
    return [names.get(call) or backend.functions[call.name.lower()] for call in Call]


def initialize(device: Device) -> None:
    """Pay the runtime's lazy set-up, which would otherwise land in the first pass's first copy."""
    size = max(_FIRST_COPIES)
    device.select()
    device.reserve([size], keep_all=True)
    address = device.allocate(size)
    with mmap.mmap(-1, size) as source:
        for length in _FIRST_COPIES:
            device.copy(address, address_of(source), length)
    device.free(address)


class Loader:
    """The open files, mappings and device memory of one pass."""

    def __init__(self, model: Model, devices: Mapping[int, Device]) -> None:
        self.model = model
        self.devices = devices
        self.addresses: dict[int, list[int]] = {number: [] for number in devices}
        self._descriptors: dict[int, int] = {}
        self._mapped_at: dict[int, int] = {}
        self._held = contextlib.ExitStack()

    def bind(self, ops: Ops) -> list[Step]:
        calls = {number: self._calls(number) for number in self.devices}
        columns = ops[["device", "call", "file", "file_offset", "allocation", "device_offset", "bytes"]]
        return [(calls[row[0]][row[1]], row[2:]) for row in columns.tolist()]

    def _calls(self, number: int) -> dict[int, Callable[..., None]]:
        device, addresses, mapped_at = self.devices[number], self.addresses[number], self._mapped_at
        device_allocate, device_copy = device.allocate, device.copy

        def allocate(file: int, file_offset: int, allocation: int, device_offset: int, size: int) -> None:
            addresses.append(device_allocate(size))

        def copy(file: int, file_offset: int, allocation: int, device_offset: int, size: int) -> None:
            device_copy(addresses[allocation] + device_offset, mapped_at[file] + file_offset, size)

        return {Call.OPEN: self._open, Call.MAP: self._map, Call.ALLOCATE: allocate, Call.COPY: copy}

    def _open(self, file: int, *_: int) -> None:
        path, size, _header = self.model.files[file]
        self._descriptors[file] = descriptor = os.open(path, os.O_RDONLY)
        self._held.callback(os.close, descriptor)
        if os.fstat(descriptor).st_size != size:
            raise ProfileError(f"{path} changed size during the run")

    def _map(self, file: int, *_: int) -> None:
        mapping = mmap.mmap(self._descriptors[file], 0, mmap.MAP_SHARED, mmap.PROT_READ)
        self._mapped_at[file] = address_of(self._held.enter_context(mapping))

    def release(self) -> None:
        """Free and unmap everything. Pages that stay mapped cannot be evicted."""
        with self._held:
            for number, addresses in self.addresses.items():
                self.devices[number].select()
                while addresses:
                    self.devices[number].free(addresses.pop())
