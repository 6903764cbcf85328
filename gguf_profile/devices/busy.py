"""Tells another job from a desktop, which holds a little memory and works in bursts."""

import time

from gguf_profile.devices.protocol import Backend, DeviceInfo, Memory
from gguf_profile.units import GIB, format_size

_BUSY_PERCENT = 50
_SAMPLES, _SAMPLE_SECONDS = 12, 0.1
_DESKTOP_BYTES = (3 * GIB // 2, 4 * GIB)
_CONTEXT_BYTES = 3 * GIB // 4


def memory_held(device: DeviceInfo, memory: Memory | None, own_processes: int) -> str | None:
    """The evidence that another job holds the device's memory, or None."""
    if not memory or (device.integrated and not device.carved_out):
        return None
    least, most = _DESKTOP_BYTES
    allowed = min(max(memory.total_bytes // 3, least), most) + _CONTEXT_BYTES * (own_processes - 1)
    used = memory.total_bytes - memory.free_bytes
    return f"{format_size(used)} of its {format_size(memory.total_bytes)} is in use" if used > allowed else None


def stays_busy(backend: Backend, device: DeviceInfo) -> str | None:
    """The evidence that another job computes on the device, or None.

    On RDNA3 and RDNA4 an idle HIP queue reads as 100% busy, so none of ours may exist on the card yet.
    """
    lowest = 100
    for _ in range(_SAMPLES):
        lowest = min(lowest, backend.busy_percent(device) or 0)
        if lowest < _BUSY_PERCENT:
            return None
        time.sleep(_SAMPLE_SECONDS)
    return f"it stayed at least {lowest}% busy for a second"
