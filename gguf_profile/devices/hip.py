"""AMD GPUs, through hip-python."""

from gguf_profile.devices.protocol import DeviceError, DeviceInfo
from gguf_profile.devices.runtime import GpuDevice, Runtime, function_names, holds_open
from gguf_profile.system import topology

_OLDEST_MAJOR = 6


class HipDevice(GpuDevice):
    _PIN, _UNPIN = "HostMalloc", "HostFree"

    def __init__(self, runtime: Runtime, ordinal: int) -> None:
        super().__init__(runtime, ordinal)
        self._memcpy_with_stream = runtime["MemcpyWithStream"]
        self._memcpy = runtime["Memcpy"]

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
    remedy = (
        "Install ROCm 6 or later, or set ROCM_PATH to it; check access to /dev/kfd and /dev/dri, "
        "and that ROCR_VISIBLE_DEVICES and HIP_VISIBLE_DEVICES leave a GPU"
    )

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

    def _describe(self, ordinal: int) -> DeviceInfo:
        call = self._runtime.call
        bus_id = str(call("DeviceGetPCIBusId", 64, ordinal)[0]).lower()
        integrated = self._runtime["DeviceAttribute_t"].hipDeviceAttributeIntegrated
        return DeviceInfo(
            ordinal,
            name=str(call("DeviceGetName", 256, ordinal)[0]),
            pci_bus_id=bus_id,
            total_bytes=call("DeviceTotalMem", ordinal)[0],
            integrated=bool(call("DeviceGetAttribute", integrated, ordinal)[0]),
            numa_node=topology.numa_node(bus_id),
            slot_link=topology.slowest_link(bus_id, "max"),
            card_link=topology.slowest_link(bus_id, "max", card_only=True),
        )

    def open(self, ordinal: int) -> HipDevice:
        return HipDevice(self._runtime, ordinal)

    def version(self) -> str:
        return f"{self._version // 10_000_000}.{self._version // 100_000 % 100}.{self._version % 100_000}"

    def drives_gpu(self) -> bool:
        return holds_open("/dev/kfd", "/dev/dxg")

    def busy_percent(self, device: DeviceInfo) -> int | None:
        return topology.pci_number(device.pci_bus_id, "gpu_busy_percent")
