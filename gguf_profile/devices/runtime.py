"""What HIP and CUDA share: their Python bindings differ in little but a prefix."""

import contextlib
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

    def __init__(self, runtime: Runtime, ordinal: int) -> None:
        self._runtime = runtime
        self._ordinal = ordinal
        self._to_device = runtime["MemcpyKind"][runtime.prefix + "MemcpyHostToDevice"]
        self._to_host = runtime["MemcpyKind"][runtime.prefix + "MemcpyDeviceToHost"]
        self._malloc: Callable[..., Any] = runtime["Malloc"]
        self._memcpy_async: Callable[..., Any] = runtime["MemcpyAsync"]
        self._synchronize: Callable[..., Any] = runtime["StreamSynchronize"]
        self.select()
        (self._stream,) = runtime.call("StreamCreateWithFlags", runtime["StreamNonBlocking"])

    def select(self) -> None:
        self._runtime.call("SetDevice", self._ordinal)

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

    def copy(self, destination: int, source: int, size: int) -> None:
        self.copy_async(destination, source, size)
        self.synchronize()

    def copy_async(self, destination: int, source: int, size: int) -> None:
        if status := self._memcpy_async(destination, source, size, self._to_device, self._stream)[0]:
            raise self._runtime.failure("MemcpyAsync", status)

    def fill_async(self, destination: int, value: int, size: int) -> None:
        self._runtime.call("MemsetAsync", destination, value, size, self._stream)

    def synchronize(self) -> None:
        if status := self._synchronize(self._stream)[0]:
            raise self._runtime.failure("StreamSynchronize", status)

    def read_back(self, destination: int, source: int, size: int) -> None:
        self._runtime.call("Memcpy", destination, source, size, self._to_host)

    def register(self, address: int, size: int) -> None:
        self._runtime.call("HostRegister", address, size, self._runtime["HostRegisterPortable"])

    def unregister(self, address: int) -> None:
        self._runtime.call("HostUnregister", address)

    def close(self) -> None:
        self._runtime.call("StreamDestroy", self._stream)


def function_names(prefix: str) -> dict[str, str]:
    return {
        "select": f"{prefix}SetDevice",
        "allocate": f"{prefix}Malloc",
        "copy": f"{prefix}MemcpyAsync+{prefix}StreamSynchronize",
        "copy_async": f"{prefix}MemcpyAsync",
        "fill_async": f"{prefix}MemsetAsync",
        "synchronize": f"{prefix}StreamSynchronize",
    }


def holds_open(*device_files: str) -> bool:
    """Whether this process has one of a driver's files open, as a real runtime does once it has started."""
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if str(descriptor.readlink()) in device_files:
                return True
    return False
