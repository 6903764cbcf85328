"""How a time limit holds within one long operation.

A call cannot be stopped. One that would end well before the limit is made whole, just as with no limit. One that might
not is made in pieces, and ends with the piece in which the limit falls.
"""

import time
from collections.abc import Callable

from gguf_profile.units import MIB

LEAST_BYTES = MIB
"""The smallest piece. Pieces are multiples of it, as direct reads need."""
# Until calls have been timed, they are taken to be as slow as page faults on object storage, or as a poor link.
_STORAGE_BYTES_PER_NS, _MEMORY_BYTES_PER_NS = 0.01, 0.2
_GUESS_NS = 20_000_000
"""The guess weighs as much as calls that took this long."""
_UNEVEN_BYTES = 8 * MIB


class Pace:
    """Of one kind of call in one lane. `uneven`: cached bytes may give way to others at any point."""

    def __init__(self, from_storage: bool, uneven: bool) -> None:
        self._guess = _STORAGE_BYTES_PER_NS if from_storage else _MEMORY_BYTES_PER_NS
        self._uneven = uneven and from_storage
        self._bytes, self._ns = self._guess * _GUESS_NS, _GUESS_NS

    def count(self, size: int, duration_ns: int) -> None:
        self._bytes += size
        self._ns += duration_ns

    def safe_bytes(self, left_ns: int) -> int:
        """What one call can move in half of the time that is left."""
        size = self._bytes / self._ns * left_ns / 2
        if self._uneven:
            size = min(size, max(_UNEVEN_BYTES, self._guess * left_ns / 2))
        return max(1, int(size // LEAST_BYTES)) * LEAST_BYTES

    def run(self, piece: Callable[[int, int], object], size: int, stop_ns: Callable[[], int]) -> int:
        """Calls `piece` with each offset and length. Returns the bytes that were done."""
        done, now = 0, time.monotonic_ns()
        while done < size and not (done and now > stop_ns()):
            length = min(size - done, self.safe_bytes(stop_ns() - now))
            piece(done, length)
            before, now = now, time.monotonic_ns()
            self.count(length, now - before)
            done += length
        return done
