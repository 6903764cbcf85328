"""Reads a command's model into the page cache while the command runs."""

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Iterator, Sequence

from gguf_profile.errors import ProfileError
from gguf_profile.model import ollama
from gguf_profile.model.files import model_reference, weight_files
from gguf_profile.model.table import ModelFile
from gguf_profile.program.follow import follow
from gguf_profile.program.loaded_files import Command
from gguf_profile.program.position import ProcessTree
from gguf_profile.storage.file_set import FileSet, sized
from gguf_profile.storage.prefetch import usable_bytes
from gguf_profile.storage.read_ahead import Piece, ReadAhead
from gguf_profile.system.ram import available_ram
from gguf_profile.units import KIB, format_size

_HEAD_BYTES = 128 * KIB
_FIRST_CHECK_SECONDS, _CHECK_SECONDS = 0.02, 0.25
_DIRECT_IO = "the command uses direct I/O, which bypasses the page cache. Drop that to gain from prefetch."


def read_beside(pid: int, words: Sequence[str], models: Sequence[str], say: Callable[[str], None]) -> None:
    """`pid` runs the command `words`. `say` is given the reason whenever any of its models is not read."""
    try:
        command = Command(words, os.environ)
        if command.uses_direct_io:
            raise ProfileError(_DIRECT_IO)
        if not (models := models or command.models()):
            raise ProfileError("no model was found in the command. Name it first: prefetch MODEL -- COMMAND.")
        if found := sized(file.path for file in _files(models, say)):
            with contextlib.closing(FileSet(found)) as files:
                # Ollama's server loads its models, whatever command asks it to.
                _read(ProcessTree(pid, found), files, any(not model.startswith(ollama.PREFIX) for model in models))
    except (ProfileError, OSError) as error:
        say(str(error))


def _files(models: Sequence[str], say: Callable[[str], None]) -> Iterator[ModelFile]:
    for model in models:
        try:
            yield from sized(weight_files(model_reference(model)))
        except ProfileError as error:
            say(str(error))


def _read(loader: ProcessTree, files: FileSet, can_follow: bool) -> None:
    room_bytes = usable_bytes(available_ram())
    if not can_follow and files.bytes > room_bytes:
        for _ in _arrivals(files, room_bytes):
            pass
        raise ProfileError(f"only {format_size(room_bytes)} of the model fit in the free RAM, and were read.")
    # Where each opening empties the cache, only what is read after the loader's last one is of use.
    if files.bytes > room_bytes or files.dropped_at_open(0) or not _read_whole(loader, files):
        follow(loader, files)
    if loader.uses_direct_io:
        raise ProfileError(_DIRECT_IO)


def _read_whole(loader: ProcessTree, files: FileSet) -> bool:
    """False if it stopped short, as when the loader has taken the room."""
    checked, interval = time.monotonic(), _FIRST_CHECK_SECONDS
    for _ in _arrivals(files, files.bytes):
        if time.monotonic() - checked > interval:
            loader.find_descriptors()
            if loader.uses_direct_io or files.bytes > usable_bytes(available_ram()):
                return False
            checked, interval = time.monotonic(), min(2 * interval, _CHECK_SECONDS)
    return True


def _arrivals(files: FileSet, most_bytes: int) -> Iterator[Piece]:
    # A loader reads every file's header before any tensor, and would wait for each behind all that is under way.
    heads = (Piece(index, 0, min(_HEAD_BYTES, file.bytes)) for index, file in enumerate(files.files))
    pieces = itertools.chain(heads, files.pieces(most_bytes))
    missing = (piece for piece in pieces if files.cached_bytes(piece) != piece.bytes)
    return ReadAhead(files.request, files.wait_for_end).read(missing)
