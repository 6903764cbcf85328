"""With no GPU, cuda-bindings still checks each call's name and arguments before it finds no driver."""

import sys

SCRIPT = """
import inspect, types
import cuda.bindings
from cuda.bindings import runtime as real
from gguf_profile.devices import Device, DeviceError
from gguf_profile.devices.cuda import CudaBackend

OUTPUTS = {
    "cudaGetDeviceCount": [1],
    "cudaGetDeviceProperties": [real.cudaDeviceProp()],
    "cudaDriverGetVersion": [13000],
    "cudaStreamCreateWithFlags": [real.cudaStream_t(0)],
    "cudaEventCreateWithFlags": [real.cudaEvent_t(0)],
    "cudaEventElapsedTime": [1.5],
    "cudaMalloc": [4096],
    "cudaHostAlloc": [8192],
    "cudaMemGetInfo": [1, 2],
}
failing = False


def succeeding(name):
    if not inspect.isroutine(function := getattr(real, name)):
        return function

    def call(*arguments):
        status, *outputs = function(*arguments)
        assert len(outputs) == len(OUTPUTS.get(name, [])), name
        return (status, *outputs) if failing else (real.cudaError_t.cudaSuccess, *OUTPUTS.get(name, []))

    return call


cuda.bindings.runtime = types.ModuleType("runtime")
cuda.bindings.runtime.__getattr__ = succeeding
backend = CudaBackend()
print(backend.version(), backend.devices()[0].pci_bus_id)
device = backend.open(0)
event = device.create_event()
for name, method in inspect.getmembers(Device, inspect.isfunction):
    if not name.startswith("_"):
        kinds = [one.annotation for one in inspect.signature(method).parameters.values()][1:]
        getattr(device, name)(*({int: 64, bool: True, list[int]: [64]}.get(kind, event) for kind in kinds))
watch = device.stopwatch(1)
watch.copy_async(4096, 8192, 64)
assert watch.durations_ns() == [1.5e6]
watch.close()
assert backend.busy_percent(backend.devices()[0]) is None
failing = True
try:
    device.copy(4096, 8192, 64)
except DeviceError as error:
    print(error)
"""


def test_every_device_method_makes_calls_that_the_real_binding_accepts(cli):
    lines = cli("-c", SCRIPT, command=[sys.executable]).out.splitlines()
    assert lines[0] == "13.0 0000:00:00.0"
    assert lines[1].startswith("cudaMemcpyAsync failed with cudaError")
