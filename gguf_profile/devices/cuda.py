"""NVIDIA GPUs, through cuda-bindings."""

from gguf_profile.devices.protocol import DeviceInfo
from gguf_profile.devices.runtime import GpuDevice, Runtime, function_names, holds_open
from gguf_profile.system import topology


class CudaBackend:
    name = "cuda"
    in_ram = False

    @staticmethod
    def remedy(cause: str) -> str:
        return (
            "Install this package's cuda extra, with a cuda-bindings whose major version the NVIDIA driver "
            "supports, and check that CUDA_VISIBLE_DEVICES leaves a GPU"
        )

    def __init__(self) -> None:
        from cuda.bindings import runtime

        self.functions = function_names("cuda")
        self._runtime = Runtime(runtime, "cuda")
        (self._count,) = self._runtime.call("GetDeviceCount")

    def devices(self) -> list[DeviceInfo]:
        return [self._describe(ordinal) for ordinal in range(self._count)]

    def _describe(self, ordinal: int) -> DeviceInfo:
        (properties,) = self._runtime.call("GetDeviceProperties", ordinal)
        bus_id = f"{properties.pciDomainID:04x}:{properties.pciBusID:02x}:{properties.pciDeviceID:02x}.0"
        return DeviceInfo(
            ordinal,
            name=properties.name.partition(b"\0")[0].decode(errors="replace"),
            pci_bus_id=bus_id,
            total_bytes=properties.totalGlobalMem,
            integrated=bool(properties.integrated),
            numa_node=topology.numa_node(bus_id),
            slot_link=topology.slowest_link(bus_id, "max"),
            card_link=topology.slowest_link(bus_id, "max", card_only=True),
        )

    def open(self, ordinal: int) -> GpuDevice:
        return GpuDevice(self._runtime, ordinal)

    def version(self) -> str:
        (version,) = self._runtime.call("DriverGetVersion")
        return f"{version // 1000}.{version % 1000 // 10}"

    def drives_gpu(self) -> bool:
        return holds_open("/dev/nvidiactl", "/dev/dxg")

    def busy_percent(self, device: DeviceInfo) -> int | None:
        try:
            import pynvml
        except ImportError:
            return None
        try:
            pynvml.nvmlInit()
            handle = pynvml.nvmlDeviceGetHandleByPciBusId(device.pci_bus_id)
            return int(pynvml.nvmlDeviceGetUtilizationRates(handle).gpu)
        except pynvml.NVMLError:
            return None
