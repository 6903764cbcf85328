"""Chooses the back end. A GPU whose runtime will not load is an error, never a quiet fall to RAM."""

from gguf_profile.devices.cuda import CudaBackend
from gguf_profile.devices.hip import HipBackend
from gguf_profile.devices.host import HostBackend
from gguf_profile.devices.protocol import Backend, DeviceError
from gguf_profile.system import topology

_GPU_BACKENDS: dict[str, type[HipBackend | CudaBackend]] = {"hip": HipBackend, "cuda": CudaBackend}
BACKENDS = (*_GPU_BACKENDS, "host")


def open_backend(name: str = "auto") -> Backend:
    """Start a runtime in this process, which must not fork afterwards."""
    if name == "host":
        return HostBackend()
    causes = {}
    for candidate in _GPU_BACKENDS if name == "auto" else [name]:
        try:
            backend = _GPU_BACKENDS[candidate]()
            if backend.devices():
                return backend
            causes[candidate] = "it lists no device"
        except (DeviceError, ImportError) as error:
            causes[candidate] = str(error)
    found = topology.compute_devices()
    for candidate, cause in causes.items():
        if name != "auto" or candidate in found:
            present = f"This machine has {found[candidate]}, but the" if candidate in found else "The"
            raise DeviceError(
                f"{present} {candidate} back end cannot use a GPU: {cause}. {_GPU_BACKENDS[candidate].remedy}. "
                "Or pass --backend host to time storage and RAM with no GPU."
            )
    return HostBackend()
