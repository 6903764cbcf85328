"""A traced load, replayed: its table of allocations and copies is ready made."""

from functools import partial

import numpy as np

from gguf_profile.model import Model
from gguf_profile.ops.ranges import Ranges, file_ranges, overlaps, range_bytes
from gguf_profile.ops.table import COPIES, NONE, Call, Ops, inserted, joined, taken
from gguf_profile.plan.advice import Advice
from gguf_profile.plan.planned import Plan, Whole
from gguf_profile.plan.spec import Loader, LoadRequest
from gguf_profile.plan.steps.lanes import selecting
from gguf_profile.plan.steps.opening import open_files

NAME = "like"
IMPORTED_ADVICE = Advice(
    parallel_devices="in your loader, feed each GPU from its own thread (`run --like` with `--schedule together` "
    "times that)"
)
"""For the unknown loader that was traced."""


def replaying(table: Ops) -> Loader:
    return Loader(NAME, partial(_plan, table), split_mode="traced", fixed=True)


def _plan(table: Ops, request: LoadRequest) -> Plan:
    """The worker maps the files, and then does its devices' rows in order."""
    model, devices, within = request.model, request.devices, request.within
    ops = taken(table, np.isin(table["device"], devices))
    sizes = np.where(COPIES[ops["call"]], ops["bytes"], 0)
    copied = {device: int(sizes[ops["device"] == device].sum()) for device in devices}
    whole = Whole(copied, range_bytes(file_ranges(model, table)))
    if within is not None:
        ops = _clipped(model, ops, within)
    sample = bool(ops["bytes"][COPIES[ops["call"]]].sum() < sizes.sum())
    if len(devices) > 1:
        ops = selecting(ops, NONE)
    files = np.unique(ops["file"][ops["file"] != NONE]).tolist()
    return Plan(tuple(devices), joined(open_files(files, devices[0], Call.OPEN, Call.MAP), ops), sample, whole)


def _clipped(model: Model, ops: Ops, within: Ranges) -> Ops:
    """What the copies move of the ranges, with the other rows that come before the last of them."""
    places = np.flatnonzero(COPIES[ops["call"]])
    begins = np.array(model.file_starts, np.int64)[ops["file"][places]] + ops["file_offset"][places]
    which, skipped, sizes = overlaps(begins, ops["bytes"][places], within)
    copies = ops[places[which]]
    copies["bytes"] = sizes
    for name in ("file_offset", "offset_in_tensor", "device_offset"):
        copies[name] += np.where(copies[name] == NONE, 0, skipped)
    others = np.flatnonzero(~COPIES[ops["call"][: places[which].max(initial=0)]])
    return inserted(copies, np.searchsorted(places[which], others), ops[others])
