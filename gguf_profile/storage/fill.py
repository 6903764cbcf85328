"""Reads a model into the page cache, as `cat` would leave it.

How a page got there sets the size of its folio, and with that a warm load's time. A plain sequential read makes large
folios. Parallel readers and `WILLNEED` make small ones.
"""

import contextlib
import itertools
import math
import time
from collections.abc import Iterator, Sequence

import numpy as np

from gguf_profile.model import Model
from gguf_profile.ops import Ranges, merge_ranges, without
from gguf_profile.storage import page_cache
from gguf_profile.storage.filesystems import filesystem, has_small_folios
from gguf_profile.storage.read_ahead import Piece, ReadAhead, advise, pieces_of
from gguf_profile.storage.reading import opened, read_into
from gguf_profile.units import MIB

_READ_BYTES, _LONGEST_TURN = MIB, 32


def fill(model: Model, shares: Sequence[Ranges], seconds: float | None = None) -> Iterator[tuple[int, int]]:
    """Yields each range as it is read. The shares take turns, so that each has a part when `seconds` are over."""
    distinct = [without(share, merge_ranges(shares[:index])) for index, share in enumerate(shares)]
    pieces = _in_turns([_pieces(model, share) for share in distinct])
    # Where that costs no folios, requests ahead of the reader hide the storage's latency, and keep to file order.
    advises = has_small_folios(filesystem(model.path)) and not page_cache.why_unseen(model)
    begun, done_bytes = time.monotonic(), 0
    buffer = np.empty(_READ_BYTES, np.uint8)

    def request(piece: Piece) -> None:
        if advises:
            advise(descriptors[piece.file], piece)

    def read(piece: Piece) -> None:
        read_into(model.files[piece.file], descriptors[piece.file], piece.offset, int(buffer.ctypes.data), piece.bytes)

    def most_bytes() -> float:
        """No more is asked for than will arrive in time. The first bytes may have been cached, so it starts low."""
        spent = time.monotonic() - begun
        if seconds is not None and spent >= seconds:
            return 0
        in_time = math.inf if seconds is None else done_bytes * (seconds - spent) / spent / 2
        return 1 + (min(done_bytes, in_time) if advises else 0)

    with contextlib.ExitStack() as stack:
        descriptors = [stack.enter_context(opened(file)) for file in model.files]
        ahead = ReadAhead(request, read)
        for first in itertools.islice(pieces, sum(len(share) > 0 for share in distinct)):
            ahead.add(first)
        while piece := ahead.collect():
            done_bytes += piece.bytes
            yield model.file_starts[piece.file] + piece.offset, model.file_starts[piece.file] + piece.end
            ahead.ask(pieces, most_bytes())


def _pieces(model: Model, ranges: Ranges) -> Iterator[Piece]:
    for index, (file, start) in enumerate(zip(model.files, model.file_starts, strict=True)):
        for begin, end in np.clip(ranges - start, 0, file.bytes).tolist():
            yield from pieces_of(index, begin, end, _READ_BYTES)


def _in_turns(streams: Sequence[Iterator[Piece]]) -> Iterator[Piece]:
    """Turns grow, since each costs a disk a seek."""
    length = 1
    while pieces := [piece for stream in streams for piece in itertools.islice(stream, length)]:
        yield from pieces
        length = min(2 * length, _LONGEST_TURN)
