"""Reads a bounded distance ahead of a loader, for a model that the page cache cannot hold at once."""

import time
from collections.abc import Iterator, Sequence

from gguf_profile.model.table import ModelFile
from gguf_profile.program import routes
from gguf_profile.program.position import Move, ProcessTree
from gguf_profile.storage.file_set import FileSet
from gguf_profile.storage.read_ahead import Piece, ReadAhead
from gguf_profile.system.ram import available_ram
from gguf_profile.units import MIB

_LEAST_LEAD_BYTES, _LEAD_DEPTHS = 32 * MIB, 2
_SHARE_OF_RAM = 8
"""The kernel's list of pages to evict next may be far shorter than the free RAM."""
_RAMP = 4
_MOST_PASSES = 3
"""llama.cpp maps the model, copies from it and warms up. After that it serves, and reads only what it needs."""
_LOOK_SECONDS, _SEARCH_SECONDS, _SLOWEST_LOOK_SECONDS, _RAM_SECONDS = 0.002, 0.01, 0.1, 0.25
_IDLE_SECONDS, _START_SECONDS = 60, 600
_MEMORY = 0.8
"""How much of a route's detours so far still counts after each move."""


class Course:
    """From the loader's moves, what it will read next."""

    def __init__(self, files: Sequence[ModelFile]) -> None:
        self._files = files
        self._route = self._file_order = routes.file_order(files)
        self._detours: dict[routes.Route, float] = {}
        self.position = self._asked_to = self._credit_bytes = 0
        self.asked_bytes = 0

    def note(self, move: Move, lead_bytes: int) -> None:
        route = self._file_order if move.touched_bytes is not None else self._likeliest(move.position)
        here = route.distance(move.position)
        advance = here - route.distance(self.position)
        touched = abs(advance) if move.touched_bytes is None else move.touched_bytes
        # It reads further ahead the longer the loader keeps to the route, and not at all for one that mostly skips.
        if self.asked_bytes and route is self._route and abs(advance) <= 2 * lead_bytes:
            self._credit_bytes = min(lead_bytes, max(0, self._credit_bytes + 2 * touched - max(0, advance)))
            self._asked_to = max(self._asked_to, here)
        else:
            self._credit_bytes, self._asked_to = MIB, here
        self._route, self.position = route, move.position

    def pieces(self, lead_bytes: int) -> Iterator[Piece]:
        end = self._route.distance(self.position) + min(lead_bytes, _RAMP * self._credit_bytes)
        for piece in self._route.pieces(self._asked_to, end):
            self._asked_to += piece.bytes
            self.asked_bytes += piece.bytes
            yield piece

    def _likeliest(self, position: int) -> routes.Route:
        """The one along which the last moves were shortest."""
        if not self._detours:
            # Every loader reads the header first. Learning the tensors takes time, so it waits for a jump.
            if 0 <= position - self.position <= _LEAST_LEAD_BYTES:
                return self._file_order
            self._detours = dict.fromkeys([self._file_order, routes.largest_first(self._files)], 0.0)
        for route, detour in self._detours.items():
            self._detours[route] = _MEMORY * detour + abs(route.distance(position) - route.distance(self.position))
        return min(self._detours, key=self._detours.__getitem__)


def follow(loader: ProcessTree, files: FileSet) -> None:
    """Until the loader has gone quiet or ended, or turns out to use direct I/O."""
    course, ahead = Course(files.files), ReadAhead(files.advise, files.wait_for_end)
    moved, searched, measured, room_bytes, patience = time.monotonic(), 0.0, 0.0, 0, _START_SECONDS
    while not loader.uses_direct_io and course.asked_bytes < _MOST_PASSES * files.bytes:
        if (idle := (now := time.monotonic()) - moved) > patience or loader.has_ended:
            return
        if now - measured > _RAM_SECONDS:
            measured, room_bytes = now, available_ram().bytes
        lead_bytes = min(max(_LEAST_LEAD_BYTES, _LEAD_DEPTHS * ahead.depth.bytes), room_bytes // _SHARE_OF_RAM)
        move = loader.look(course.position - lead_bytes, course.position + 2 * lead_bytes)
        if not move and min(idle, now - searched) > _SEARCH_SECONDS:
            move, searched = loader.search(), time.monotonic()
        if move and not loader.uses_direct_io:
            course.note(move, lead_bytes)
            moved, patience = now, _IDLE_SECONDS
        ahead.ask(course.pieces(lead_bytes))
        if not ahead.collect():
            time.sleep(min(max(_LOOK_SECONDS, idle / 10), _SLOWEST_LOOK_SECONDS))
