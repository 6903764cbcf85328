"""What HIP and CUDA share: their Python bindings differ in little but a prefix."""

import contextlib
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gguf_profile.devices.protocol import DeviceError, Memory


class Runtime:
    """A binding whose calls return `(status, *outputs)`."""

    def __init__(self, module: Any, prefix: str) -> None:
        self.module = module
        self.prefix = prefix

    def __getitem__(self, name: str) -> Any:
        return getattr(self.module, self.prefix + name)

    def call(self, name: str, *arguments: object) -> list[Any]:
        try:
            status, *outputs = self[name](*arguments)
        except (RuntimeError, ValueError) as error:
            # The library or a symbol did not load, or the status is one that the binding does not know.
            raise DeviceError(f"{self.prefix}{name} failed: {error}") from None
        if status:
            raise self.failure(name, status)
        return list(outputs)

    def failure(self, name: str, status: Any) -> DeviceError:
        return DeviceError(f"{self.prefix}{name} failed with {status.name}")


class GpuDevice:
    """The timed methods call bound functions directly: `Runtime.call` would add to every measurement."""

    _PIN, _UNPIN = "HostAlloc", "FreeHost"

    def __init__(self, runtime: Runtime, ordinal: int) -> None:
        self._runtime = runtime
        self._ordinal = ordinal
        self._to_device = getattr(runtime["MemcpyKind"], runtime.prefix + "MemcpyHostToDevice")
        self._to_host = getattr(runtime["MemcpyKind"], runtime.prefix + "MemcpyDeviceToHost")
        self._malloc: Callable[..., Any] = runtime["Malloc"]
        self._memcpy_async: Callable[..., Any] = runtime["MemcpyAsync"]
        self._synchronize: Callable[..., Any] = runtime["StreamSynchronize"]
        self._set_device: Callable[..., Any] = runtime["SetDevice"]
        self._memset_async: Callable[..., Any] = runtime["MemsetAsync"]
        self._record: Callable[..., Any] = runtime["EventRecord"]
        self._wait: Callable[..., Any] = runtime["EventSynchronize"]
        self._queueing = threading.Lock()
        runtime.call("SetDevice", ordinal)
        (self._stream,) = runtime.call("StreamCreateWithFlags", runtime["StreamNonBlocking"])

    def select(self) -> None:
        if status := self._set_device(self._ordinal)[0]:
            raise self._runtime.failure("SetDevice", status)

    def memory(self) -> Memory:
        return Memory(*self._runtime.call("MemGetInfo"))

    def host_bytes(self, allocations: list[int], keep_all: bool) -> int:
        return 0

    def reserve(self, allocations: list[int], keep_all: bool) -> None:
        """A GPU's allocations are made, and timed, by the load itself."""

    def allocate(self, size: int) -> int:
        status, address = self._malloc(size)
        if status:
            raise self._runtime.failure("Malloc", status)
        return int(address)

    def free(self, address: int) -> None:
        self._runtime.call("Free", address)

    def copy_and_wait(self, destination: int, source: int, size: int) -> None:
        if status := self._memcpy_async(destination, source, size, self._to_device, self._stream)[0]:
            raise self._runtime.failure("MemcpyAsync", status)
        if status := self._synchronize(self._stream)[0]:
            raise self._runtime.failure("StreamSynchronize", status)

    # CUDA has no copy that takes a stream and waits, and its cudaMemcpy may return before the data has arrived.
    copy = copy_blocking = copy_and_wait

    def copy_async(self, destination: int, source: int, size: int) -> None:
        if status := self._memcpy_async(destination, source, size, self._to_device, self._stream)[0]:
            raise self._runtime.failure("MemcpyAsync", status)

    def fill_async(self, destination: int, value: int, size: int) -> None:
        if status := self._memset_async(destination, value, size, self._stream)[0]:
            raise self._runtime.failure("MemsetAsync", status)

    def fill_and_wait(self, destination: int, value: int, size: int) -> None:
        self.fill_async(destination, value, size)
        self.synchronize()

    fill_blocking = fill_and_wait

    def synchronize(self) -> None:
        if status := self._synchronize(self._stream)[0]:
            raise self._runtime.failure("StreamSynchronize", status)

    def read_back(self, destination: int, source: int, size: int) -> None:
        self._runtime.call("Memcpy", destination, source, size, self._to_host)

    def create_event(self) -> Any:
        return self._runtime.call("EventCreateWithFlags", self._runtime["EventDisableTiming"])[0]

    def record_event(self, event: Any) -> None:
        if status := self._record(event, self._stream)[0]:
            raise self._runtime.failure("EventRecord", status)

    def wait_event(self, event: Any) -> None:
        if status := self._wait(event)[0]:
            raise self._runtime.failure("EventSynchronize", status)

    def destroy_event(self, event: Any) -> None:
        self._runtime.call("EventDestroy", event)

    def stopwatch(self, copies: int) -> "EventStopwatch":
        return EventStopwatch(self, self._runtime, self._queueing, copies)

    def pin(self, size: int) -> int:
        return int(self._runtime.call(self._PIN, size, self._runtime[self._PIN + "Default"])[0])

    def unpin(self, address: int) -> None:
        self._runtime.call(self._UNPIN, address)

    def register(self, address: int, size: int) -> None:
        self._runtime.call("HostRegister", address, size, self._runtime["HostRegisterPortable"])

    def unregister(self, address: int) -> None:
        self._runtime.call("HostUnregister", address)

    def close(self) -> None:
        self._runtime.call("StreamDestroy", self._stream)


