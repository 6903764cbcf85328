"""Finds the workers, waits for those that are expected, and seats a device on each."""

import itertools
import pkgutil
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from distributed.comm.addressing import get_address_host

from gguf_profile.config import Config
from gguf_profile.devices import DeviceInfo
from gguf_profile.devices.choice import offered_devices
from gguf_profile.errors import ProfileError
from gguf_profile.hostlist import matches
from gguf_profile.progress import Progress
from gguf_profile.tasks import hub, worker
from gguf_profile.tasks.fleet import Fleet
from gguf_profile.tasks.messages import Identity, Survey
from gguf_profile.tasks.session import Session
from gguf_profile.text import counted, listed, natural_order
from gguf_profile.version import __version__

VERSION_NAME = "gguf_profile.version:__version__"
_POLL_SECONDS = 0.2

Nodes = dict[str, dict[str, Identity]]
"""Each node's workers, by address."""


@dataclass(frozen=True)
class Seat:
    """One device of the run, and the worker that feeds it."""

    device: int
    node: str
    number: int
    """The device's place among those of its node."""
    info: DeviceInfo
    address: str
    identity: Identity
    survey: Survey


def find_workers(fleet: Fleet, config: Config, progress: Progress) -> tuple[Nodes, list[str]]:
    """Wait, up to --wait, for the workers that the run needs. Also returns notes for the report."""
    known: dict[str, Identity] = {}
    deadline, said = time.monotonic() + config.wait, None
    while True:
        fleet.interrupt.check()
        live = fleet.on_scheduler(hub.beats)
        known |= _identify(fleet, live.keys() - known.keys())
        everyone = _by_node({at: known[at] for at in live if at in known and at not in fleet.watchdog.unreachable})
        nodes = {name: workers for name, workers in everyone.items() if _chosen(name, config)}
        announced = {name: count for name, count in fleet.on_scheduler(hub.announced).items() if _chosen(name, config)}
        here = Counter(identity.host for workers in nodes.values() for identity in workers.values())
        short = [f"{name} ({here[name]} of {count} workers)" for name, count in announced.items() if here[name] < count]
        unmatched = [name for name in config.nodes or () if not any(matches(node, [name]) for node in everyone)]
        joining = any(0 < here[name] < count for name, count in announced.items())
        if not unmatched and (here.total() >= config.devices if config.devices else nodes and not joining):
            if typos := [name for name in config.exclude or () if not any(matches(n, [name]) for n in everyone)]:
                progress.say(f"--exclude matches no node of the cluster with {listed(typos)}.")
            return nodes, [f"Missing from the cluster, so not measured: {listed(short)}."] if short else []
        wanted = f" of {config.devices}" if config.devices else ""
        present = listed([f"{name} ({len(workers)})" for name, workers in nodes.items()])
        state = f"{here.total()}{wanted} workers are here{': ' if nodes else ''}{present}."
        if missing := short + [name for name in unmatched if name not in announced]:
            state += f" Missing: {listed(missing, 16)}."
        if time.monotonic() >= deadline:
            raise ProfileError(f"After {config.wait:g} s, {state} Start the rest, ask for fewer, or raise --wait.")
        if state != said:
            progress.say(f"Waiting: {(said := state)}")
        time.sleep(_POLL_SECONDS)


def _identify(fleet: Fleet, addresses: set[str]) -> dict[str, Identity]:
    # Asked through the standard library, since another version may not understand this one's calls.
    versions = fleet.on_workers(addresses, pkgutil.resolve_name, VERSION_NAME)
    wrong = {
        f"{get_address_host(address)} ({'not installed' if isinstance(version, ImportError) else version})"
        for address, version in versions.items()
        if version != __version__ and not isinstance(version, OSError)
    }
    if wrong:
        raise ProfileError(f"This is gguf-profile {__version__}, unlike on {listed(sorted(wrong))}. Install it there.")
    answers = fleet.on_workers(addresses, worker.identify)
    return {address: answer for address, answer in answers.items() if isinstance(answer, Identity)}


def _by_node(identities: Mapping[str, Identity]) -> Nodes:
    """Machines that share a host name are told apart by their addresses."""
    groups: dict[tuple[str, str], dict[str, Identity]] = defaultdict(dict)
    for address, identity in sorted(identities.items(), key=lambda item: item[1].pid):
        groups[identity.host, get_address_host(address)][address] = identity
    namesakes = Counter(host for host, _ in groups)
    named = {host if namesakes[host] == 1 else f"{host}@{ip}": workers for (host, ip), workers in groups.items()}
    return {name: named[name] for name in sorted(named, key=natural_order)}


def _chosen(node: str, config: Config) -> bool:
    return (config.nodes is None or matches(node, config.nodes)) and not matches(node, config.exclude or ())


