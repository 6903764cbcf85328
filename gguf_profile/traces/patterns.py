"""Sets a process's load beside the plan of each pattern, and says where it departs from the nearest."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gguf_profile.config import load_config
from gguf_profile.errors import ProfileError
from gguf_profile.model import Model
from gguf_profile.plan import Kind, preview_load
from gguf_profile.plan.preview import DevicePlan
from gguf_profile.plan.settings import PATTERNS
from gguf_profile.text import counted, listed
from gguf_profile.traces.tables import Device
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


class Matcher:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._plans: dict[str, list[DevicePlan]] = {}

    def match(self, devices: dict[int, Device]) -> Match:
        """For one process's devices, by number. Also names the tensors that the pattern's one buffer settles."""
        devices = {number: device for number, device in devices.items() if device.of_load(Kind.COPY).any()}
        copies = [device.ops["bytes"][device.of_load(Kind.COPY)] for device in devices.values()]
        if any(np.isnan(sizes).any() for sizes in copies):
            return Match(list(devices), None, None, [])
        tallies = [_tally(sizes) for sizes in copies]
        allocations = [_tally(_allocations(device)) for device in devices.values()]

        def nearness(options: dict[str, Any]) -> tuple[float, float, int]:
            if not (plans := self._planned(options, len(devices))):
                return 0, 0, 0
            return (
                _likeness(tallies, [_tally(plan.copies["bytes"]) for plan in plans]),
                _likeness(allocations, [_tally(plan.allocations["bytes"]) for plan in plans]),
                sum(np.array_equal(sizes, plan.copies["bytes"]) for sizes, plan in zip(copies, plans, strict=True)),
            )

        best = max(_candidates(int(max(sizes.max() for sizes in copies))), key=nearness)
        if (likeness := nearness(best)[0]) < LEAST_LIKENESS:
            return Match(list(devices), None, likeness, [])
        departures = []
        for (number, device), plan in zip(devices.items(), self._planned(best, len(devices)), strict=True):
            _name_by_place(device, plan)
            departures += [f"device {number} {text}" for text in self._departures(device, plan)]
        return Match(list(devices), best, likeness, departures)

    def _planned(self, options: dict[str, Any], count: int) -> list[DevicePlan]:
        if (key := repr((options, count))) not in self._plans:
            try:
                self._plans[key] = preview_load(self._model, load_config(**options), count).devices
            except ProfileError:
                # The pattern cannot load this model, so the trace is not of it.
                self._plans[key] = []
        return self._plans[key]

    def _departures(self, device: Device, plan: DevicePlan) -> Iterator[str]:
        copies = device.of_load(Kind.COPY)
        sizes, tensors = device.ops["bytes"][copies], device.ops["tensor"][copies]
        yield from _differences("copy", "copies", _tally(sizes), _tally(plan.copies["bytes"]))
        if not np.isnan(allocations := _allocations(device)).any() and len(allocations):
            yield from _differences("allocation", "", _tally(allocations), _tally(plan.allocations["bytes"]))
        named = ~np.isnan(tensors)
        seen, planned = set(tensors[named].astype(int).tolist()), set(plan.copies["tensor"].tolist())
        for verb, indexes in (("also gets", seen - planned), ("does not get", planned - seen if named.all() else ())):
            if indexes:
                yield f"{verb} {listed([self._model.tensors[index].name for index in sorted(indexes)], 2)}"
        if _tally(sizes) == _tally(plan.copies["bytes"]):
            moved = (sizes != plan.copies["bytes"]) | (named & (tensors != plan.copies["tensor"]))
            if moved.any():
                yield f"makes its copies in another order, from copy {moved.argmax() + 1:,} on"


def _candidates(largest_copy: int) -> Iterator[dict[str, Any]]:
    for pattern in PATTERNS:
        yield {"pattern": pattern}
    if largest_copy % 4096 == 0:
        yield {"pattern": "chunked", "chunk_size": largest_copy}


def _allocations(device: Device) -> Any:
    """The sizes of those made in the load or filled by it."""
    filled = np.isin(device.ops["allocation"], np.unique(device.ops["allocation"][device.of_load(Kind.COPY)]))
    return device.ops["bytes"][device.of_load(Kind.ALLOC) | (filled & (device.ops["kind"] == Kind.ALLOC))]


def _tally(sizes: Any) -> Counter[int]:
    values, counts = np.unique(sizes[sizes >= 0], return_counts=True)
    return Counter(dict(zip(values.astype(np.int64).tolist(), counts.tolist(), strict=True)))


def _bytes(tally: Counter[int]) -> int:
    return sum(size * count for size, count in tally.items())


def _likeness(seen: Sequence[Counter[int]], planned: Sequence[Counter[int]]) -> float:
    common = sum(_bytes(one & other) for one, other in zip(seen, planned, strict=True))
    return common / max(sum(map(_bytes, seen)), sum(map(_bytes, planned)), 1)


def _differences(noun: str, plural: str, seen: Counter[int], planned: Counter[int]) -> Iterator[str]:
    if extra := seen - planned:
        yield f"has {counted(extra.total(), noun, plural)} ({format_size(_bytes(extra))}) that the pattern lacks"
    if missing := planned - seen:
        yield f"lacks {counted(missing.total(), noun, plural)} ({format_size(_bytes(missing))}) of the pattern's"


def _name_by_place(device: Device, plan: DevicePlan) -> None:
    """In one buffer of the planned size, filled at the planned offsets, each offset belongs to one tensor."""
    rows = np.flatnonzero(device.of_load(Kind.COPY))
    ops = device.ops
    if len(plan.allocations) != 1 or not np.array_equal(_allocations(device), plan.allocations["bytes"]):
        return
    rows = rows[np.argsort(ops["device_offset"][rows], kind="stable")]
    planned = plan.copies[np.argsort(plan.copies["device_offset"], kind="stable")]
    if all(np.array_equal(ops[name][rows], planned[name]) for name in ("device_offset", "bytes")):
        unnamed = np.isnan(ops["tensor"][rows])
        for name in ("tensor", "offset_in_tensor"):
            ops[name][rows[unnamed]] = planned[name][unnamed]
