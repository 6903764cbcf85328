"""Nodes and devices that are slower than their peers by more than the noise explains.

Peers have the same GPU model and PCIe link. What is compared is the logarithm of each one's median rate, against
the peers' median, in units of their median absolute deviation (Iglewicz and Hoaglin's modified z-score).
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gguf_profile.analysis.stats import Floats, medians_by, student_t
from gguf_profile.analysis.tables.devices import main_group
from gguf_profile.analysis.tables.pass_table import Array, PassTable
from gguf_profile.ops import Kind
from gguf_profile.text import parse_spans

FALSE_ALARMS = 0.01
"""The chance of accusing anything in a healthy run, shared among all that is tested."""
MIN_SLOWDOWN = 1.15
# Workers that share cores finish in whatever order the kernel favours, and it tends to favour the same ones.
MIN_SLOWDOWN_CROWDED = 2.5
MIN_SLOWDOWN_OF_PAIR = 1.5
MIN_SLOWDOWN_OF_FEW_PASSES, _ENOUGH_PASSES = 2.0, 3
_GOOD_PASS_SIGMAS = 2.5
_PLAIN_SLOWDOWN = 3
_MAD_TO_SIGMA = 1.4826
_MAD_EFFICIENCY = 0.37


@dataclass(frozen=True)
class Straggler:
    """A whole node, or else one device."""

    cache: str
    host: str
    devices: list[int]
    whole_node: bool
    gb_per_s: float
    peers_gb_per_s: float
    peers: int


def crowded_nodes(cells: PassTable) -> Array:
    """By node: whether some pass had more workers at once than the CPUs that they were bound to."""
    cpus: dict[int, set[int]] = defaultdict(set)
    for node, spans in set(zip(cells.node_of_device.tolist(), cells.of_devices("cpus").tolist(), strict=True)):
        cpus[node] |= parse_spans(spans)
    node = cells.node_of_device[cells.device]
    pids = np.nan_to_num(cells.of_devices("pid")[cells.device]).astype(int)
    workers = np.unique(np.column_stack([node, cells.pass_of, pids]), axis=0)
    visits, counts = np.unique(workers[:, :2], axis=0, return_counts=True)
    most = np.zeros(len(cells.hosts), int)
    np.maximum.at(most, visits[:, 0], counts)
    return np.array([0 < len(cpus[node]) < count for node, count in enumerate(most.tolist())])


def find_stragglers(cells: PassTable) -> list[Straggler]:
    """Devices are judged by warm passes, in which storage plays no part. Nodes are judged cold as well."""
    kinds = [
        (name, str(speed), str(width))
        for name, speed, width in zip(
            *(cells.of_devices(name).tolist() for name in ("name", "slot_link_gts", "slot_link_width")), strict=True
        )
    ]
    if cells.imported:
        # A trace's processes are alike only if they loaded the same.
        sizes = cells.by_device(cells.copied_bytes, main_group(cells) or "").tolist()
        kinds = [(*kind[:2], f"{size:.2g}") for kind, size in zip(kinds, sizes, strict=True)]
    members = cells.devices_of_node
    node_kinds = [tuple(sorted(kinds[device] for device in devices)) for devices in members]
    least = np.where(crowded_nodes(cells), MIN_SLOWDOWN_CROWDED, MIN_SLOWDOWN)
    tests = cells.device_count + len(members) * len(cells.groups)
    # Where devices share out a model, one of them also does the node's own work, and in a trace the program does.
    # There only the time in which data moved is comparable.
    replicas = (cells.stores[0].attributes.get("config") or {}).get("split_mode") == "replicate" and not cells.serial
    times = cells.own_ns if replicas else cells["summary/total_ns"][:, [Kind.COPY, Kind.WAIT]].sum(axis=1)
    if cells.queues:
        # Devices that share a ring all wait for the slowest, which only their time on the device singles out.
        times = cells.copy_ns

    found: list[Straggler] = []
    for group in sorted(cells.groups, key=lambda name: name != main_group(cells)):
        mask = cells.of_group(group) & (cells.copied_bytes > 0) & (times > 0)
        rates, device = np.log(cells.copied_bytes[mask] / times[mask]), cells.device[mask]
        keys = np.column_stack([cells.node_of_device[device], cells.store[mask], cells.repeat[mask]])
        visits, visit_of, sizes = np.unique(keys, axis=0, return_inverse=True, return_counts=True)
        if group == main_group(cells):
            # A node is slow only if most of its devices are.
            node_rates = medians_by(visit_of.ravel(), rates, len(visits), upper=True)
        else:
            # Storage holds up the whole node, wherever in the pass it is read.
            ends = np.zeros(len(visits))
            np.maximum.at(ends, visit_of.ravel(), cells["load_ns"][mask])
            node_rates = np.log(np.bincount(visit_of.ravel(), cells.copied_bytes[mask]) / sizes / ends)
        named = {straggler.host for straggler in found}
        for node, rate, usual, peers in _outliers(visits[:, 0], node_rates, node_kinds, least, tests):
            if cells.hosts[node] not in named:
                found.append(Straggler(group, cells.hosts[node], members[node], True, rate, usual, peers))
        if group == main_group(cells):
            named = {straggler.host for straggler in found}
            for number, rate, usual, peers in _outliers(device, rates, kinds, least[cells.node_of_device], tests):
                if (host := cells.hosts[cells.node_of_device[number]]) not in named:
                    found.append(Straggler(group, host, [number], False, rate, usual, peers))
    return sorted(found, key=lambda straggler: straggler.gb_per_s / straggler.peers_gb_per_s)


def _outliers(
    owner: Array, log_rates: Floats, kinds: Sequence[Hashable], least: Floats, tests: int
) -> Iterator[tuple[int, float, float, int]]:
    """Each slow unit with its rate, its peers' rate and their number."""
    count = len(kinds)
    typical, passes = medians_by(owner, log_rates, count), np.bincount(owner, minlength=count)
    means = np.bincount(owner, log_rates, count) / np.maximum(passes, 1)
    squares = np.bincount(owner, (log_rates - means[owner]) ** 2, count)
    alike = defaultdict(list)
    for unit in np.flatnonzero(passes).tolist():
        alike[kinds[unit]].append(unit)
    for units in alike.values():
        # Of a pair, neither shows what is usual, so the gap must be wide and rest on the passes' own scatter.
        pair, repeats = len(units) == 2, int((passes[units] - 1).sum())
        centre = float((np.max if pair else np.median)(typical[units]))
        suspects = [
            unit for unit in units if centre - typical[unit] >= np.log(max(least[unit], MIN_SLOWDOWN_OF_PAIR * pair))
        ]
        if not suspects or (pair and not repeats):
            continue
        # A few peers may agree by chance, so the scatter between one unit's own passes sets a floor.
        between = (not pair) * _MAD_TO_SIGMA * np.median(np.abs(typical[units] - centre))
        within = _scatter(squares[units], passes[units] - 1)
        degrees = max(1.0, _MAD_EFFICIENCY * (len(units) - 1)) + repeats
        critical = student_t(degrees, 1 - FALSE_ALARMS / tests) * np.sqrt(1 + np.pi / 2 / len(units))
        for unit in suspects:
            noise = max(between, within * np.sqrt(min(1, np.pi / 2 / passes[unit])))
            # Among a thousand devices some meet a hiccup in two passes of three, so even the good passes must lag.
            good = np.sort(log_rates[owner == unit])[-1 - passes[unit] // 5]
            lag = np.log(least[unit] if passes[unit] >= _ENOUGH_PASSES else MIN_SLOWDOWN_OF_FEW_PASSES)
            clear = centre - typical[unit] > critical * noise and centre - good > max(lag, _GOOD_PASS_SIGMAS * within)
            # A few noisy passes make the bar very high, and no noise explains a gap this wide in every one.
            if clear or centre - good > lag + np.log(_PLAIN_SLOWDOWN):
                yield unit, float(np.exp(typical[unit])), float(np.exp(centre)), len(units) - 1


def _scatter(squares: Array, degrees: Array) -> float:
    """The deviation of one pass, from the median unit, so that one unit's bad pass hides no straggler."""
    squares, degrees = squares[degrees > 0], degrees[degrees > 0]
    # The median of a variance estimate lies below its mean, by Wilson and Hilferty's factor.
    return float(np.sqrt(np.median(squares / degrees / (1 - 2 / 9 / degrees) ** 3))) if len(degrees) else 0.0
