"""The model's own files from storage into RAM, by whichever readers suit that storage best."""

import itertools
import os

import numpy as np

from gguf_profile.ceilings.race import Race, Readers, open_files, pieces_of, race, reading
from gguf_profile.ceilings.rate import Rate, fastest
from gguf_profile.model import Model
from gguf_profile.replay import direct_block_bytes
from gguf_profile.storage import page_cache
from gguf_profile.storage.filesystems import IN_RAM, OWN_CACHE, filesystem
from gguf_profile.units import MIB

# A spinning disk likes one reader, whose requests stay in order; an SSD a few; striped or remote storage many.
_DIRECT = (Readers(1, 2 * MIB), Readers(8, 2 * MIB), Readers(32, MIB))
_BUFFERED = Readers(8, 4 * MIB)


def storage_ceiling(model: Model, seconds: float, cpus: set[int], may_evict: bool) -> Rate | None:
    """The best of several ways to read. None for a file that storage does not hold, or will not give uncached."""
    status = model.path.stat()
    if filesystem(model.path) in (*IN_RAM, *OWN_CACHE) or not status.st_nlink:
        return None
    total = model.file_starts[-1] + model.files[-1].bytes
    direct = _DIRECT if direct_block_bytes(model) else ()
    # Network filesystems often read ahead better than any direct reader, and local ones never do.
    buffered = may_evict and (os.major(status.st_dev) == 0 or not direct)
    share, rates = seconds / max(1, len(direct) + buffered), []
    for index, readers in enumerate(direct):
        # Each begins elsewhere, so that it does not find another's data in the disk's own cache.
        middle = total * index // len(direct) // readers.size * readers.size
        parts = (pieces_of(model, np.array([part]), readers.size) for part in ((middle, total), (0, middle)))
        with open_files(model, os.O_DIRECT) as descriptors:
            done = race(model, reading(model, descriptors), itertools.chain(*parts), readers, share, cpus)
        rates.append(_best_rate(done, "direct"))
    if buffered:
        page_cache.evict(model)
        whole = np.array([[0, total]])
        if page_cache.cache_label(page_cache.resident_fraction(model, whole)) == "cold":
            with open_files(model) as descriptors:
                pieces = pieces_of(model, whole, _BUFFERED.size)
                done = race(model, reading(model, descriptors), pieces, _BUFFERED, share, cpus)
            rates.append(_best_rate(done, "buffered"))
    return fastest(*rates)


def _best_rate(done: Race, how: str) -> Rate | None:
    """A long load does not feel the first requests' latency, so they are left out where enough others follow."""
    ends, sizes = zip(*done.arrivals, strict=True)
    method, first = f"{how}, {done.readers}", done.readers.threads
    whole = Rate(sum(sizes), ends[-1] - done.begun, method)
    if len(ends) < 4 * first:
        return whole
    return fastest(whole, Rate(sum(sizes[first:]), ends[-1] - ends[first - 1], method))
