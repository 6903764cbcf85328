"""The page cache: evicting a model, and measuring how much of it is there. Neither needs root."""

import contextlib
import mmap
import os
import resource
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import psutil

from gguf_profile.model import Model
from gguf_profile.ops import Ranges, in_files, range_bytes
from gguf_profile.storage import libc, residency
from gguf_profile.storage.filesystems import IN_RAM, OWN_CACHE, filesystem
from gguf_profile.storage.reading import opened
from gguf_profile.text import listed
from gguf_profile.units import MIB

COLD_AT_MOST, WARM_AT_LEAST = 0.02, 0.99
_PROBES, _ROUNDS = 256, 4
_PROBE_SECONDS = 0.25
_MAPPINGS, _HUGE_PAGE_BYTES = 16, 2 * MIB
_MAPPED_BYTES = 2 * _HUGE_PAGE_BYTES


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


def evict(model: Model) -> None:
    """Drop this model's pages. The kernel keeps those that a process has mapped, and says nothing."""
    for file in model.files:
        with opened(file) as descriptor:
            # It keeps dirty pages too, as of a model just downloaded. A read-only filesystem has none.
            with contextlib.suppress(OSError):
                os.fdatasync(descriptor)
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def why_unseen(model: Model) -> str | None:
    """Why the page cache tells nothing of whether this model is cached. None where it does."""
    if (kind := filesystem(model.path)) in OWN_CACHE:
        return f"{kind} keeps files in a cache of its own, which the page cache neither shows nor drops"
    # Every process has faulted by now.
    if not resource.getrusage(resource.RUSAGE_SELF).ru_minflt:
        return "this kernel counts no page faults, as in a gVisor sandbox, whose host keeps the cache"
    with opened(model.files[0]) as descriptor:
        if not residency.can_map(descriptor):
            return "its filesystem bypasses the page cache, as FUSE does with direct_io, and may have its own"
    return None


def resident_fraction(model: Model, ranges: Ranges) -> float | None:
    """The share of `ranges` in the page cache, from one random page in each of 256 equal parts.

    Where each page that is missing costs a seek, it settles for as few as 64 parts.
    """
    if not (total := range_bytes(ranges)) or why_unseen(model):
        return None
    # mincore takes a hole in such a file for a page that is missing.
    if filesystem(model.path) in IN_RAM and not psutil.swap_memory().used:
        return 1.0
    picks = ((np.arange(_PROBES) + np.random.default_rng().random(_PROBES)) * total / _PROBES).astype(np.int64)
    lengths = ranges[:, 1] - ranges[:, 0]
    part = np.searchsorted(lengths.cumsum(), picks, side="right")
    files, offsets = in_files(model, ranges[part, 1] - (lengths.cumsum()[part] - picks))
    deadline = time.monotonic() + _PROBE_SECONDS
    cached: list[bool] = []
    with contextlib.ExitStack() as stack:
        descriptors = {index: stack.enter_context(opened(model.files[index])) for index in set(files.tolist())}
        pages = [
            residency.Page(model.files[index], descriptors[index], offset - offset % mmap.PAGESIZE)
            for index, offset in zip(files.tolist(), offsets.tolist(), strict=True)
        ]
        for first in range(_ROUNDS):
            cached += residency.are_cached(pages[first::_ROUNDS])
            if time.monotonic() > deadline:
                break
    return sum(cached) / len(cached)


def map_ns_per_page(model: Model, ranges: Ranges) -> float | None:
    """The CPU time that mapping a page of these cached ranges takes. Unlike its folio's size, anyone can see it."""
    long = ranges[ranges[:, 1] - ranges[:, 0] >= _MAPPED_BYTES]
    if not len(long):
        return None
    # The stretches begin on huge pages, as a mapping of the whole file has them.
    begins = np.concatenate([np.arange(begin, end - _MAPPED_BYTES + 1, _MAPPED_BYTES) for begin, end in long])
    files, offsets = in_files(model, begins[:: -(-len(begins) // _MAPPINGS)])
    costs = []
    for index, offset in zip(files.tolist(), (offsets + -offsets % _HUGE_PAGE_BYTES).tolist(), strict=True):
        if offset + _HUGE_PAGE_BYTES <= model.files[index].bytes:
            with opened(model.files[index]) as descriptor:
                begun = time.thread_time_ns()
                address = libc.map_shared(descriptor, offset, _HUGE_PAGE_BYTES, mmap.MAP_POPULATE)
                costs.append(time.thread_time_ns() - begun)
                libc.munmap(address, _HUGE_PAGE_BYTES)
    return float(np.mean(costs)) * mmap.PAGESIZE / _HUGE_PAGE_BYTES if costs else None


def why_kept(model: Model) -> str:
    """Why evicting the model has left pages of it in the cache, and what to do."""
    if (kind := filesystem(model.path)) in IN_RAM:
        return f"It is on {kind}, a filesystem in RAM. To time a cold load, put it on the storage that it comes from"
    return (
        f"It is mapped by {listed(_mapped_by(model), 3) or 'another process'}. To time a cold load, stop what maps "
        "it, or profile a copy of the file on the same storage"
    )


def _mapped_by(model: Model) -> list[str]:
    """The processes that map the model, of those that this user may look into."""
    endings = [b" " + os.fsencode(file.path.resolve()) + b"\n" for file in model.files]
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):
            maps = Path(f"/proc/{process.pid}/maps").read_bytes()
            if any(ending in maps for ending in endings):
                found.append(f"process {process.pid} ({process.name()})")
    return found


def dropped_at_open(model: Model) -> bool:
    return not why_unseen(model) and residency.dropped_at_open(model.files[0])
