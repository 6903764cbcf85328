"""Reads a model into the page cache, as `cat` would leave it.

How a page got there sets the size of its folio, and with that a warm load's time. A plain sequential read makes large
folios. Parallel readers and `WILLNEED` make small ones.
"""

import collections
import contextlib
import itertools
import math
import os
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gguf_profile.model import Model
from gguf_profile.ops import Ranges, merge_ranges, without
from gguf_profile.storage import page_cache
from gguf_profile.storage.reading import opened, read_into
from gguf_profile.units import KIB, MIB

_READ_BYTES, _LONGEST_TURN = MIB, 32
# The kernel cuts a larger request down to the read-ahead, and says nothing.
_ADVICE_BYTES = 128 * KIB
_MOST_AHEAD_BYTES = 64 * MIB


class Piece(NamedTuple):
    file: int
    offset: int
    bytes: int


def has_small_folios(filesystem: str | None) -> bool:
    """Whether its cache is the same however it was filled."""
    return (filesystem or "").startswith(("fuse", "virtiofs"))


def fill(model: Model, shares: Sequence[Ranges], seconds: float | None = None) -> Iterator[tuple[int, int]]:
    """Yields each range as it is read. The shares take turns, so that each has a part when `seconds` are over."""
    distinct = [without(share, merge_ranges(shares[:index])) for index, share in enumerate(shares)]
    pieces = _in_turns([_pieces(model, share) for share in distinct])
    # Where that costs no folios, requests ahead of the reader hide the storage's latency, and keep to file order.
    advises = has_small_folios(page_cache.filesystem(model.path)) and not page_cache.why_unseen(model)
    least, begun, done_bytes = sum(len(share) > 0 for share in distinct), time.monotonic(), 0
    buffer = np.empty(_READ_BYTES, np.uint8)
    asked: collections.deque[Piece] = collections.deque()
    with contextlib.ExitStack() as stack:
        descriptors = [stack.enter_context(opened(file)) for file in model.files]
        while True:
            spent = time.monotonic() - begun
            if seconds is not None and spent >= seconds:
                wanted = 0
            else:
                # No more is asked for than will arrive in time. The first bytes may have been cached, so it starts low.
                in_time = math.inf if seconds is None else done_bytes * (seconds - spent) / spent / 2
                ahead_bytes = min(_MOST_AHEAD_BYTES, done_bytes, in_time) if advises else 0
                wanted = 1 + int(ahead_bytes // _READ_BYTES) - len(asked)
            for piece in itertools.islice(pieces, max(least, wanted)):
                asked.append(piece)
                if advises:
                    _advise(descriptors[piece.file], piece)
            if not asked:
                return
            least, (file, offset, size) = 0, asked.popleft()
            read_into(model.files[file], descriptors[file], offset, int(buffer.ctypes.data), size)
            done_bytes += size
            yield model.file_starts[file] + offset, model.file_starts[file] + offset + size


def _advise(descriptor: int, piece: Piece) -> None:
    end = piece.offset + piece.bytes
    for offset in range(piece.offset - piece.offset % _ADVICE_BYTES, end, _ADVICE_BYTES):
        os.posix_fadvise(descriptor, offset, _ADVICE_BYTES, os.POSIX_FADV_WILLNEED)


def _pieces(model: Model, ranges: Ranges) -> Iterator[Piece]:
    for index, (file, start) in enumerate(zip(model.files, model.file_starts, strict=True)):
        for begin, end in np.clip(ranges - start, 0, file.bytes).tolist():
            for offset in range(begin, end, _READ_BYTES):
                yield Piece(index, offset, min(_READ_BYTES, end - offset))


def _in_turns(streams: Sequence[Iterator[Piece]]) -> Iterator[Piece]:
    """Turns grow, since each costs a disk a seek."""
    length = 1
    while pieces := [piece for stream in streams for piece in itertools.islice(stream, length)]:
        yield from pieces
        length = min(2 * length, _LONGEST_TURN)
