"""Which filesystem holds a file, and how each kind caches it."""

from pathlib import Path

import psutil

OWN_CACHE = ("gpfs", "zfs")
"""Filesystems that keep file data in a cache of their own."""
IN_RAM = ("ramfs", "tmpfs")
ON_LOCAL_DISK = ("bcachefs", "btrfs", "erofs", "ext4", "overlay", "xfs")


def filesystem(path: Path) -> str | None:
    real = path.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)]
    return max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype if mounts else None


def has_small_folios(filesystem: str | None) -> bool:
    """Whether its cache is the same however it was filled."""
    return (filesystem or "").startswith(("fuse", "virtiofs"))
