"""Reads whole files into the page cache of this node, as far as they fit."""

import contextlib
import dataclasses
import itertools
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gguf_profile.errors import ProfileError
from gguf_profile.model.files import weight_files
from gguf_profile.storage.file_set import FileSet, sized
from gguf_profile.storage.read_ahead import Piece, ReadAhead
from gguf_profile.storage.residency import DROPPED_AT_OPEN
from gguf_profile.system.ram import Room, available_ram
from gguf_profile.units import format_size

_USABLE_SHARE = 0.9
"""Of the free RAM. The kernel starts to evict before the last of it is taken."""


@dataclass(frozen=True)
class NodePrefetch:
    """What one node has done."""

    host: str
    files: tuple[str, ...] = ()
    total_bytes: int = 0
    done_bytes: int = 0
    """Found in the cache, or read into it."""
    already_cached_bytes: int | None = 0
    """None where this user cannot see what is cached."""
    seconds: float = 0.0
    note: str | None = None
    error: str | None = None

    @property
    def complete(self) -> bool:
        return self.error is None and self.done_bytes == self.total_bytes

    @property
    def read_bytes(self) -> int | None:
        return None if self.already_cached_bytes is None else self.done_bytes - self.already_cached_bytes

    @property
    def gb_per_s(self) -> float | None:
        """Of what was read. Where that is unknown, of all that was done."""
        size = self.done_bytes if self.read_bytes is None else self.read_bytes
        return size / self.seconds / 1e9 if size and self.seconds else None


def usable_bytes(room: Room) -> int:
    return int(_USABLE_SHARE * room.bytes)


class Prefetching:
    """In a thread of its own, since one that waits for storage heeds no signal and answers no question."""

    def __init__(self, host: str, references: Sequence[str], stall_seconds: float) -> None:
        self._state = NodePrefetch(host)
        self._references, self._stall_seconds = references, stall_seconds
        self._begun = self._moved = time.monotonic()
        self._stopped = False
        self._ended = threading.Event()
        threading.Thread(target=self._run, name="gguf-profile-prefetch", daemon=True).start()

    def wait(self, seconds: float) -> tuple[NodePrefetch, bool]:
        """Its state after that long at most, and whether it has ended."""
        if self._ended.wait(seconds):
            return self._state, True
        if time.monotonic() - self._moved < self._stall_seconds:
            return self._state, False
        self.stop()
        hung = f"A read has hung for {self._stall_seconds:g} s. Check the model's storage, or raise --stall-timeout."
        return dataclasses.replace(self._state, error=hung), True

    def stop(self) -> None:
        self._stopped = True

    def _run(self) -> None:
        try:
            paths = [path for reference in self._references for path in weight_files(reference)]
            with contextlib.closing(FileSet(sized(paths))) as files:
                self._read(files)
        except Exception as error:
            self._state = dataclasses.replace(self._state, error=str(error) or repr(error))
        finally:
            self._ended.set()

    def _read(self, files: FileSet) -> None:
        names = tuple(str(file.path) for file in files.files)
        self._state = dataclasses.replace(self._state, files=names, total_bytes=files.bytes)
        if files.files and files.dropped_at_open(0):
            raise ProfileError(f"Nothing was read: {DROPPED_AT_OPEN}.")
        room, were_cached = available_ram(), dict[Piece, int | None]()

        sums = itertools.accumulate(piece.bytes for piece in files.pieces(files.bytes))
        fitting = sum(total <= usable_bytes(room) for total in sums)
        pieces = files.pieces(files.bytes)

        def missing() -> Iterator[Piece]:
            for piece in itertools.islice(pieces, fitting):
                if self._stopped:
                    return
                if (cached := files.cached_bytes(piece)) == piece.bytes:
                    self._count(piece, cached)
                else:
                    were_cached[piece] = cached
                    yield piece

        for piece in ReadAhead(files.request, files.wait).read(missing()):
            self._count(piece, were_cached.pop(piece))
        # The rest may be cached all the same, in RAM that is not free: locked, on tmpfs, or another cgroup's.
        for piece in pieces:
            if not self._stopped and files.cached_bytes(piece) == piece.bytes:
                self._count(piece, piece.bytes)
        if not self._state.complete:
            note = (
                f"Stopped at what fits: {room.limited_by} has {format_size(room.bytes)} of RAM free. To read ahead of "
                "a whole load, put `gguf-profile prefetch --` before the server's command."
            )
            self._state = dataclasses.replace(self._state, note=note)

    def _count(self, piece: Piece, cached_bytes: int | None) -> None:
        self._moved, before = time.monotonic(), self._state.already_cached_bytes
        self._state = dataclasses.replace(
            self._state,
            done_bytes=self._state.done_bytes + piece.bytes,
            already_cached_bytes=None if before is None or cached_bytes is None else before + cached_bytes,
            seconds=self._moved - self._begun,
        )
