"""When queued copies are known to have arrived."""

import numpy as np
from numpy.typing import NDArray

from gguf_profile.ops.table import COPIES, Call, Ops


def arrivals(ops: Ops) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Of one lane: the row of each copy, and that whose end shows it to have arrived (`len(ops)`: none does)."""
    calls = ops["call"].copy()
    copies = np.flatnonzero(COPIES[calls])
    queued = calls[copies] == Call.COPY_ASYNC
    arrived = np.where(queued, len(ops), copies)
    devices = ops["device"].astype(np.int64)
    for wait, column in ((Call.WAIT_EVENT, devices << 32 | ops["buffer"]), (Call.SYNCHRONIZE, devices)):
        waits, keys = np.flatnonzero(calls == wait), column[copies]
        for key in np.unique(keys[queued]):
            these, own = queued & (keys == key), np.r_[waits[column[waits] == key], len(ops)]
            arrived[these] = np.minimum(arrived[these], own[np.searchsorted(own, copies[these])])
    return copies, arrived
