"""Threads that read pieces of a model's files as fast as they can, for a set time."""

import contextlib
import ctypes
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from gguf_profile.errors import ProfileError
from gguf_profile.model import Model
from gguf_profile.ops import Ranges
from gguf_profile.replay.pages import huge_buffer
from gguf_profile.storage.reading import open_file, read_into
from gguf_profile.text import counted
from gguf_profile.units import format_size


class FileSpan(NamedTuple):
    file: int
    offset: int
    size: int


Read = Callable[[FileSpan, int], None]
"""Puts a piece at an address."""


class Readers(NamedTuple):
    threads: int
    size: int

    def __str__(self) -> str:
        return f"{counted(self.threads, 'thread')} of {format_size(self.size)}"


class Race(NamedTuple):
    """`arrivals` has each piece's end, on `time.monotonic`'s clock, and its bytes, in order."""

    readers: Readers
    begun: float
    arrivals: list[tuple[float, int]]


def pieces_of(model: Model, ranges: Ranges, size: int) -> Iterator[FileSpan]:
    """Aligned pieces that cover the ranges, each once."""
    for file, (start, entry) in enumerate(zip(model.file_starts, model.files, strict=True)):
        reached = 0
        for low, high in np.clip(ranges - start, 0, entry.bytes).tolist():
            for offset in range(max(reached, low - low % size), high if low < high else 0, size):
                reached = offset + size
                yield FileSpan(file, offset, size)


def bytes_in(model: Model, piece: FileSpan) -> int:
    return min(piece.size, model.files[piece.file].bytes - piece.offset)


@contextlib.contextmanager
def open_files(model: Model, flags: int = 0) -> Iterator[list[int]]:
    with contextlib.ExitStack() as stack:
        descriptors = []
        for file in model.files:
            descriptors.append(open_file(file, flags))
            stack.callback(os.close, descriptors[-1])
        yield descriptors


def reading(model: Model, descriptors: list[int]) -> Read:
    def read(piece: FileSpan, address: int) -> None:
        read_into(model.files[piece.file], descriptors[piece.file], piece.offset, address, piece.size)

    return read


def race(
    model: Model,
    read: Read,
    pieces: Iterator[FileSpan],
    readers: Readers,
    seconds: float,
    cpus: set[int],
    start: Callable[[], float] = time.monotonic,
) -> Race:
    """Read until the pieces or the time run out. Threads and buffers are ready before `start` is called."""
    first = list(itertools.islice(pieces, readers.threads))
    pieces = itertools.chain(first, pieces)
    lock, gate, deadline = threading.Lock(), threading.Event(), 0.0
    arrivals: list[tuple[float, int]] = []
    errors: list[Exception] = []

    def reader(address: int) -> None:
        gate.wait()
        try:
            os.sched_setaffinity(0, cpus)
            while deadline and not errors and (time.monotonic() < deadline or not arrivals):
                with lock:
                    piece = next(pieces, None)
                if piece is None:
                    return
                read(piece, address)
                arrivals.append((time.monotonic(), bytes_in(model, piece)))
        except (OSError, ProfileError) as error:
            errors.append(error)

    threads: list[threading.Thread] = []
    with huge_buffer(max(1, len(first)) * readers.size) as buffer:
        base = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
        try:
            for index in range(len(first)):
                thread = threading.Thread(target=reader, args=(base + index * readers.size,), daemon=True)
                thread.start()
                threads.append(thread)
            begun = start()
            deadline = begun + seconds
        except RuntimeError:
            # Fewer readers would give a ceiling that is too low.
            raise ProfileError(f"it cannot start {len(first)} threads. Raise `ulimit -u`") from None
        finally:
            gate.set()
            for thread in threads:
                thread.join()
    if errors:
        raise errors[0]
    return Race(readers._replace(threads=len(threads)), begun, sorted(arrivals))