def seat_devices(fleet: Fleet, nodes: Nodes, config: Config) -> list[Seat]:
    for name, workers in nodes.items():
        if len({identity.pid for identity in workers.values()}) < len(workers):
            raise ProfileError(
                f"The workers on {name} are threads of one process, whose GIL would get into the timings. "
                "Start the cluster with a process for each worker."
            )
    fleet.enter({address: name for name, workers in nodes.items() for address in workers})
    surveys = fleet.step("find devices", Session.survey, dict.fromkeys(fleet.labels, (config.backend,)))
    if len(backends := {survey.backend: fleet.labels[address] for address, survey in surveys.items()}) > 1:
        found = listed([f"{backend} on {node}" for backend, node in backends.items()])
        raise ProfileError(f"The nodes have different back ends: {found}. Pass --backend, --nodes or --exclude.")

    offers = {}
    for name, workers in nodes.items():
        try:
            offers[name] = _offers(workers, surveys, config)
        except ProfileError as error:
            raise ProfileError(f"{name}: {error}") from None
    shares = _spread(offers, config.devices)
    seats: list[Seat] = []
    for name, offer in offers.items():
        for number, (address, info) in enumerate(offer[: shares[name]]):
            if config.schedule == "serial":
                address, info = offer[0][0], _as_seen_by(surveys[offer[0][0]], surveys[address], info, name)
            seats.append(Seat(len(seats), name, number, info, address, nodes[name][address], surveys[address]))
    fleet.keep({address: describe(group) for address, group in by_worker(seats).items()})
    return seats


def _spread(offers: Mapping[str, Sequence[object]], count: int | None) -> Counter[str]:
    """How many devices each node gives: as evenly as they can."""
    rounds = itertools.zip_longest(*([name] * len(offer) for name, offer in offers.items()))
    dealt = [name for names in rounds for name in names if name is not None]
    if count and count > len(dealt):
        has = listed([f"{name} ({len(offer)})" for name, offer in offers.items()])
        raise ProfileError(
            f"{counted(count, 'device')} asked for, and the cluster has {counted(len(dealt), 'GPU')} with a worker: "
            f"{has}. Pass --devices {len(dealt)}."
        )
    return Counter(dealt[:count])


def _gpus(survey: Survey) -> dict[tuple[str | None, int], DeviceInfo]:
    """Keyed so that workers with different visible devices agree. Partitions of a GPU may share an address."""
    seen: Counter[str | None] = Counter()
    keyed = {}
    for info in survey.devices:
        keyed[info.pci_bus_id, seen[info.pci_bus_id]] = info
        seen[info.pci_bus_id] += 1
    return keyed


def _offers(
    workers: Mapping[str, Identity], surveys: Mapping[str, Survey], config: Config
) -> list[tuple[str, DeviceInfo]]:
    """Pair a node's devices with workers that can see them."""
    first = surveys[next(iter(workers))]
    views = {address: _gpus(surveys[address]) for address in workers}
    gpus = {key: info for view in views.values() for key, info in view.items()}
    ours = all(identity.ours for identity in workers.values())
    every_worker = first.backend == "host" and not config.device_ids and (ours or config.devices)
    wanted = offered_devices(
        first.backend, list(gpus.values()), len(workers) if every_worker else None, config.device_ids
    )
    keys = {id(info): key for key, info in gpus.items()}
    free = sorted(workers, key=lambda address: len(views[address]))
    offers = []
    for key in (keys[id(info)] for info in wanted):
        if address := next((address for address in free if key in views[address]), None):
            free.remove(address)
            offers.append((address, views[address][key]))
    if len(offers) < len(wanted) and not config.devices and (config.device_ids or not ours):
        raise ProfileError(
            f"{counted(len(wanted), 'device')} to load, and only {counted(len(offers), 'worker')} for them. "
            "Start a worker process for each, or pass --devices."
        )
    return offers


def _as_seen_by(feeder: Survey, owner: Survey, info: DeviceInfo, node: str) -> DeviceInfo:
    key = next(key for key, gpu in _gpus(owner).items() if gpu == info)
    if (seen := _gpus(feeder).get(key)) is None:
        raise ProfileError(
            f"{node}: the serial schedule feeds every GPU from one worker, which cannot see {info.pci_bus_id}. "
            "Let the workers see all GPUs, or pass --schedule together."
        )
    return seen


def by_worker(seats: Iterable[Seat]) -> dict[str, list[Seat]]:
    return _grouped(seats, "address")


def by_node(seats: Iterable[Seat]) -> dict[str, list[Seat]]:
    return _grouped(seats, "node")


def _grouped(seats: Iterable[Seat], attribute: str) -> dict[str, list[Seat]]:
    groups = defaultdict(list)
    for seat in seats:
        groups[getattr(seat, attribute)].append(seat)
    return dict(groups)


def describe(seats: Sequence[Seat]) -> str:
    """Devices of one node, as an error names them."""
    first, last = seats[0], seats[-1]
    if len(seats) > 1:
        return f"devices {first.device}–{last.device} ({first.node})"
    return f"device {first.device} ({', '.join(filter(None, [first.node, first.info.pci_bus_id]))})"
