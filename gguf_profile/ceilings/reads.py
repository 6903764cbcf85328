"""The model's own files into RAM, by parallel readers: from storage, and from the page cache."""

import contextlib
import errno
import itertools
import mmap
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from gguf_profile.ceilings.rate import Rate, fastest
from gguf_profile.model import Model
from gguf_profile.ops import Ranges
from gguf_profile.replay.pages import huge_buffer
from gguf_profile.storage import page_cache
from gguf_profile.text import counted
from gguf_profile.units import GIB, KIB, MIB, format_size

# Threads and read sizes: a local SSD likes the first, and striped or remote storage the deeper second.
_DIRECT = ((8, 2 * MIB), (32, MIB))
_BUFFERED = (8, 4 * MIB)
_CACHED_BYTES = 512 * KIB
_MAX_CACHE_THREADS = 16
_MAX_CACHED_BYTES = 4 * GIB

Piece = tuple[int, int]
"""A file, and an offset in it."""
Read = Callable[[Piece, memoryview], int]


def _pieces(model: Model, ranges: Ranges, size: int) -> Iterator[Piece]:
    """Aligned pieces that cover the ranges, each once."""
    for file, (start, entry) in enumerate(zip(model.file_starts, model.files, strict=True)):
        reached = 0
        for low, high in np.clip(ranges - start, 0, entry.bytes).tolist():
            for offset in range(max(reached, low - low % size), high if low < high else 0, size):
                reached = offset + size
                yield file, offset


def _race(
    read: Read, pieces: Iterator[Piece], how: str, threads: int, size: int, seconds: float, cpus: set[int]
) -> Rate:
    """Read until the pieces or the time run out. Threads and buffers are ready before the clock starts."""
    first = list(itertools.islice(pieces, threads))
    threads, pieces = len(first), itertools.chain(first, pieces)
    lock, begun = threading.Lock(), []
    gate = threading.Barrier(threads, lambda: begun.append(time.perf_counter()))

    def reader(index: int) -> tuple[int, float]:
        with whole[index * size : (index + 1) * size] as buffer:
            gate.wait()
            os.sched_setaffinity(0, cpus)
            done = 0
            while (now := time.perf_counter()) < begun[0] + seconds or not done:
                with lock:
                    piece = next(pieces, None)
                if piece is None:
                    break
                done += read(piece, buffer)
            return done, now

    with huge_buffer(threads * size) as whole, ThreadPoolExecutor(threads) as pool:
        sizes, ends = zip(*pool.map(reader, range(threads)), strict=True)
    return Rate(sum(sizes), max(ends) - begun[0], f"{how}, {counted(threads, 'thread')} of {format_size(size)}")


@contextlib.contextmanager
def _reading(model: Model, flags: int = 0) -> Iterator[Read]:
    with contextlib.ExitStack() as stack:
        files = []
        for entry in model.files:
            files.append(os.open(entry.path, os.O_RDONLY | flags))
            stack.callback(os.close, files[-1])
        yield lambda piece, buffer: os.preadv(files[piece[0]], [buffer], piece[1])


@contextlib.contextmanager
def _mapping(model: Model) -> Iterator[Read]:
    with contextlib.ExitStack() as stack:
        maps = []
        for entry in model.files:
            with entry.path.open("rb") as file:
                maps.append(stack.enter_context(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)))

        def copy(piece: Piece, buffer: memoryview) -> int:
            source = np.frombuffer(maps[piece[0]], np.uint8)[piece[1] : piece[1] + len(buffer)]
            np.copyto(np.frombuffer(buffer, np.uint8, len(source)), source)
            return len(source)

        yield copy


def _from(ranges: Ranges, share: float) -> Ranges:
    """The later part of the ranges, so that one trial does not find another's data in the disk's own cache."""
    start = int(ranges[0, 0] + share * (ranges[-1, 1] - ranges[0, 0]))
    return np.maximum(ranges[ranges[:, 1] > start], start)


def storage_ceiling(model: Model, seconds: float, cpus: set[int], may_evict: bool) -> Rate | None:
    """The best of several ways to read. None for a file that storage does not hold, or will not give uncached."""
    if page_cache.filesystem(model.path) in ("tmpfs", "ramfs", "zfs") or not model.path.stat().st_nlink:
        return None
    whole = np.array([[0, model.file_starts[-1] + model.files[-1].bytes]])
    # Network filesystems often read ahead better than any direct reader, and local ones never do.
    remote = os.major(model.path.stat().st_dev) == 0
    share, rates = seconds / (len(_DIRECT) + remote), []
    try:
        with _reading(model, os.O_DIRECT) as read:
            for index, (threads, size) in enumerate(_DIRECT):
                parts = (_from(whole, index / len(_DIRECT)), whole * index // len(_DIRECT))
                pieces = itertools.chain.from_iterable(_pieces(model, part, size) for part in parts)
                rates.append(_race(read, pieces, "direct", threads, size, share, cpus))
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
    if may_evict and (remote or not rates):
        page_cache.evict(model)
        if page_cache.cache_label(page_cache.resident_fraction(model, whole)) == "cold":
            with _reading(model) as read:
                in_order = _pieces(model, whole, _BUFFERED[1])
                rates.append(_race(read, in_order, "buffered", *_BUFFERED, share if rates else seconds, cpus))
    return fastest(*rates)


def cache_ceiling(model: Model, ranges: Ranges, seconds: float, cpus: set[int], room: int) -> Rate | None:
    """The first trial reads what it can in its time, cached or not. The others read just that again."""
    threads = min(len(cpus), _MAX_CACHE_THREADS)
    limit = max(1, min(_MAX_CACHED_BYTES, room // 2) // _CACHED_BYTES)
    pieces = list(itertools.islice(_pieces(model, ranges, _CACHED_BYTES), limit))
    rest = iter(pieces)
    with _reading(model) as read, _mapping(model) as copy:
        first = _race(read, rest, "read", threads, _CACHED_BYTES, seconds / 3, cpus)
        cached = pieces[: len(pieces) - len(list(rest))]
        again = [
            _race(way, iter(cached), how, threads, _CACHED_BYTES, seconds / 3, cpus)
            for how, way in (("read", read), ("mapped", copy))
        ]
    return fastest(first, *again)
