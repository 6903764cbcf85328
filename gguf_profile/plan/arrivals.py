"""When queued copies are known to have arrived."""

import numpy as np
from numpy.typing import NDArray

from gguf_profile.plan.ops import COPIES, Call, Ops


def arrivals(ops: Ops) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The row of each copy, and that of the operation whose end shows it to have arrived (`len(ops)`: none does)."""
    calls = ops["call"].copy()
    copies = np.flatnonzero(COPIES[calls])
    queued = calls[copies] == Call.COPY_ASYNC
    arrived = np.where(queued, len(ops), copies)
    for wait, column in ((Call.WAIT_EVENT, "buffer"), (Call.SYNCHRONIZE, "device")):
        waits, keys = np.flatnonzero(calls == wait), ops[column][copies]
        for key in np.unique(keys[queued]):
            these, own = queued & (keys == key), np.r_[waits[ops[column][waits] == key], len(ops)]
            arrived[these] = np.minimum(arrived[these], own[np.searchsorted(own, copies[these])])
    return copies, arrived
