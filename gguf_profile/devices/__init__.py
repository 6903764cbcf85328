"""One small protocol over HIP, CUDA and RAM, and what the machine says of its devices."""

from gguf_profile.devices.backends import BACKENDS, describe_backend, open_backend
from gguf_profile.devices.protocol import Backend, Device, DeviceError, DeviceInfo, Memory, Stopwatch

__all__ = [
    "BACKENDS",
    "Backend",
    "Device",
    "DeviceError",
    "DeviceInfo",
    "Memory",
    "Stopwatch",
    "describe_backend",
    "open_backend",
]
