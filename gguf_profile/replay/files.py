"""The model's files and the heap, as one pass holds them.

These are the C library's own calls: they take plain addresses, and let go of the GIL however long they last.
"""

import ctypes
import errno
import io
import mmap
import os

from gguf_profile.errors import ProfileError
from gguf_profile.model import Model

_MAP_FIXED = 0x10
_MAP_FAILED = ctypes.c_void_p(-1).value
_libc = ctypes.CDLL(None, use_errno=True)
_address, _size, _int, _offset = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int64
_mmap = ctypes.CFUNCTYPE(_address, _address, _size, _int, _int, _int, _offset, use_errno=True)(("mmap", _libc))
_munmap = ctypes.CFUNCTYPE(_int, _address, _size)(("munmap", _libc))
advise = ctypes.CFUNCTYPE(_int, _address, _size, _int)(("madvise", _libc))
_pread = ctypes.CFUNCTYPE(ctypes.c_ssize_t, _int, _address, _size, _offset, use_errno=True)(("pread", _libc))
_aligned_alloc = ctypes.CFUNCTYPE(_address, _size, _size)(("aligned_alloc", _libc))
heap_free = ctypes.CFUNCTYPE(None, _address)(("free", _libc))


def heap_allocate(size: int) -> int:
    """Aligned as a direct read needs."""
    address: int | None = _aligned_alloc(mmap.PAGESIZE, size + -size % mmap.PAGESIZE)
    if not address:
        raise ProfileError(f"the host cannot allocate {size:,} bytes")
    return address


def map_over(address: int, size: int, descriptor: int, offset: int) -> None:
    """Put a shared, writable mapping in the place of part of another, with which it is unmapped."""
    if (
        _mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED, descriptor, offset)
        != address
    ):
        raise ProfileError(f"the shared staging cannot be mapped: {os.strerror(ctypes.get_errno())}")


def direct_block_bytes(model: Model) -> int | None:
    """What llama.cpp aligns direct reads to, or None where the filesystem refuses them."""
    sizes = []
    for file in model.files:
        try:
            with io.FileIO(os.open(file.path, os.O_RDONLY | os.O_DIRECT)) as direct:
                sizes.append(os.fstat(direct.fileno()).st_blksize)
                with mmap.mmap(-1, sizes[-1]) as block:
                    direct.readinto(block)
        except OSError:
            return None
    return max(sizes)


class Files:
    def __init__(self, model: Model) -> None:
        self._files = model.files
        self._descriptors: dict[int, int] = {}
        self.mapped_at: dict[int, int] = {}

    def open(self, file: int, flags: int = 0) -> None:
        path, size, _ = self._files[file]
        self._descriptors[file] = descriptor = os.open(path, os.O_RDONLY | flags)
        if os.fstat(descriptor).st_size != size:
            raise ProfileError(f"{path} changed size during the run")

    def advise_sequential(self, file: int) -> None:
        os.posix_fadvise(self._descriptors[file], 0, 0, os.POSIX_FADV_SEQUENTIAL)

    def map(self, file: int, flags: int = 0) -> None:
        self.mapped_at[file] = self._map(file, None, 0, self._files[file].bytes, flags)

    def populate(self, file: int, offset: int, size: int) -> None:
        slack = offset % mmap.PAGESIZE
        offset, size = offset - slack, size + slack
        if file in self.mapped_at:
            self._map(file, self.mapped_at[file] + offset, offset, size, mmap.MAP_POPULATE | _MAP_FIXED)
        else:
            self.map(file, mmap.MAP_POPULATE)
        advise(self.mapped_at[file] + offset, size, mmap.MADV_WILLNEED)

    def _map(self, file: int, place: int | None, offset: int, size: int, flags: int) -> int:
        address: int = _mmap(place, size, mmap.PROT_READ, mmap.MAP_SHARED | flags, self._descriptors[file], offset)
        if address == _MAP_FAILED:
            raise self._failure(file, "mapped")
        return address

    def read(self, file: int, offset: int, address: int, size: int) -> None:
        """A direct read may ask for more than the file has left."""
        wanted, done = min(size, self._files[file].bytes - offset), 0
        while done < wanted:
            count = _pread(self._descriptors[file], address + done, size - done, offset + done)
            if count > 0:
                done += count
            elif count == 0:
                raise ProfileError(f"{self._files[file].path} changed size during the run")
            elif ctypes.get_errno() != errno.EINTR:
                raise self._failure(file, "read")

    def _failure(self, file: int, verb: str) -> ProfileError:
        return ProfileError(f"{self._files[file].path} cannot be {verb}: {os.strerror(ctypes.get_errno())}")

    def close(self) -> None:
        while self.mapped_at:
            file, address = self.mapped_at.popitem()
            _munmap(address, self._files[file].bytes)
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])
