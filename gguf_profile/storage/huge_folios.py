"""Reads pieces into folios of 2 MiB, which take less CPU time to read, and far less to map, than single pages.

The kernel makes one when a page is faulted in through a mapping that asks for huge pages. A fault waits for storage, so
each piece that is under way takes a thread.
"""

import contextlib
import mmap
import os
import queue
import re
import threading
from pathlib import Path

from gguf_profile.storage import libc
from gguf_profile.storage.read_ahead import PIECE_BYTES
from gguf_profile.system.topology import read_text

_MADV_HUGEPAGE, _MADV_POPULATE_READ = 14, 22
_FIRST_KERNEL = [5, 18]
_MOST_THREADS = 32


def kernel_makes_huge_folios() -> bool:
    kernel = [int(number) for number in re.findall(r"\d+", os.uname().release)[:2]]
    huge_page_bytes = read_text(Path("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size"))
    return kernel >= _FIRST_KERNEL and huge_page_bytes == str(PIECE_BYTES)


class HugeFolios:
    def __init__(self) -> None:
        self._requests: queue.SimpleQueue[tuple[int, int, threading.Event] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._idle = threading.Semaphore(0)

    def request(self, descriptor: int, offset: int) -> threading.Event | None:
        """The event is set once the read has ended, well or not. None where no thread can be started."""
        if not self._idle.acquire(blocking=False) and len(self._threads) < _MOST_THREADS:
            # Not an executor's, since the interpreter waits for those at exit, and storage may hang.
            thread = threading.Thread(target=self._work, name="gguf-profile-fault", daemon=True)
            with contextlib.suppress(RuntimeError):
                thread.start()
                self._threads.append(thread)
        if not self._threads:
            return None
        ended = threading.Event()
        self._requests.put((descriptor, offset, ended))
        return ended

    def close(self) -> None:
        """Returns once no descriptor is in use."""
        for _ in self._threads:
            self._requests.put(None)
        for thread in self._threads:
            thread.join()

    def _work(self) -> None:
        while request := self._requests.get():
            descriptor, offset, ended = request
            # Whoever reads the piece next meets the same error, and can name it.
            with contextlib.suppress(OSError), libc.mapped(descriptor, offset) as address:
                for advice in (_MADV_HUGEPAGE, mmap.MADV_RANDOM, _MADV_POPULATE_READ):
                    libc.madvise(address, mmap.PAGESIZE, advice)
            self._idle.release()
            ended.set()
