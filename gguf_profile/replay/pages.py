"""Host memory on huge pages. Direct reads into small pages are split into many requests, at half the rate."""

import contextlib
import ctypes
import mmap
from collections.abc import Iterator

from gguf_profile.devices.host import address_of
from gguf_profile.units import MIB

HUGE_PAGE_BYTES = 2 * MIB


@contextlib.contextmanager
def huge_buffer(size: int) -> Iterator[memoryview]:
    """Faulted in, and beginning on a huge page. No view of it may outlive the block."""
    with mmap.mmap(-1, size + 2 * HUGE_PAGE_BYTES, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) as memory:
        with contextlib.suppress(OSError):  # a kernel without transparent huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
        skip = -address_of(memory) % HUGE_PAGE_BYTES
        ctypes.memset(address_of(memory) + skip, 0, size)
        with memoryview(memory) as whole, whole[skip : skip + size] as view:
            yield view
