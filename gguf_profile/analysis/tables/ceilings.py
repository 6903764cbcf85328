"""The ceilings that a run measured, and the least time that they leave for each pass."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gguf_profile.analysis.stats import Floats, Spread, medians_by, spread
from gguf_profile.analysis.tables.pass_table import Array, PassTable

_NOISE = 1.15
"""A ceiling that a pass beat by less than this is raised to that pass's rate. By more, it is discarded."""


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


def ceiling_rates(cells: PassTable) -> tuple[Rates, list[str]]:
    """The ceilings that no pass beat, and the kinds of those that were discarded because one did."""
    rates = Rates(*(ceiling_column(cells, "gb_per_s", *field.split("_")) for field in Rates._fields))
    # What was reached beside others can be reached alone, so a lower figure there was only disturbed.
    rates = rates._replace(
        storage_alone=np.maximum(rates.storage_alone, np.nan_to_num(rates.storage_together)),
        link_alone=np.maximum(rates.link_alone, np.nan_to_num(rates.link_together)),
    )
    kept, beaten = [], []
    for field, measured, reached in zip(Rates._fields, rates, _reached(cells, rates), strict=True):
        wrong = reached > _NOISE * measured
        kept.append(np.where(wrong, np.nan, np.maximum(measured, reached)))
        if wrong.any():
            beaten.append(field.split("_")[0])
    return Rates(*kept), list(dict.fromkeys(beaten))


def _reached(cells: PassTable, rates: Rates) -> Rates:
    """The best rates of the passes themselves."""
    node, nodes = cells.node_of_device[cells.device], len(cells.hosts)
    node_ns = cells.last_end_ns(cells.visit_of)[cells.visit_of]
    visits = np.bincount(cells.pass_of[np.unique(cells.visit_of, return_index=True)[1]])

    def best(owner: Array, count: int, amounts: Array, ns: Array, counted: Array | bool = True) -> Floats:
        found, mask = np.zeros(count), cells.done & (ns > 0) & counted
        np.fmax.at(found, owner[mask], amounts[mask] / ns[mask])
        return found

    linked = _link_binds(cells)
    side_by_side = linked & (cells.node_total(np.ones(len(node))) > 1)
    delivered = best(node, nodes, cells.node_total(cells.copied_bytes), node_ns, side_by_side)
    together = np.bincount(cells.node_of_device, np.nan_to_num(rates.link_together))
    excess = np.divide(delivered, together, out=np.zeros(nodes), where=together > 0)
    return Rates(
        storage_alone=best(node, nodes, cells.uncached_bytes, node_ns),
        storage_together=best(node, nodes, cells.uncached_bytes, node_ns, visits[cells.pass_of] > 1),
        cache_alone=best(node, nodes, cells.from_cache_bytes, node_ns),
        link_alone=best(cells.device, cells.device_count, cells.copied_bytes, cells["load_ns"], linked),
        link_together=np.nan_to_num(rates.link_together) * excess[cells.node_of_device],
    )


def _link_binds(cells: PassTable, members: Array | slice = slice(None)) -> Array:
    """On host the "link" was one thread's memmove for each device, which bounds no load of several threads."""
    return np.asarray(cells.on_gpus | ~(cells["lane_count"][members] > 1))


def list_ceilings(cells: PassTable, rates: Rates) -> list[Ceiling]:
    together = np.bincount(cells.node_of_device, np.nan_to_num(rates.link_together))
    found = []
    for field, values in rates._replace(link_together=np.where(together > 0, together, np.nan))._asdict().items():
        if len(measured := values[~np.isnan(values)]):
            kind, scope = field.split("_")
            found.append(Ceiling(kind, scope, len(measured), spread(measured.tolist())))
    return found


def storage_rates(cells: PassTable, rates: Rates, members: Array) -> Floats:
    nodes = cells.node_of_device[cells.device[members]]
    alone, together = rates.storage_alone[nodes], rates.storage_together[nodes]
    usual, other = (together, alone) if (nodes != nodes[0]).any() else (alone, np.full(len(nodes), np.nan))
    return np.where(np.isnan(usual), other, usual)


def storage_seconds(cells: PassTable, rates: Rates, members: Array) -> Floats:
    """For each cell of a pass, the least time in which storage could give its node what was not cached."""
    return np.asarray(cells.uncached_bytes[members] / 1e9 / storage_rates(cells, rates, members))


def bound_of(cells: PassTable, rates: Rates, members: Array, seconds: float) -> Bound | None:
    """Each ceiling gives a time that the pass could not beat. The longest binds."""
    device, size = cells.device[members], cells.copied_bytes[members]
    nodes, node = np.unique(cells.node_of_device[device], return_inverse=True)
    storage = storage_rates(cells, rates, members)
    if np.isnan(storage[cells.reads_storage[members]]).any():
        return None
    candidates = {
        "storage": (cells.uncached_bytes[members], storage),
        "cache": (cells.from_cache_bytes[members], rates.cache_alone[nodes][node]),
    }
    if _link_binds(cells, members).all():
        candidates["link"] = (size, rates.link_alone[device])
        if len(device) > len(nodes):
            candidates["links"] = (np.bincount(node, size), np.bincount(node, rates.link_together[device]))
    bounds = []
    for name, (amounts, gb_per_s) in candidates.items():
        least = np.divide(np.nan_to_num(amounts) / 1e9, gb_per_s, out=np.zeros(len(amounts)), where=gb_per_s > 0)
        if (time := min(float(least[slowest := least.argmax()]), seconds)) > 0:
            bounds.append(Bound(name, float(gb_per_s[slowest]), time, time / seconds))
    return max(bounds, key=lambda bound: bound.seconds, default=None)
