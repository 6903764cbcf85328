"""Turns a model and settings into the operations of one worker."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gguf_profile.errors import ProfileError
from gguf_profile.model import Model
from gguf_profile.ops.ranges import Ranges
from gguf_profile.ops.table import COPIES, Call, Ops, taken
from gguf_profile.plan.llama.placement import HOST, Parts, place
from gguf_profile.plan.node import Node
from gguf_profile.plan.notes import plan_notes
from gguf_profile.plan.sequence import Sequencer
from gguf_profile.plan.settings import Settings, resolve


@dataclass(frozen=True)
class Whole:
    """What a worker's load comes to when it is no sample."""

    copied_bytes: dict[int, int]
    """By device."""
    file_bytes: int
    """The distinct bytes of the model that its node reads."""
    host_read_bytes: int = 0
    """What it reads of the tensors that stay on the host."""
    one_allocation: bool = False
    """Whether each device has just one, so that a sample makes as many."""


@dataclass(frozen=True)
class Plan:
    """What one worker does to load `devices`."""

    devices: tuple[int, ...]
    ops: Ops
    sample: bool
    """Whether anything was left out."""
    whole: Whole
    staging_bytes: int = 0
    """The most host memory that the load holds at once, the page cache apart."""
    notes: tuple[str, ...] = ()
    """What the report must say of this plan."""
    host_tensors: tuple[int, ...] = ()
    """Those that the split leaves on the host."""

    @property
    def shares_ring(self) -> bool:
        return bool((self.ops["call"] == Call.MEET).any())

    def allocations(self, device: int) -> Ops:
        return taken(self.ops, (self.ops["device"] == device) & (self.ops["call"] == Call.ALLOCATE))

    def copies(self, device: int) -> Ops:
        return taken(self.ops, (self.ops["device"] == device) & COPIES[self.ops["call"]])


def require_tensors(model: Model) -> None:
    if not model.tensor_bytes:
        raise ProfileError(
            f"{model.path} has no tensors with data, so there is nothing to load. It may be a vocabulary alone: "
            "name a whole model."
        )


def plan_load(
    model: Model,
    settings: Settings,
    free_bytes: Sequence[int | None],
    devices: Sequence[int],
    node: Node | None = None,
    within: Ranges | None = None,
) -> Plan:
    """Plan the worker that feeds `devices`, on a node whose devices have `free_bytes` (None: unknown).

    A source that is left to each pass is planned as buffered. `within` leaves only those bytes to load.
    """
    require_tensors(model)
    settings, node, count = resolve(settings), node or Node(), len(free_bytes)
    sequencer = Sequencer(model, settings, node, count)
    if settings.split_mode == "replicate":
        tensors = np.flatnonzero(sequencer.sizes).repeat(len(devices))
        placed = Parts(np.resize(devices, len(tensors)), tensors, np.zeros_like(tensors), sequencer.sizes[tensors])
        notes: list[str] = []
        first = 0
    else:
        placed, notes = place(model, settings, free_bytes, node)
        first = min(placed.device[placed.device != HOST].tolist(), default=HOST)
    on_host = placed.take(placed.device == HOST)
    notes += plan_notes(model, settings, node, count, int(on_host.bytes.sum()))
    if not sequencer.pattern.loads_host_tensors:
        placed = placed.take(placed.device != HOST)
    parts, created = sequencer.in_load_order(placed, within)
    sample = bool(parts.bytes.sum() < placed.bytes.sum())
    ops, staging_bytes = sequencer.operations(parts, created, list(devices), first, sample)
    reads_for_host = sequencer.pattern.loads_host_tensors and not sequencer.mapped and first in devices
    whole = Whole(
        {device: int(placed.bytes[placed.device == device].sum()) for device in devices},
        sequencer.file_bytes(placed),
        int(on_host.bytes.sum()) if reads_for_host else 0,
        sequencer.pattern.allocator in ("buffer", "packed"),
    )
    return Plan(tuple(devices), ops, sample, whole, staging_bytes, tuple(notes), tuple(on_host.tensor.tolist()))
