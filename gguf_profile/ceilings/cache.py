"""The cached model into small buffers, by all of a node's workers at once."""

import contextlib
import ctypes
import itertools
import time
from collections.abc import Callable, Sequence

from gguf_profile.ceilings.race import FileSpan, Readers, bytes_in, open_files, pieces_of, race, reading
from gguf_profile.ceilings.rate import Rate, fastest
from gguf_profile.model import Model
from gguf_profile.ops import Ranges
from gguf_profile.storage import libc, page_cache
from gguf_profile.units import GIB, KIB

_PIECE_BYTES = 512 * KIB
_MOST_THREADS = 16
_MOST_BYTES = 4 * GIB
_SET_UP_SECONDS = 0.01


def cache_rates(
    model: Model, ranges: Ranges, seconds: float, cpus: set[int], threads: int, room: int, start: Callable[[], float]
) -> list[Rate]:
    """One worker's rate by `read`, and then through a mapping, each timed from an instant that all workers share.

    It first reads what it can in a third of the time, cached or not, and then only that again.
    """
    if page_cache.why_unseen(model) or page_cache.dropped_at_open(model):
        start()
        return []
    readers, share = Readers(min(threads, _MOST_THREADS), _PIECE_BYTES), seconds / 3
    most = max(1, min(_MOST_BYTES, room // 2) // _PIECE_BYTES)
    pieces = list(itertools.islice(pieces_of(model, ranges, _PIECE_BYTES), most))
    with open_files(model) as descriptors, contextlib.ExitStack() as stack:
        read, mappings = reading(model, descriptors), []
        cached = pieces[: len(race(model, read, iter(pieces), readers, share, cpus).arrivals)]
        for file, descriptor in zip(model.files, descriptors, strict=True):
            mappings.append(libc.map_shared(descriptor, 0, file.bytes))
            stack.callback(libc.munmap, mappings[-1], file.bytes)

        def copy(piece: FileSpan, address: int) -> None:
            ctypes.memmove(address, mappings[piece.file] + piece.offset, bytes_in(model, piece))

        origin, rates = start(), []
        for turn, (how, way) in enumerate((("read", read), ("mapped", copy))):
            at = origin + turn * share + (turn + 1) * _SET_UP_SECONDS
            done = race(model, way, itertools.cycle(cached), readers, share, cpus, _sleeping_until(at))
            ends, sizes = zip(*done.arrivals, strict=True)
            rates.append(Rate(sum(sizes), ends[-1] - at, f"{how}, {done.readers}"))
        return rates


def _sleeping_until(at: float) -> Callable[[], float]:
    def start() -> float:
        time.sleep(max(0, at - time.monotonic()))
        return at

    return start


def cache_ceiling(workers: Sequence[Sequence[Rate]]) -> Rate | None:
    """A node's, from each of its workers' `cache_rates`."""
    each = f" in each of {len(workers)} workers" if len(workers) > 1 else ""
    together = (
        Rate(sum(rate.bytes for rate in way), max(rate.seconds for rate in way), way[0].method + each)
        for way in zip(*workers, strict=False)
    )
    return fastest(*together)
