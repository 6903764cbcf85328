"""Staging that a node's workers share, and the meetings that keep them in step.

The memory is a file with no name, which the kernel frees when the last process that holds it ends.
"""

import contextlib
import ctypes
import mmap
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from gguf_profile.devices.host import address_of
from gguf_profile.errors import ProfileError
from gguf_profile.plan.steps.pipeline import HUGE_PAGE_BYTES
from gguf_profile.replay.pages import shared_buffer

NEVER = 1 << 62
# For each lane: a semaphore for each worker, and the number of the last meeting. Each has a cache line.
_CELL_BYTES = 64
_CONTROL_BYTES = HUGE_PAGE_BYTES
_libc = ctypes.CDLL(None)
_sem_init = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_uint)(("sem_init", _libc))
_sem_wait = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(("sem_wait", _libc))
# These two never block, so they keep the GIL.
_sem_post = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(("sem_post", _libc))
_sem_trywait = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(("sem_trywait", _libc))


class Halt(Exception):
    """The lane goes no further than this meeting."""


class RingHandle(NamedTuple):
    """How the other workers of a node find the memory, and know it."""

    path: str
    identity: tuple[int, int]


def _identity(path: str) -> tuple[int, int]:
    status = Path(path).stat()
    return status.st_dev, status.st_ino


@contextlib.contextmanager
def shared_ring(size: int) -> Iterator[RingHandle]:
    """For one pass. It has no pages until the pass faults them in."""
    descriptor = os.memfd_create("gguf-profile-ring")
    try:
        os.fchmod(descriptor, 0o600)
        os.ftruncate(descriptor, _CONTROL_BYTES + size)
        path = f"/proc/{os.getpid()}/fd/{descriptor}"
        yield RingHandle(path, _identity(path))
    finally:
        os.close(descriptor)


class Team:
    """One worker's side. Every worker must have made its own before any lane meets."""

    def __init__(self, handle: RingHandle, rank: int, size: int) -> None:
        try:
            if _identity(handle.path) != handle.identity:
                raise OSError(0, "it is another file here")
            self._descriptor = os.open(handle.path, os.O_RDWR)
        except OSError as error:
            raise ProfileError(
                f"the staging of its node's first worker, {handle.path}, cannot be opened: {error.strerror}. Start a "
                "node's workers as one user in one container, or feed its devices from one with --schedule serial"
            ) from None
        self._rank, self._size = rank, size
        self._control = mmap.mmap(self._descriptor, _CONTROL_BYTES)
        self._own: list[int] = []
        self._stopped = False
        self._closing = threading.Lock()
        self._stop_ns = NEVER

    def ring(self, lane: int, own_bytes: int) -> contextlib.AbstractContextManager[int]:
        size, own = self._size * own_bytes, range(self._rank * own_bytes, (self._rank + 1) * own_bytes)
        return shared_buffer(self._descriptor, _CONTROL_BYTES + lane * size, size, own)

    def meeting(self, lane: int, least: int) -> Callable[[], None]:
        """A barrier, to be passed again and again. It raises Halt; a limit spares the first `least` meetings."""
        first = address_of(self._control) + lane * (self._size + 1) * _CELL_BYTES
        *others, last_at = range(first, first + (self._size + 1) * _CELL_BYTES, _CELL_BYTES)
        own, last, number = others.pop(self._rank), ctypes.c_int64.from_address(last_at), 0
        _sem_init(own, 1, 0)
        self._own.append(own)

        def meet() -> None:
            nonlocal number
            number += 1
            if time.monotonic_ns() > self._stop_ns and number > least:
                last.value = number
            for other in others:
                _sem_post(other)
            # A post for the next meeting may stand in for one of this: its sender has seen everyone arrive.
            for _ in others:
                while _sem_trywait(own) and _sem_wait(own):
                    pass
            if self._stopped or last.value == number:
                raise Halt

        return meet

    def limit(self, stop_ns: int) -> None:
        """A lane that comes to a meeting after this instant makes it the last, for every worker."""
        self._stop_ns = stop_ns

    def stop(self) -> None:
        """Wake this worker's lanes, whatever has become of the others."""
        self._stopped = True
        with self._closing:
            for own in self._own * self._size:
                _sem_post(own)

    def close(self) -> None:
        with self._closing:
            self._own.clear()
            self._control.close()
        os.close(self._descriptor)
