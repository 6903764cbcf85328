"""Turns a model and settings into each device's operations."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gguf_profile.errors import ProfileError, UsageError
from gguf_profile.model import Model
from gguf_profile.plan.ops import COPIES, Call, Ops, rows
from gguf_profile.plan.settings import Settings
from gguf_profile.units import format_size

MAX_OPS_PER_DEVICE = 2_000_000


@dataclass(frozen=True)
class Plan:
    """What one thread does, in order, to load `devices`."""

    devices: tuple[int, ...]
    ops: Ops
    sample: bool
    """Whether --max-bytes left anything out."""
    staging_bytes: int = 0
    """The most host memory that the load holds at once, the page cache apart."""
    notes: tuple[str, ...] = ()
    """What the report must say of this plan."""

    def allocations(self, device: int) -> Ops:
        return self.ops.compress((self.ops["device"] == device) & (self.ops["call"] == Call.ALLOCATE))

    def copies(self, device: int) -> Ops:
        return self.ops.compress((self.ops["device"] == device) & COPIES[self.ops["call"]])


def plan_load(model: Model, settings: Settings, free_bytes: Sequence[int | None], devices: Sequence[int]) -> Plan:
    """Plan the thread that feeds `devices`, on a node whose devices have `free_bytes` (None: unknown)."""
    if not model.tensor_bytes:
        raise ProfileError(f"{model.path} holds no tensor data, so there is nothing to load. Name a model.")
    (device,) = devices
    table = np.array([(t.file, t.offset, t.bytes) for t in model.tensors], np.int64)
    tensors = np.lexsort((table[:, 1], table[:, 0]))
    files, offsets, sizes = table[tensors].T
    sizes = np.clip((settings.max_bytes or model.tensor_bytes) - (sizes.cumsum() - sizes), 0, sizes)
    tensors, files, offsets, sizes = (column[sizes > 0] for column in (tensors, files, offsets, sizes))

    chunk = settings.chunk_size or int(sizes.max())
    pieces = -(-sizes // chunk)
    if (count := int(pieces.sum()) + len(sizes)) > MAX_OPS_PER_DEVICE:
        raise UsageError(
            f"Chunks of {format_size(chunk)} make {count:,} operations a device, and the limit is "
            f"{MAX_OPS_PER_DEVICE:,}. Raise --chunk-size, or take a sample with --max-bytes."
        )
    owner = np.repeat(np.arange(len(sizes)), pieces)
    within = (np.arange(len(owner)) - (pieces.cumsum() - pieces)[owner]) * chunk
    allocations = rows(
        Call.ALLOCATE, len(sizes), device=device, tensor=tensors, allocation=np.arange(len(sizes)), bytes=sizes
    )
    copies = rows(
        Call.COPY,
        len(owner),
        device=device,
        file=files[owner],
        tensor=tensors[owner],
        allocation=owner,
        bytes=np.minimum(sizes[owner] - within, chunk),
        offset_in_tensor=within,
        file_offset=offsets[owner] + within,
        device_offset=within,
    )
    body = np.concatenate([allocations, copies])
    used = np.unique(files)
    opening = [rows(call, len(used), device=device, file=used) for call in (Call.OPEN, Call.MAP)]
    ops = np.concatenate([*opening, body[np.argsort(body["allocation"], kind="stable")]])
    return Plan((device,), ops, sample=int(sizes.sum()) < model.tensor_bytes)
