"""A worker's task of watching GPUs for another job's work, before any worker opens them."""

from collections.abc import Mapping

from gguf_profile.agent.session import Session
from gguf_profile.devices import DeviceInfo
from gguf_profile.devices.busy import stays_busy


def watch_gpus(session: Session, devices: Mapping[int, DeviceInfo]) -> dict[int, str]:
    """The evidence against each device that has any, by its number on its node."""
    backend = session.hardware.backend
    return {number: evidence for number, info in devices.items() if (evidence := stays_busy(backend, info))}
