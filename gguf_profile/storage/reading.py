"""Opening and reading a model's files, with errors that name the file and the cause."""

import contextlib
import ctypes
import errno
import os
from collections.abc import Iterator

from gguf_profile.errors import ProfileError
from gguf_profile.model.table import ModelFile
from gguf_profile.storage import libc


def open_file(file: ModelFile, flags: int = 0) -> int:
    """A descriptor of the file, which must still be as large as when its header was read."""
    try:
        descriptor = os.open(file.path, os.O_RDONLY | flags)
    except OSError as error:
        raise ProfileError(f"{file.path} cannot be opened: {error.strerror}") from None
    if os.fstat(descriptor).st_size != file.bytes:
        changed = _changed_size(file, descriptor)
        os.close(descriptor)
        raise changed
    return descriptor


@contextlib.contextmanager
def opened(file: ModelFile) -> Iterator[int]:
    descriptor = open_file(file)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def read_into(file: ModelFile, descriptor: int, offset: int, address: int, size: int) -> None:
    """A direct read may ask for more than the file has left."""
    wanted, done = min(size, file.bytes - offset), 0
    while done < wanted:
        count = libc.pread(descriptor, address + done, size - done, offset + done)
        if count > 0:
            done += count
        elif count == 0:
            raise _changed_size(file, descriptor)
        elif (error := libc.last_error()).errno != errno.EINTR:
            raise ProfileError(
                f"{file.path} cannot be read at byte {offset + done:,}: {error.strerror}. Check the storage that "
                "holds it"
            )


def read_through(file: ModelFile, descriptor: int, begin: int, end: int) -> None:
    """Like reading these bytes, but nothing is copied."""
    with contextlib.suppress(OSError), open(os.devnull, "wb", 0) as null:  # noqa: PTH123
        while begin < end and (count := os.sendfile(null.fileno(), descriptor, begin, end - begin)):
            begin += count
    if begin < end:
        rest = ctypes.create_string_buffer(end - begin)
        read_into(file, descriptor, begin, ctypes.addressof(rest), len(rest))


def _changed_size(file: ModelFile, descriptor: int) -> ProfileError:
    return ProfileError(
        f"{file.path} changed size during the run, from {file.bytes:,} to {os.fstat(descriptor).st_size:,} bytes. "
        "Run again once nothing is writing to it"
    )
