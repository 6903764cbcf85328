"""Which passes the plots and breakdowns show, and their operations as a stream of flat blocks."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gguf_profile.analysis.tables.pass_table import Array, PassTable
from gguf_profile.ops import Kind
from gguf_profile.store import Phase, Status
from gguf_profile.store.schema import lasted_ns

_VARIABLES = ("kind", "function", "lane", "start_ns", "duration_ns", "device_duration_ns", "bytes", "tensor")


@dataclass(frozen=True)
class View:
    """One pass of each device. Devices that loaded together are shown in the same pass."""

    cache: str
    label: str
    cells: Array
    typical: bool
    """The median pass of its cache state."""


class Calls(NamedTuple):
    """Operations of the load phase, in the order of their devices."""

    device: Array
    kind: Array
    lane: Array
    start_ns: Array
    duration_ns: Array
    """On the host or, where a trace has no host side, on the device."""
    copy_ns: Array
    """How long an upload's bytes took to arrive: unknown for one that was only queued, and for any other kind."""
    queued: Array
    """Whether it is an upload whose call returned before its bytes had arrived."""
    bytes: Array
    tensor: Array
    """-1 for none."""

    def taken(self, selection: Array) -> "Calls":
        return Calls(*(column[selection] for column in self))


def choose_views(cells: PassTable) -> list[View]:
    """The median, slowest and fastest pass of each cache state, and a pass that did not end."""
    views = []
    for group in cells.groups:
        ranked = _ranked(cells, cells.of_group(group))
        count = max(map(len, ranked), default=0)
        picks = {"median": [own[(len(own) - 1) // 2] for own in ranked], "slowest": [own[-1] for own in ranked]}
        picks["fastest"] = [own[0] for own in ranked]
        for name, chosen in list(picks.items())[:count]:
            rank = "faster" if (count, name) == (2, "median") else name
            state = "load" if cells.imported else group
            label = f"{state}, {rank} of {count}" if count > 1 else state
            views.append(View(state, label, np.array(chosen), name == "median"))
    if broken := np.flatnonzero(~cells.done).tolist():
        members = cells.passes[cells.pass_of[broken[-1]]]
        label = f"{cells.pass_cache(members)}, {Status.CUT_SHORT}"
        views.append(View(cells.pass_cache(members), label, members, typical=False))
    return views


def _ranked(cells: PassTable, mask: Array) -> list[list[int]]:
    """Each device's cells, from the quickest repeat to the slowest. A repeat lasts as long as its slowest device."""
    members = np.flatnonzero(mask)
    repeats = np.unique(np.column_stack([cells.store, cells.repeat])[members], axis=0, return_inverse=True)[1].ravel()
    lasted = np.zeros(len(members))
    np.fmax.at(lasted, repeats, cells.ready_ns[members])
    by_device = defaultdict(list)
    for cell in members[np.lexsort((repeats, lasted[repeats]))].tolist():
        by_device[cells.device[cell]].append(cell)
    return list(by_device.values())


def origins_ns(cells: PassTable) -> Array:
    """When each cell's clock starts. A traced program's processes had no common start, so each counts from its own."""
    if not cells.imported:
        return np.zeros(len(cells.device))
    began = np.full(len(cells.device), np.inf)
    np.fmin.at(began, cells.process_of, cells["start_lag_ns"])
    return np.asarray(began[cells.process_of])


def operations(cells: PassTable, view: View) -> Iterator[Calls]:
    for index, repeat in np.unique(np.column_stack([cells.store, cells.repeat])[view.cells], axis=0).tolist():
        store = cells.stores[index]
        own = view.cells[(cells.store[view.cells] == index) & (cells.repeat[view.cells] == repeat)]
        wanted, origin_ns = np.zeros(store.device_count, bool), np.zeros(store.device_count)
        wanted[cells.row[own]] = True
        origin_ns[cells.row[own]] = origins_ns(cells)[own]
        queuing = np.isin(store.function_names(), store.info.queuing_functions)
        for ops in store.operations(_VARIABLES, repeat, Phase.LOAD, wanted):
            copies, duration = ops["kind"] == Kind.COPY, lasted_ns(ops)
            queued = copies & queuing[ops["function"]]
            yield Calls(
                device=cells.numbers[index][ops["device"]],
                kind=ops["kind"],
                lane=np.nan_to_num(ops["lane"], nan=-1),
                start_ns=ops["start_ns"] - origin_ns[ops["device"]],
                duration_ns=duration,
                copy_ns=np.where(queued, ops["device_duration_ns"], np.where(copies, duration, np.nan)),
                queued=queued,
                bytes=ops["bytes"],
                tensor=np.nan_to_num(ops["tensor"], nan=-1).astype(np.int32),
            )
