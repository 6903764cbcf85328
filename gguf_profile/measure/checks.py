"""Everything that can refuse a run, done before any allocation."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from gguf_profile.agent.messages import Failure, Opened, Planned
from gguf_profile.agent.session import Session
from gguf_profile.cluster.client_side import Fleet
from gguf_profile.config import Config
from gguf_profile.errors import ProfileError
from gguf_profile.measure.assignment import Seat, by_node, by_worker, describe
from gguf_profile.model import Model
from gguf_profile.ops import Ops, range_bytes
from gguf_profile.plan import FIT_REMEDY, SPLIT_INSTEAD, Node, require_tensors, settled
from gguf_profile.plan.patterns import PATTERNS
from gguf_profile.text import listed
from gguf_profile.units import format_size


@dataclass(frozen=True)
class Deployment:
    """Workers that have opened the same model and their devices."""

    fleet: Fleet
    seats: Sequence[Seat]
    opened: Mapping[str, Opened]
    model: Model
    generated: bool = False
    """Whether `model` is only data that each worker made up."""
    table: Ops | None = None
    """What each node replays, where that is not planned from the model."""

    def free_bytes(self, seat: Seat) -> int | None:
        memory = self.opened[seat.address].memory[seat.number]
        return memory.free_bytes if memory else None


def deploy(fleet: Fleet, seats: Sequence[Seat], path: str | int, config: Config) -> Deployment:
    processes = Counter(gpu for gpu, _ in {(_gpu(seat), seat.address) for seat in seats})
    arguments = {
        address: (path, config, {seat.number: seat.info for seat in group}, processes[_gpu(group[0])])
        for address, group in by_worker(seats).items()
    }
    opened = fleet.step("read header", Session.open, arguments)
    _check_same_model(seats, opened, str(path))
    busy = [
        f"{describe([seat])}: {evidence}"
        for seat in seats
        if (evidence := opened[seat.address].other_jobs.get(seat.number))
    ]
    if busy:
        raise ProfileError(
            f"Another job is using {listed(busy, 3)}. A run would disturb it and be disturbed. "
            "Pick other GPUs with --device-ids, or pass --allow-busy."
        )
    (model,) = fleet.step("list tensors", Session.model, {seats[0].address: ()}).values()
    return Deployment(fleet, seats, opened, model, generated=isinstance(path, int))


def _gpu(seat: Seat) -> tuple[str, str | None, int]:
    return seat.node, seat.info.pci_bus_id, seat.info.ordinal


def _check_same_model(seats: Sequence[Seat], opened: Mapping[str, Opened], path: str) -> None:
    holders: dict[str, dict[str, None]] = defaultdict(dict)
    for seat in seats:
        holders[opened[seat.address].fingerprint][seat.node] = None
    usual, *others = sorted(holders.values(), key=len, reverse=True)
    if others:
        odd = [node for nodes in others for node in nodes]
        raise ProfileError(
            f"{path} on {listed(odd)} is not the same model as on {listed(list(usual), 3)}: the fingerprints differ. "
            "Copy it again, or leave those nodes out with --exclude."
        )


def plan_and_check(deployment: Deployment, config: Config) -> tuple[Config, dict[str, Planned]]:
    """Have each worker plan its load, and refuse one that does not fit. Also returns the configuration in effect."""
    require_tensors(deployment.model)
    may_split = config.split_mode is None
    config = settled(config, integrated=any(seat.info.integrated for seat in deployment.seats))
    planned = _plan(deployment, config)
    if misfit := _misfit(deployment, planned):
        if not may_split:
            raise ProfileError(f"The model does not fit {misfit}. {FIT_REMEDY}")
        config = replace(config, split_mode="layer")
        planned = _plan(deployment, config)
        if still := _misfit(deployment, planned):
            raise ProfileError(
                f"The model does not fit {misfit}. Split by layers, it does not fit {still}. {FIT_REMEDY}"
            )
        planned = {at: replace(plan, notes=(SPLIT_INSTEAD, *plan.notes)) for at, plan in planned.items()}
    for node, seats in by_node(deployment.seats).items():
        plans = [planned[address] for address in by_worker(seats)]
        if not any(plan.copied_bytes for plan in plans):
            raise ProfileError(
                "These settings leave every tensor on the host, so there is no upload to time. Raise -ngl, or see "
                "what goes where with `gguf-profile plan`."
            )
        _check_host_memory(node, plans, config)
    _check_dask_limits(deployment, planned)
    if PATTERNS[config.pattern].pipelines and (most := max(plan.staging_bytes for plan in planned.values())):
        shared = ", shared with the others of its node" if any(plan.shares_ring for plan in planned.values()) else ""
        note = f"Each worker stages through at most {format_size(most)}{shared}."
        planned = {at: replace(plan, notes=(*plan.notes, note)) for at, plan in planned.items()}
    return config, planned


def _plan(deployment: Deployment, config: Config) -> dict[str, Planned]:
    arguments: dict[str, tuple[Config, list[int | None], Node, Ops | None]] = {}
    for seats in by_node(deployment.seats).values():
        near = [deployment.opened[address].cpus for address in by_worker(seats)]
        cpus = min(*map(len, near), len(set().union(*near)) // (1 if config.schedule == "solo" else len(near)))
        ordinals, sizes = [seat.info.ordinal for seat in seats], [seat.info.total_bytes for seat in seats]
        node = Node(ordinals, sizes, cpus=max(cpus, 1), cpu_copies=seats[0].survey.backend == "host")
        arguments |= dict.fromkeys(
            by_worker(seats), (config, [deployment.free_bytes(seat) for seat in seats], node, deployment.table)
        )
    return deployment.fleet.step("plan", Session.plan, arguments)


def _misfit(deployment: Deployment, planned: Mapping[str, Planned]) -> str | None:
    sharers = defaultdict(list)
    for seat in deployment.seats:
        sharers[_gpu(seat)].append(seat)
    for seats in sharers.values():
        needed = sum(planned[seat.address].allocated_bytes[seat.number] for seat in seats)
        free = [size for seat in seats if (size := deployment.free_bytes(seat)) is not None]
        if free and needed > min(free):
            shared = f" for the {len(seats)} devices that share it" if len(seats) > 1 else ""
            return (
                f"{describe(seats[:1])}: it needs {format_size(needed)}{shared}, and {format_size(min(free))} is free"
            )
    return None


def _check_host_memory(node: str, plans: Sequence[Planned], config: Config) -> None:
    needed, room = sum(plan.host_bytes for plan in plans), min(plan.room for plan in plans)
    if needed > room.bytes:
        remedy = "drop --verify, which on host keeps every byte" if config.verify else "allow it more memory"
        if config.staging != "none" and not config.verify:
            remedy = "shrink the staging with --chunk-size or --threads. --source mmap --staging none needs none"
        raise ProfileError(
            f"The buffers do not fit in RAM on {node}: they need {format_size(needed)}, and {room.limited_by} has "
            f"{format_size(room.bytes)} available. Use fewer --devices, take a sample with --max-bytes, or {remedy}."
        )


def _check_dask_limits(deployment: Deployment, planned: Mapping[str, Planned]) -> None:
    """Dask counts mapped pages of the model as a worker's own memory, and would pause or kill it."""
    failures = {}
    for seat in deployment.seats:
        plan, limit = planned[seat.address], seat.identity.memory_limit
        if limit and (needed := plan.resident_bytes + plan.host_bytes + range_bytes(plan.ranges)) > limit:
            failures[seat.address] = Failure(
                f"Dask pauses its worker at {format_size(limit)}, and with the mapped model it would reach "
                f"{format_size(needed)}. Start the workers with --memory-limit 0"
            )
    deployment.fleet.raise_failures(failures)
