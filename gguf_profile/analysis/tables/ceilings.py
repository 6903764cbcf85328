"""The ceilings that a run measured, and the least time that they leave for each pass."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gguf_profile.analysis.stats import Floats, Spread, medians_by, spread
from gguf_profile.analysis.tables.pass_table import Array, PassTable


@dataclass(frozen=True)
class Ceiling:
    """`gb_per_s` is a device's for a link alone, and otherwise a node's, over the `count` that were measured."""

    kind: str
    scope: str
    count: int
    gb_per_s: Spread | None


@dataclass(frozen=True)
class Bound:
    """The ceiling that binds a pass: "storage", "cache", "link" or "links". `seconds` is the least that it allows."""

    ceiling: str
    gb_per_s: float
    seconds: float
    share: float


class Rates(NamedTuple):
    """GB/s by node, or by device for the links. NaN where one was not measured."""

    storage_alone: Floats
    storage_together: Floats
    cache_alone: Floats
    link_alone: Floats
    link_together: Floats


def ceiling_column(cells: PassTable, name: str, kind: str, scope: str) -> Floats:
    nodes = {host: node for node, host in enumerate(cells.hosts)}
    owners, values = [np.zeros(0, int)], [np.zeros(0)]
    for table, numbers in zip(cells.tables("ceilings"), cells.numbers, strict=True):
        if table and (rows := (table["kind"] == kind) & (table["scope"] == scope)).any():
            by_device = numbers[table["device"][rows].astype(int)] if kind == "link" else None
            owners.append(np.array([nodes[host] for host in table["host"][rows]]) if by_device is None else by_device)
            values.append(table[name][rows])
    count = cells.device_count if kind == "link" else len(nodes)
    return medians_by(np.concatenate(owners), np.concatenate(values), count)


def ceiling_rates(cells: PassTable) -> Rates:
    rates = Rates(*(ceiling_column(cells, "gb_per_s", *field.split("_")) for field in Rates._fields))
    # What was reached beside others can be reached alone, so a lower figure there was only disturbed.
    return rates._replace(
        storage_alone=np.maximum(rates.storage_alone, np.nan_to_num(rates.storage_together)),
        link_alone=np.maximum(rates.link_alone, np.nan_to_num(rates.link_together)),
    )


def list_ceilings(cells: PassTable, rates: Rates) -> list[Ceiling]:
    together = np.bincount(cells.node_of_device, np.nan_to_num(rates.link_together))
    found = []
    for field, values in rates._replace(link_together=np.where(together > 0, together, np.nan))._asdict().items():
        if len(measured := values[~np.isnan(values)]):
            kind, scope = field.split("_")
            found.append(Ceiling(kind, scope, len(measured), spread(measured.tolist())))
    return found


def bound_of(cells: PassTable, rates: Rates, members: Array, seconds: float) -> Bound | None:
    """Each ceiling gives a time that the pass could not beat. The longest binds."""
    device, size = cells.device[members], cells.copied_bytes[members]
    nodes, first, node = np.unique(cells.node_of_device[device], return_index=True, return_inverse=True)
    file_bytes = cells["file_bytes"][members][first]
    # Direct reads go to storage however warm the cache is.
    read = np.minimum(file_bytes, np.bincount(node, np.nan_to_num(cells["storage_bytes"][members])))
    uncached = np.fmax(read, file_bytes * (1 - cells["resident_fraction"][members][first]))
    usual, other = (rates.storage_together, rates.storage_alone)[:: 1 if len(nodes) > 1 else -1]
    storage = np.where(np.isnan(usual), other, usual)[nodes]
    if np.isnan(storage[uncached > 0.1 * file_bytes]).any():
        return None
    candidates = {
        "storage": (uncached, storage),
        "cache": (file_bytes - uncached, rates.cache_alone[nodes]),
        "link": (size, rates.link_alone[device]),
    }
    if len(device) > len(nodes):
        candidates["links"] = (np.bincount(node, size), np.bincount(node, np.nan_to_num(rates.link_together[device])))
    # On host the "link" was one thread's memmove for each device, which bounds no load of several threads.
    if cells.stores[0].attributes.get("backend") == "host" and (cells["lane_count"][members] > 1).any():
        candidates = {name: candidates[name] for name in ("storage", "cache")}
    bounds = []
    for name, (amounts, gb_per_s) in candidates.items():
        least = np.divide(amounts / 1e9, gb_per_s, out=np.zeros(len(amounts)), where=gb_per_s > 0)
        if (time := float(least[slowest := least.argmax()])) > 0:
            bounds.append(Bound(name, float(gb_per_s[slowest]), time, time / seconds))
    return max(bounds, key=lambda bound: bound.seconds, default=None)
