"""Where in a model a running program is, from what /proc shows any process of the same user.

A program that reads has a position in each descriptor. One that maps the model has none, but its page table shows which
pages it has just touched. Positions count through the files laid end to end.
"""

import contextlib
import itertools
import mmap
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from gguf_profile.model.table import ModelFile
from gguf_profile.units import MIB

_CELL_BYTES = MIB
"""One page stands for this much of a mapping."""
_SAMPLED_CELLS = 2048
_ENTRY_BYTES, _PRESENT_BIT = 8, 63


class Move(NamedTuple):
    position: int
    touched_bytes: int | None = None
    """How much of the way there is now mapped. None for a read."""


class _Mapping(NamedTuple):
    pid: int
    origin: int
    """The address that position 0 would have."""
    begin: int
    end: int
    file: range


class ProcessTree:
    """A process and its descendants. Any of them may end, or close a file, at any time."""

    def __init__(self, pid: int, files: Sequence[ModelFile]) -> None:
        self._pid, self._family = pid, [pid]
        *starts, self._total_bytes = itertools.accumulate((file.bytes for file in files), initial=0)
        self._spans = {
            os.fsencode(file.path.resolve()): (start, start + file.bytes)
            for file, start in zip(files, starts, strict=True)
        }
        self._descriptors: dict[Path, int] = {}
        self._offsets: dict[Path, int] = {}
        self._mappings: list[_Mapping] = []
        self._present: dict[tuple[int, int, range], bytearray] = {}
        self.uses_direct_io = False

    @property
    def has_ended(self) -> bool:
        return not psutil.pid_exists(self._pid)

    def find_descriptors(self) -> None:
        self._descriptors = {}
        self._family = [self._pid]
        with contextlib.suppress(psutil.Error):
            self._family += {child.pid for child in psutil.Process(self._pid).children(recursive=True)} - {os.getpid()}
        for pid in self._family:
            with contextlib.suppress(OSError):
                for link in Path(f"/proc/{pid}/fd").iterdir():
                    with contextlib.suppress(OSError):
                        if span := self._spans.get(os.fsencode(link.readlink())):
                            info = Path(f"/proc/{pid}/fdinfo/{link.name}")
                            self.uses_direct_io |= bool(_offset_and_flags(info)[1] & os.O_DIRECT)
                            self._descriptors[info] = span[0]

    def search(self) -> Move | None:
        """Looks everywhere, which takes milliseconds."""
        self.find_descriptors()
        self._mappings = [mapping for pid in self._family for mapping in self._mappings_of(pid)]
        stride = max(1, self._total_bytes // _CELL_BYTES // _SAMPLED_CELLS)
        return self._touched(0, self._total_bytes, stride, self._total_bytes) or self._read()

    def look(self, position: int, reach_bytes: int) -> Move | None:
        """Looks only at the descriptors that it knows, and in the mappings around where it last was."""
        return self._touched(position - reach_bytes // 2, position + reach_bytes, 1, position) or self._read()

    def _mappings_of(self, pid: int) -> Iterator[_Mapping]:
        with contextlib.suppress(OSError):
            for line in Path(f"/proc/{pid}/maps").read_bytes().splitlines():
                addresses, _, offset, *_, name = line.split(maxsplit=5)
                if span := self._spans.get(name):
                    low, high = (int(address, 16) for address in addresses.split(b"-"))
                    begin = span[0] + int(offset, 16)
                    yield _Mapping(pid, low - begin, begin, min(begin + high - low, span[1]), range(*span))

    def _read(self) -> Move | None:
        move = None
        for info, start in self._descriptors.items():
            with contextlib.suppress(OSError):
                offset, _ = _offset_and_flags(info)
                if offset != self._offsets.get(info, 0):
                    self._offsets[info], move = offset, Move(start + offset)
        return move

    def _touched(self, begin: int, end: int, stride: int, since: int) -> Move | None:
        new, mapped = list[int](), list[int]()
        step = stride * _CELL_BYTES
        for mapping in self._mappings:
            first = max(begin, mapping.begin)
            if not (cells := range(first + -first % step, min(end, mapping.end), step)):
                continue
            if (key := (mapping.pid, mapping.origin, mapping.file)) not in self._present:
                self._present[key] = bytearray(len(mapping.file) // _CELL_BYTES + 1)
            present = self._present[key]
            with contextlib.suppress(OSError), Path(f"/proc/{mapping.pid}/pagemap").open("rb", 0) as pagemap:
                for cell in cells:
                    index = (cell - mapping.file.start) // _CELL_BYTES
                    was_present, present[index] = present[index], _is_present(pagemap.fileno(), mapping.origin + cell)
                    if present[index]:
                        (mapped if was_present else new).append(cell)
        if not new:
            return None
        # What is still mapped from an earlier pass is passed over unseen, and is no sign of skipping.
        last = max(new)
        return Move(last, len({*new, *(cell for cell in mapped if since < cell < last)}) * _CELL_BYTES)


def _is_present(pagemap: int, address: int) -> bool:
    entry = os.pread(pagemap, _ENTRY_BYTES, address // mmap.PAGESIZE * _ENTRY_BYTES)
    return bool(int.from_bytes(entry, sys.byteorder) >> _PRESENT_BIT)


def _offset_and_flags(info: Path) -> tuple[int, int]:
    _, offset, _, flags, *_ = info.read_bytes().split()
    return int(offset), int(flags, 8)
