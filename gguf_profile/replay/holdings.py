"""What a pass acquires, and the order in which it is given back."""

import contextlib
from collections.abc import Callable, Hashable, Mapping

from gguf_profile.devices import Device
from gguf_profile.model import Model
from gguf_profile.replay.files import Files


class Holdings:
    """The open files, mappings, host buffers and device memory of one pass."""

    def __init__(self, model: Model, devices: Mapping[int, Device]) -> None:
        self.model = model
        self.devices = devices
        self.addresses: dict[int, list[int]] = {number: [] for number in devices}
        self.files = Files(model)
        self.undo: dict[Hashable, tuple[Device, Callable[[], object]]] = {}
        """For each thing held on the host: the device to select, and the call that frees it. The last goes first."""

    def release(self) -> None:
        """Free and unmap everything. Pages that stay mapped cannot be evicted."""
        with contextlib.closing(self.files):
            for number, addresses in self.addresses.items():
                device = self.devices[number]
                device.select()
                if self.undo:
                    # A pass that failed may have left copies queued, whose sources are about to go.
                    device.synchronize()
                while addresses:
                    device.free(addresses.pop())
            while self.undo:
                device, free = self.undo.popitem()[1]
                device.select()
                free()
