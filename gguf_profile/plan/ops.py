"""The table of operations: one row for each call that a load makes."""

from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike, NDArray


class Kind(IntEnum):
    """What an operation does. The values are part of the store's format."""

    PADDING = 0
    ALLOC = 1
    COPY = 2
    READ = 3
    MAP = 4
    OPEN = 5
    MEMSET = 6
    WAIT = 7
    PIN = 8
    FREE = 9
    COPY_BACK = 10
    COPY_OTHER = 11
    OTHER = 12


class Call(IntEnum):
    """How it is done. Each back end has its own name for the calls that reach a device."""

    OPEN = 1
    MAP = 2
    ALLOCATE = 3
    COPY = 4


_KINDS = {Call.OPEN: Kind.OPEN, Call.MAP: Kind.MAP, Call.ALLOCATE: Kind.ALLOC, Call.COPY: Kind.COPY}
KIND_OF_CALL = np.array([Kind.PADDING, *(_KINDS[call] for call in Call)], np.uint8)
COPIES = KIND_OF_CALL == Kind.COPY
"""Indexed by call: whether it is a host-to-device copy."""

NONE = -1
"""Stands in each column that a row has no use for."""

OP = np.dtype(
    [
        ("call", np.uint8),
        ("device", np.int16),  # among the node's devices
        ("file", np.int32),
        ("tensor", np.int32),
        ("allocation", np.int32),  # counted on each device, in the order that they are made
        ("bytes", np.int64),
        ("offset_in_tensor", np.int64),
        ("file_offset", np.int64),
        ("device_offset", np.int64),  # from the start of the allocation
    ]
)
Ops = NDArray[np.void]


def rows(call: Call, count: int, **columns: ArrayLike) -> Ops:
    table = np.empty(count, OP)
    for name in OP.names or ():
        table[name] = call if name == "call" else columns.get(name, NONE)
    return table
