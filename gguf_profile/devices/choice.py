"""Which of a node's devices a run may use."""

from collections.abc import Sequence

from gguf_profile.devices.host import MAX_DEVICES
from gguf_profile.devices.protocol import DeviceInfo
from gguf_profile.errors import ProfileError, UsageError
from gguf_profile.text import counted, listed


def offered_devices(
    backend: str, in_ram: bool, present: Sequence[DeviceInfo], count: int | None, ids: Sequence[int] | None
) -> list[DeviceInfo]:
    """One entry for each worker: `count` of them, or all that there are."""
    if max(count or 0, len(ids or ())) > MAX_DEVICES:
        raise UsageError(f"One node runs at most {MAX_DEVICES} devices. Ask for fewer, or use a cluster.")
    if in_ram:
        offered = [present[0]] * (len(ids) if ids else count or 1)
    elif ids:
        if absent := [number for number in ids if number >= len(present)]:
            raise ProfileError(
                f"--device-ids names GPU {listed(absent)}, and {backend} finds {counted(len(present), 'GPU')}, "
                "numbered from 0. `gguf-profile devices` lists them."
            )
        offered = [present[number] for number in ids]
    else:
        offered = [device for device in present if not device.integrated] or list(present)
    if count and count > len(offered):
        source = "--device-ids names" if ids else f"{backend} finds"
        raise ProfileError(
            f"{counted(count, 'device')} asked for, and {source} {counted(len(offered), 'usable GPU')}. Pass "
            f"--devices {len(offered)}, or share a GPU among processes with --device-ids 0,0."
        )
    return offered[:count]
