"""AMD GPUs, through hip-python."""

import os

from gguf_profile.devices.protocol import DeviceError, DeviceInfo, Memory
from gguf_profile.devices.runtime import GpuDevice, Runtime, function_names, holds_open
from gguf_profile.system import amdgpu, topology

_OLDEST_MAJOR = 6


class HipDevice(GpuDevice):
    _PIN, _UNPIN = "HostMalloc", "HostFree"

    def __init__(self, runtime: Runtime, ordinal: int, bus_id: str) -> None:
        super().__init__(runtime, ordinal)
        self._bus_id = bus_id
        self._memcpy_with_stream = runtime["MemcpyWithStream"]
        self._memcpy = runtime["Memcpy"]

    def memory(self) -> Memory:
        free, total = super().memory()
        by_driver = amdgpu.free_vram(self._bus_id, total)
        return Memory(free if by_driver is None else min(free, by_driver), total)

    def copy(self, destination: int, source: int, size: int) -> None:
        if status := self._memcpy_with_stream(destination, source, size, self._to_device, self._stream)[0]:
            raise self._runtime.failure("MemcpyWithStream", status)

    def copy_blocking(self, destination: int, source: int, size: int) -> None:
        if status := self._memcpy(destination, source, size, self._to_device)[0]:
            raise self._runtime.failure("Memcpy", status)

    def fill_blocking(self, destination: int, value: int, size: int) -> None:
        self._runtime.call("Memset", destination, value, size)


class HipBackend:
    name = "hip"
    in_ram = False

    @staticmethod
    def remedy(cause: str) -> str:
        if "hipErrorNoDevice" not in cause:
            return (
                "Install ROCm 6 or later, or set ROCM_PATH to it. hip-python loads only the unversioned "
                "libamdhip64.so, which a runtime-only package leaves out: add HIP's development package, or make "
                "$ROCM_PATH/lib/libamdhip64.so a link to the versioned file"
            )
        remedy = (
            "Check access to /dev/kfd and /dev/dri, and that ROCR_VISIBLE_DEVICES and HIP_VISIBLE_DEVICES leave a GPU"
        )
        if "GPU_PINNED_MIN_XFER_SIZE" in os.environ:
            remedy += (
                ". Unset GPU_PINNED_MIN_XFER_SIZE: ROCm 6.0 to 6.3 pin twice that many MiB for each GPU, and drop "
                "a GPU when they cannot"
            )
        return remedy

    def __init__(self) -> None:
        from hip import hip

        self.functions = function_names("hip") | {
            "copy": "hipMemcpyWithStream",
            "copy_blocking": "hipMemcpy",
            "fill_blocking": "hipMemset",
            "pin": "hipHostMalloc",
            "unpin": "hipHostFree",
        }
        self._runtime = Runtime(hip, "hip")
        (self._count,) = self._runtime.call("GetDeviceCount")
        (self._version,) = self._runtime.call("RuntimeGetVersion")
        if self._version // 10_000_000 < _OLDEST_MAJOR:
            raise DeviceError(f"HIP {self.version()} is too old")

    def devices(self) -> list[DeviceInfo]:
        return [self._describe(ordinal) for ordinal in range(self._count)]

    def _bus_id(self, ordinal: int) -> str:
        return str(self._runtime.call("DeviceGetPCIBusId", 64, ordinal)[0]).lower()

    def _describe(self, ordinal: int) -> DeviceInfo:
        call = self._runtime.call
        bus_id, total_bytes = self._bus_id(ordinal), call("DeviceTotalMem", ordinal)[0]
        attribute = self._runtime["DeviceAttribute_t"].hipDeviceAttributeIntegrated
        integrated = bool(call("DeviceGetAttribute", attribute, ordinal)[0]) or amdgpu.is_apu(bus_id)
        return DeviceInfo(
            ordinal,
            name=str(call("DeviceGetName", 256, ordinal)[0]),
            pci_bus_id=bus_id,
            total_bytes=total_bytes,
            integrated=integrated,
            numa_node=topology.numa_node(bus_id),
            slot_link=topology.slowest_link(bus_id, "max"),
            card_link=topology.slowest_link(bus_id, "max", card_only=True),
            carved_out=integrated and amdgpu.is_carved_out(bus_id, total_bytes),
        )

    def open(self, ordinal: int) -> HipDevice:
        return HipDevice(self._runtime, ordinal, self._bus_id(ordinal))

    def version(self) -> str:
        return f"{self._version // 10_000_000}.{self._version // 100_000 % 100}.{self._version % 100_000}"

    def drives_gpu(self) -> bool:
        return holds_open("/dev/kfd", "/dev/dxg")

    def busy_percent(self, device: DeviceInfo) -> int | None:
        return topology.pci_number(device.pci_bus_id, "gpu_busy_percent")
