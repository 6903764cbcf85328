"""Says which pattern a process's load matches, and where it departs from that pattern's plan."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gguf_profile.model import Model
from gguf_profile.ops import Kind
from gguf_profile.plan.preview import DevicePlan
from gguf_profile.text import counted, listed
from gguf_profile.traces.infer.nearest import Search, allocation_sizes, bytes_of, tally
from gguf_profile.traces.infer.tables import DeviceTable
from gguf_profile.units import format_size

LEAST_LIKENESS = 0.5


@dataclass(frozen=True)
class Match:
    devices: list[int]
    options: dict[str, Any] | None
    """Those of `run` that plan the nearest load; None if none is near."""
    likeness: float | None
    """The bytes in copies of the planned sizes, over those of the trace or of the plan, whichever has more."""
    departures: list[str]


def match(model: Model, devices: dict[int, DeviceTable]) -> Match:
    """For one process's devices, by number. Also names the tensors that a pattern's one buffer settles."""
    devices = {number: device for number, device in devices.items() if device.of_load(Kind.COPY).any()}
    if any(np.isnan(device.ops["bytes"][device.of_load(Kind.COPY)]).any() for device in devices.values()):
        return Match(list(devices), None, None, [])
    nearest = Search(model, list(devices.values())).nearest()
    if nearest.likeness < LEAST_LIKENESS:
        return Match(list(devices), None, nearest.likeness, [])
    departures = []
    for (number, device), plan in zip(devices.items(), nearest.plans, strict=True):
        _name_by_place(device, plan)
        departures += [f"device {number} {text}" for text in _departures(model, device, plan)]
    return Match(list(devices), nearest.options, nearest.likeness, departures)


def _departures(model: Model, device: DeviceTable, plan: DevicePlan) -> Iterator[str]:
    copies = device.of_load(Kind.COPY)
    sizes, tensors = device.ops["bytes"][copies], device.ops["tensor"][copies]
    yield from _differences("copy", "copies", tally(sizes), tally(plan.copies["bytes"]))
    if not np.isnan(allocations := allocation_sizes(device)).any() and len(allocations):
        yield from _differences("allocation", "", tally(allocations), tally(plan.allocations["bytes"]))
    named = ~np.isnan(tensors)
    seen, planned = set(tensors[named].astype(int).tolist()), set(plan.copies["tensor"].tolist())
    for verb, indexes in (("also gets", seen - planned), ("does not get", planned - seen if named.all() else ())):
        if indexes:
            yield f"{verb} {listed([model.tensors[index].name for index in sorted(indexes)], 2)}"
    if tally(sizes) == tally(plan.copies["bytes"]):
        moved = (sizes != plan.copies["bytes"]) | (named & (tensors != plan.copies["tensor"]))
        if moved.any():
            yield f"makes its copies in another order, from copy {moved.argmax() + 1:,} on"


def _differences(noun: str, plural: str, seen: Counter[int], planned: Counter[int]) -> Iterator[str]:
    if extra := seen - planned:
        yield f"has {counted(extra.total(), noun, plural)} ({format_size(bytes_of(extra))}) that the pattern lacks"
    if missing := planned - seen:
        yield f"lacks {counted(missing.total(), noun, plural)} ({format_size(bytes_of(missing))}) of the pattern's"


def _name_by_place(device: DeviceTable, plan: DevicePlan) -> None:
    """In one buffer of the planned size, filled at the planned offsets, each offset belongs to one tensor."""
    rows = np.flatnonzero(device.of_load(Kind.COPY))
    ops = device.ops
    if len(plan.allocations) != 1 or not np.array_equal(allocation_sizes(device), plan.allocations["bytes"]):
        return
    rows = rows[np.argsort(ops["device_offset"][rows], kind="stable")]
    planned = plan.copies[np.argsort(plan.copies["device_offset"], kind="stable")]
    if all(np.array_equal(ops[name][rows], planned[name]) for name in ("device_offset", "bytes")):
        unnamed = np.isnan(ops["tensor"][rows])
        for name in ("tensor", "offset_in_tensor"):
            ops[name][rows[unnamed]] = planned[name][unnamed]
