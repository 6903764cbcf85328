"""Host memory on huge pages. Direct reads into small pages are split into many requests, at half the rate."""

import contextlib
import ctypes
import mmap
from collections.abc import Iterator

from gguf_profile.devices.host import address_of
from gguf_profile.plan.steps.pipeline import HUGE_PAGE_BYTES
from gguf_profile.replay.files import map_over
from gguf_profile.storage import libc

_MADV_COLLAPSE = 25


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


@contextlib.contextmanager
def shared_buffer(descriptor: int, offset: int, size: int, own: range) -> Iterator[int]:
    """The address of part of a file in memory, whose `own` bytes are faulted in. All sizes are whole huge pages."""
    with mmap.mmap(-1, size + HUGE_PAGE_BYTES, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) as space:
        address = address_of(space) + -address_of(space) % HUGE_PAGE_BYTES
        map_over(address, size, descriptor, offset)
        # Most kernels give shared memory huge pages only when asked to collapse it, and only where it has a page.
        for at in own[::HUGE_PAGE_BYTES]:
            ctypes.memset(address + at, 0, 1)
        libc.madvise(address + own.start, len(own), _MADV_COLLAPSE)
        ctypes.memset(address + own.start, 0, len(own))
        yield address