class EventStopwatch:
    """Puts a timing event on each side of a copy. `queueing` keeps other threads' copies from coming between them."""

    def __init__(self, device: GpuDevice, runtime: Runtime, queueing: threading.Lock, copies: int) -> None:
        self._device, self._runtime, self._queueing = device, runtime, queueing
        self._events = [runtime.call("EventCreateWithFlags", runtime["EventDefault"])[0] for _ in range(2 * copies)]
        self._used = 0

    def copy_async(self, destination: int, source: int, size: int) -> None:
        device, before, after = self._device, self._events[self._used], self._events[self._used + 1]
        with self._queueing:
            device.record_event(before)
            device.copy_async(destination, source, size)
            device.record_event(after)
        self._used += 2

    def durations_ns(self) -> list[float]:
        pairs = zip(self._events[: self._used : 2], self._events[1 : self._used : 2], strict=True)
        return [round(self._runtime.call("EventElapsedTime", *pair)[0] * 1e6) for pair in pairs]

    def close(self) -> None:
        while self._events:
            self._device.destroy_event(self._events.pop())


def function_names(prefix: str) -> dict[str, str]:
    return {
        "select": f"{prefix}SetDevice",
        "allocate": f"{prefix}Malloc",
        **dict.fromkeys(("copy", "copy_and_wait", "copy_blocking"), f"{prefix}MemcpyAsync+{prefix}StreamSynchronize"),
        **dict.fromkeys(("fill_and_wait", "fill_blocking"), f"{prefix}MemsetAsync+{prefix}StreamSynchronize"),
        "copy_async": f"{prefix}MemcpyAsync",
        "fill_async": f"{prefix}MemsetAsync",
        "synchronize": f"{prefix}StreamSynchronize",
        "create_event": f"{prefix}EventCreateWithFlags",
        "record_event": f"{prefix}EventRecord",
        "wait_event": f"{prefix}EventSynchronize",
        "destroy_event": f"{prefix}EventDestroy",
        "pin": f"{prefix}HostAlloc",
        "unpin": f"{prefix}FreeHost",
        "register": f"{prefix}HostRegister",
    }


def holds_open(*device_files: str) -> bool:
    """Whether this process has one of a driver's files open, as a real runtime does once it has started."""
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if str(descriptor.readlink()) in device_files:
                return True
    return False
