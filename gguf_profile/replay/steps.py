"""Binds each row of a plan to the call that carries it out, and owns what those calls acquire."""

import contextlib
import ctypes
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from gguf_profile.devices import Device
from gguf_profile.model import Model
from gguf_profile.plan import HOST_TENSORS, Call, Ops
from gguf_profile.replay.files import Files, heap_allocate, heap_free

T = TypeVar("T")
Step = tuple[Callable[..., object], tuple[int, ...]]
Binding = tuple[Callable[..., object], tuple[str, ...]]
"""A function, and the columns that are its arguments."""

_PLACE = ("allocation", "device_offset", "bytes")
_COPY = (*_PLACE, "file", "file_offset", "buffer", "buffer_offset")


class Loader:
    """The open files, mappings, host buffers and device memory of one pass."""

    def __init__(self, model: Model, devices: Mapping[int, Device]) -> None:
        self.model = model
        self.devices = devices
        self.addresses: dict[int, list[int]] = {number: [] for number in devices}
        self._files = Files(model)
        self._buffers: dict[int, int] = {}
        self._events: dict[int, Any] = {}
        self._undo: dict[tuple[bool, int], tuple[Device, Callable[[Any], object]]] = {}
        """By whether it is an event, and the buffer: the device to select, and the call that frees it."""

    def bind(self, ops: Ops) -> list[Step]:
        steps: list[Any] = [None] * len(ops)
        for number in np.unique(ops["device"]).tolist():
            bindings, own = self._bindings(number), np.flatnonzero(ops["device"] == number)
            calls = ops["call"][own]
            for call in np.unique(calls).tolist():
                (function, columns), places = bindings[call], own[calls == call]
                arguments = ops[list(columns)][places].tolist() if columns else [()] * len(places)
                for place, values in zip(places.tolist(), arguments, strict=True):
                    steps[place] = function, values
        return steps

    def _bindings(self, number: int) -> dict[int, Binding]:
        device, addresses, files = self.devices[number], self.addresses[number], self._files
        buffers, events, mapped_at, allocate = self._buffers, self._events, files.mapped_at, device.allocate

        def copying(copy: Callable[[int, int, int], None]) -> Binding:
            def step(allocation: int, offset: int, size: int, file: int, at: int, buffer: int, within: int) -> None:
                source = mapped_at[file] + at if buffer < 0 else buffers[buffer] + within
                copy(addresses[allocation] + offset, source, size)

            return step, _COPY

        def filling(fill: Callable[[int, int, int], None]) -> Binding:
            return lambda allocation, offset, size: fill(addresses[allocation] + offset, 0, size), _PLACE

        def taking(held: dict[int, T], take: Callable[..., T], free: Callable[[T], object], *columns: str) -> Binding:
            def step(buffer: int, *arguments: int) -> None:
                held[buffer] = take(*arguments)
                self._undo[held is events, buffer] = device, free

            return step, ("buffer", *columns)

        def freeing(held: dict[int, Any]) -> Binding:
            return lambda buffer: self._undo.pop((held is events, buffer))[1](held.pop(buffer)), ("buffer",)

        def read(file: int, at: int, buffer: int, within: int, size: int) -> None:
            files.read(file, at, buffers[buffer] + within, size)

        def keep(offset: int, buffer: int, within: int, size: int) -> None:
            ctypes.memmove(buffers[HOST_TENSORS] + offset, buffers[buffer] + within, size)

        return {
            Call.OPEN: (files.open, ("file",)),
            Call.OPEN_DIRECT: (lambda file: files.open(file, os.O_DIRECT), ("file",)),
            Call.ADVISE_SEQUENTIAL: (files.advise_sequential, ("file",)),
            Call.MAP: (files.map, ("file",)),
            Call.POPULATE: (files.populate, ("file", "file_offset", "bytes")),
            Call.READ: (read, ("file", "file_offset", "buffer", "buffer_offset", "bytes")),
            Call.KEEP: (keep, ("device_offset", "buffer", "buffer_offset", "bytes")),
            Call.SELECT: (device.select, ()),
            Call.ALLOCATE: (lambda size: addresses.append(allocate(size)), ("bytes",)),
            Call.COPY: copying(device.copy),
            Call.COPY_AND_WAIT: copying(device.copy_and_wait),
            Call.COPY_BLOCKING: copying(device.copy_blocking),
            Call.COPY_ASYNC: copying(device.copy_async),
            Call.FILL_AND_WAIT: filling(device.fill_and_wait),
            Call.FILL_BLOCKING: filling(device.fill_blocking),
            Call.SYNCHRONIZE: (device.synchronize, ()),
            Call.PIN: taking(buffers, device.pin, device.unpin, "bytes"),
            Call.UNPIN: freeing(buffers),
            Call.HEAP_ALLOCATE: taking(buffers, heap_allocate, heap_free, "bytes"),
            Call.HEAP_FREE: freeing(buffers),
            Call.CREATE_EVENT: taking(events, device.create_event, device.destroy_event),
            Call.DESTROY_EVENT: freeing(events),
            Call.RECORD_EVENT: (lambda buffer: device.record_event(events[buffer]), ("buffer",)),
            Call.WAIT_EVENT: (lambda buffer: device.wait_event(events[buffer]), ("buffer",)),
        }

    def release(self) -> None:
        """Free and unmap everything. Pages that stay mapped cannot be evicted."""
        with contextlib.closing(self._files):
            for number, addresses in self.addresses.items():
                device = self.devices[number]
                device.select()
                if self._undo:
                    # A pass that failed may have left copies queued, whose sources are about to go.
                    device.synchronize()
                while addresses:
                    device.free(addresses.pop())
            while self._undo:
                (is_event, buffer), (device, free) = self._undo.popitem()
                device.select()
                free((self._events if is_event else self._buffers).pop(buffer))
