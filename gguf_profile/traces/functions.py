"""What each HIP or CUDA function does, and where its arguments stand."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from gguf_profile.ops import Kind

LAUNCH, SELECT, ANY_WAY = 100, 101, 102
"""Kinds that only an import tells apart: a kernel launch, a choice of GPU, and a copy of no stated direction."""
UNKNOWN = -1

_PREFIX = re.compile(r"_*(?:hip|cuda|cu)(?=[A-Z_])(.*?)(?:_v\d+)?(?:_spt|_ptsz|_ptds)?")
_KINDS = [
    (r"Memcpy(HtoD|HtoA).*", Kind.COPY),
    (r"Memcpy(DtoH|AtoH).*", Kind.COPY_BACK),
    (r"Memcpy(DtoD|Peer).*", Kind.COPY_OTHER),
    (r"(Drv)?Memcpy.*", ANY_WAY),
    (r"Memset.*", Kind.MEMSET),
    (r"HostMalloc|HostAlloc|MallocHost|MemAllocHost|MemHostAlloc|(Mem)?HostRegister", Kind.PIN),
    (r"(Ext)?Malloc.*|MemAlloc(Async|Managed|Pitch)?|MemCreate", Kind.ALLOC),
    (r"(Mem)?Free.*|HostFree|HostUnregister|MemRelease", Kind.FREE),
    (r"(Stream|Device|Event|Ctx)Synchronize", Kind.WAIT),
    (r".*Launch.*Kernel.*|GraphLaunch|LaunchByPtr", LAUNCH),
    (r"SetDevice", SELECT),
]


class Places(NamedTuple):
    """Positions among the arguments. The bytes are `size` times `rows`."""

    size: int
    destination: int | None = None
    source: int | None = None
    direction: int | None = None
    rows: int | None = None


_PLACES = [
    (r"Memcpy(Async|WithStream)?", Places(2, 0, 1, 3)),
    (r"Memcpy(HtoD|DtoH|DtoD)(Async)?", Places(2, 0, 1)),
    (r"Memcpy2D(Async)?", Places(4, 0, 2, 6, rows=5)),
    (r"MemcpyPeer(Async)?", Places(4, 0, 2)),
    (r"Memcpy(To|From)Symbol(Async)?", Places(2, direction=4)),
    (r"Memset(D8)?(Async)?", Places(2, 0)),
    (r"Malloc(Async|Managed|FromPoolAsync)?|ExtMallocWithFlags", Places(1, 0)),
    (r"HostMalloc|HostAlloc|MallocHost|HostRegister|MemCreate", Places(1)),
    (r"SetDevice", Places(0)),
]
_WAYS = {
    "HostToHost": Kind.COPY_OTHER,
    "HostToDevice": Kind.COPY,
    "DeviceToHost": Kind.COPY_BACK,
    "DeviceToDevice": Kind.COPY_OTHER,
    "Default": ANY_WAY,
}
DIRECTIONS: dict[str, int] = {
    spelling: int(kind)
    for number, (name, kind) in enumerate(_WAYS.items())
    for spelling in (str(number), name, f"hipMemcpy{name}", f"MEMORY_COPY_{re.sub('To', '_TO_', name).upper()}")
} | {"hipMemcpyDeviceToDeviceNoCU": Kind.COPY_OTHER, "DeviceToDeviceNoCU": Kind.COPY_OTHER, "1024": Kind.COPY_OTHER}
"""Each way in which the tools spell a hipMemcpyKind."""

Arguments = tuple[int, int, int, int]
"""Kind, bytes (for SELECT, the GPU), destination and source. An address of 0 is unknown."""
FAILED: Arguments = (int(Kind.OTHER), UNKNOWN, 0, 0)
"""A call that failed took time and moved nothing."""


class Function(NamedTuple):
    code: int
    kind: int
    places: Places | None
    bare: Arguments
    """The arguments of a call that shows none."""

    def arguments(self, values: Sequence[str]) -> Arguments:
        """Read the values that a tool printed, in order. Raises ValueError or IndexError if they are garbled."""
        if self.places is None:
            return self.bare
        size, destination, source, direction, rows = self.places
        count = int(values[size]) if rows is None else int(values[size]) * int(values[rows])
        if not 0 <= count < 1 << 53:
            raise ValueError(count)
        return (
            self.kind if direction is None else DIRECTIONS.get(values[direction], ANY_WAY),
            count,
            0 if destination is None else address(values[destination]),
            0 if source is None else address(values[source]),
        )


def describe(code: int, name: str) -> Function:
    stem = found[1] if (found := _PREFIX.fullmatch(name)) else ""
    kind = int(next((kind for pattern, kind in _KINDS if re.fullmatch(pattern, stem)), Kind.OTHER))
    places = next((places for pattern, places in _PLACES if re.fullmatch(pattern, stem)), None)
    return Function(code, kind, places, (kind, UNKNOWN, 0, 0))


def only_queues(name: str) -> bool:
    """Whether a copy function returns before its data has moved. HIP and CUDA both say so in the name."""
    return "Async" in name


def address(text: str) -> int:
    """Hexadecimal, which Windows prints with no 0x. A null pointer has several spellings, none of them a number."""
    try:
        return int(text, 16)
    except ValueError:
        return 0
