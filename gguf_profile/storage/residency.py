"""Whether single pages of a file are in the page cache, for any user who can read it.

`mincore` answers with no I/O, but tells a user who cannot write the file that all of it is resident. `cachestat`
refuses that user, and FUSE and tmpfs refuse `RWF_NOWAIT`. What is left is to fault the page in, and drop it again.
"""

import contextlib
import ctypes
import errno
import io
import mmap
import os
import resource
import threading
from collections.abc import Sequence
from typing import NamedTuple

from gguf_profile.errors import ProfileError
from gguf_profile.model.table import ModelFile
from gguf_profile.storage import libc
from gguf_profile.storage.reading import opened, read_into
from gguf_profile.units import GIB

DROPPED_AT_OPEN = (
    "the model's filesystem drops a file's page cache each time that it is opened, so every load is cold. Mount it so "
    "that it keeps the cache (FUSE's kernel_cache or auto_cache), or copy the model to a local disk"
)
# Only the lowest bit of a page's state has a meaning.
_MISSING = bytes(range(0, 256, 2))


class Page(NamedTuple):
    file: ModelFile
    descriptor: int
    offset: int

    def read(self) -> None:
        byte = ctypes.c_char()
        read_into(self.file, self.descriptor, self.offset, ctypes.addressof(byte), 1)


def can_map(descriptor: int) -> bool:
    try:
        with libc.mapped(descriptor, 0):
            return True
    except OSError as error:
        if error.errno != errno.ENODEV:
            raise
        return False


def are_cached(pages: Sequence[Page]) -> list[bool]:
    """Leaves the cache as it was."""
    files = {page.descriptor: page.file for page in pages}
    if all(mincore_is_truthful(file, descriptor) for descriptor, file in files.items()):
        return [cached_bytes(page.descriptor, page.offset, 1) > 0 for page in pages]
    missing = _fault_all(list(dict.fromkeys(pages)))
    return [page not in missing for page in pages]


def dropped_at_open(file: ModelFile) -> bool:
    """Whether opening a file empties its cache, as FUSE does unless it is mounted to keep it."""
    with opened(file) as descriptor:
        page = Page(file, descriptor, 0)
        page.read()
        if not are_cached([page])[0]:
            return False
        with opened(file):
            return not are_cached([page])[0]


def cached_bytes(descriptor: int, offset: int, size: int) -> int:
    """By the word of `mincore`, from the start of a page."""
    states = ctypes.create_string_buffer(-(-size // mmap.PAGESIZE))
    with libc.mapped(descriptor, offset, size) as address:
        if libc.mincore(address, size, states):
            return size
    return min(size, len(states.raw.translate(None, _MISSING)) * mmap.PAGESIZE)


def mincore_is_truthful(file: ModelFile, descriptor: int) -> bool:
    """Where it is not, it finds even a page far beyond the file's end."""
    return not cached_bytes(descriptor, (file.bytes // GIB + 2) * GIB, 1)


def _fault_all(pages: Sequence[Page]) -> set[Page]:
    """Those that were not cached. All wait for storage at once, in as many threads as can be started."""
    waiting, missing = iter(pages), set()
    errors: list[Exception] = []
    threads: list[threading.Thread] = []

    def work() -> None:
        try:
            for page in waiting:
                if _faults_from_storage(page):
                    missing.add(page)
        except (OSError, ProfileError) as error:
            errors.append(error)

    with contextlib.suppress(RuntimeError):
        for _ in pages[1:]:
            thread = threading.Thread(target=work, name="gguf-profile-probe", daemon=True)
            thread.start()
            threads.append(thread)
    work()
    for thread in threads:
        thread.join()
    for page in missing:
        os.posix_fadvise(page.descriptor, page.offset, mmap.PAGESIZE, os.POSIX_FADV_DONTNEED)
    if errors:
        raise errors[0]
    return missing


def _faults_from_storage(page: Page) -> bool:
    # The kernel touches the page, in a write: where it cannot be read, that fails, and a touch here would be a SIGBUS.
    with libc.mapped(page.descriptor, page.offset) as address, io.FileIO(os.memfd_create("probe"), "w") as sink:
        libc.madvise(address, mmap.PAGESIZE, mmap.MADV_RANDOM)
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_majflt
        if libc.write(sink.fileno(), address, 1) < 0:
            page.read()
            return True
        return resource.getrusage(resource.RUSAGE_THREAD).ru_majflt > before
