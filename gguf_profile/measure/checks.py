"""Has the workers plan their loads, and refuses one that does not fit, before any allocation."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from gguf_profile.agent.messages import Failure, Planned
from gguf_profile.agent.session import Session
from gguf_profile.config import Config
from gguf_profile.errors import ProfileError
from gguf_profile.measure.assignment import by_node, by_worker, describe
from gguf_profile.measure.deployment import Deployment, gpu_key
from gguf_profile.ops import Ops, range_bytes
from gguf_profile.plan import FIT_REMEDY, SPLIT_INSTEAD, Node, require_tensors, resolve
from gguf_profile.plan.patterns import PATTERNS
from gguf_profile.units import format_size


def plan_and_check(deployment: Deployment, config: Config) -> tuple[Config, dict[str, Planned]]:
    """Have each worker plan its load, and refuse one that does not fit. Also returns the configuration in effect."""
    require_tensors(deployment.model)
    may_split = config.split_mode is None
    config = resolve(config, integrated=any(slot.info.integrated for slot in deployment.slots))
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
    for node, slots in by_node(deployment.slots).items():
        plans = [planned[address] for address in by_worker(slots)]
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
    for slots in by_node(deployment.slots).values():
        near = [deployment.opened[address].cpus for address in by_worker(slots)]
        cpus = min(*map(len, near), len(set().union(*near)) // (1 if config.schedule == "solo" else len(near)))
        ordinals, sizes = [slot.info.ordinal for slot in slots], [slot.info.total_bytes for slot in slots]
        node = Node(ordinals, sizes, cpus=max(cpus, 1), cpu_copies=slots[0].survey.backend == "host")
        arguments |= dict.fromkeys(
            by_worker(slots), (config, [deployment.free_bytes(slot) for slot in slots], node, deployment.table)
        )
    return deployment.fleet.step("plan", Session.plan, arguments)


def _misfit(deployment: Deployment, planned: Mapping[str, Planned]) -> str | None:
    sharers = defaultdict(list)
    for slot in deployment.slots:
        sharers[gpu_key(slot)].append(slot)
    for slots in sharers.values():
        needed = sum(planned[slot.address].allocated_bytes[slot.number] for slot in slots)
        free = [size for slot in slots if (size := deployment.free_bytes(slot)) is not None]
        if free and needed > min(free):
            shared = f" for the {len(slots)} devices that share it" if len(slots) > 1 else ""
            return (
                f"{describe(slots[:1])}: it needs {format_size(needed)}{shared}, and {format_size(min(free))} is free"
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
    for slot in deployment.slots:
        plan, limit = planned[slot.address], slot.identity.memory_limit
        if limit and (needed := plan.resident_bytes + plan.host_bytes + range_bytes(plan.ranges)) > limit:
            failures[slot.address] = Failure(
                f"Dask pauses its worker at {format_size(limit)}, and with the mapped model it would reach "
                f"{format_size(needed)}. Start the workers with --memory-limit 0"
            )
    deployment.fleet.raise_failures(failures)
