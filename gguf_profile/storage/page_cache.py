"""The page cache: evicting a model, and measuring how much of it is there. Neither needs root."""

import contextlib
import mmap
import os
import resource
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import psutil

from gguf_profile.model import Model
from gguf_profile.ops import Ranges, range_bytes

COLD_AT_MOST, WARM_AT_LEAST = 0.02, 0.99
_PROBES = 256
# ZFS keeps file data in a cache of its own, which the page cache neither shows nor drops.
_OWN_CACHE = {"zfs"}


def cache_label(resident_fraction: float | None) -> str:
    if resident_fraction is None:
        return "unknown"
    if resident_fraction <= COLD_AT_MOST:
        return "cold"
    return "warm" if resident_fraction >= WARM_AT_LEAST else "partial"


def common_label(labels: Iterable[str]) -> str:
    """The label of a pass whose nodes have these."""
    distinct = set(labels)
    return distinct.pop() if len(distinct) == 1 else "unknown" if "unknown" in distinct else "partial"


def filesystem(path: Path) -> str | None:
    real = path.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)]
    return max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype if mounts else None


def evict(model: Model) -> None:
    """Drop this model's pages. The kernel keeps those that a process has mapped, and says nothing."""
    for path, *_ in model.files:
        with path.open("rb", buffering=0) as file:
            # It keeps dirty pages too, as of a model just downloaded. A read-only filesystem has none.
            with contextlib.suppress(OSError):
                os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def resident_fraction(model: Model, ranges: Ranges) -> float | None:
    """The share of `ranges` in the page cache, from one random page in each of 256 equal parts.

    A page that takes a major fault was not cached. `mincore` would be exact, but tells a user who cannot
    write the file that all of it is resident; `RWF_NOWAIT` is refused by tmpfs and others.
    """
    if not (total := range_bytes(ranges)) or filesystem(model.path) in _OWN_CACHE:
        return None
    picks = ((np.arange(_PROBES) + np.random.default_rng().random(_PROBES)) * total / _PROBES).astype(np.int64)
    lengths = ranges[:, 1] - ranges[:, 0]
    part = np.searchsorted(lengths.cumsum(), picks, side="right")
    positions = ranges[part, 1] - (lengths.cumsum()[part] - picks)
    missing = 0
    for (path, size, _), start in zip(model.files, model.file_starts, strict=True):
        offsets = positions[(positions >= start) & (positions < start + size)] - start
        if len(offsets):
            pages, weights = np.unique(offsets - offsets % mmap.PAGESIZE, return_counts=True)
            missing += int(weights[_uncached(path, pages.tolist())].sum())
    return 1 - missing / _PROBES


def _uncached(path: Path, pages: list[int]) -> list[bool]:
    """Which pages were not cached. Those are dropped again, so the probe leaves the cache as it was."""
    missed = []
    with path.open("rb", buffering=0) as file:
        with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapping:
            mapping.madvise(mmap.MADV_RANDOM)
            for page in pages:
                before = resource.getrusage(resource.RUSAGE_THREAD).ru_majflt
                mapping[page]
                missed.append(resource.getrusage(resource.RUSAGE_THREAD).ru_majflt > before)
        for page, miss in zip(pages, missed, strict=True):
            if miss:
                os.posix_fadvise(file.fileno(), page, mmap.PAGESIZE, os.POSIX_FADV_DONTNEED)
    return missed
