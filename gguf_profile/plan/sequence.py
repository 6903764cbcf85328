"""Puts a node's placed parts in order, and writes the operations that load one worker's share of them."""

import numpy as np
from numpy.typing import NDArray

from gguf_profile.model import Model
from gguf_profile.ops.ranges import Ranges, merge_ranges, overlaps, range_bytes
from gguf_profile.ops.table import Call, Ops, inserted, joined, rows
from gguf_profile.plan.knobs import pipeline_shape
from gguf_profile.plan.llama.placement import HOST, Parts
from gguf_profile.plan.llama.roles import read_on_demand
from gguf_profile.plan.node import Node
from gguf_profile.plan.patterns import PATTERNS
from gguf_profile.plan.settings import Settings
from gguf_profile.plan.steps import transfers
from gguf_profile.plan.steps.allocators import Integers, lay_out
from gguf_profile.plan.steps.lanes import in_lanes, split_among_threads
from gguf_profile.plan.steps.opening import open_files, populate_files, populate_parts
from gguf_profile.plan.steps.pipeline import pipeline
from gguf_profile.units import MIB


class Sequencer:
    """`settings` must be resolved. `count` is the number of the node's devices."""

    def __init__(self, model: Model, settings: Settings, node: Node, count: int) -> None:
        self.model, self.settings, self.node, self.count = model, settings, node, count
        self.pattern = PATTERNS[settings.pattern]
        self.files, self.offsets, self.sizes = np.array([(t.file, t.offset, t.bytes) for t in model.tensors]).T
        self.mapped = settings.source == "mmap"
        self.read = Call.STAGE if self.mapped else Call.READ
        self.pinned = settings.staging == "pinned"
        self.block = (settings.source == "direct" and node.block_bytes) or 1
        self.populates = self.mapped and self.pattern.populate

    def in_load_order(self, parts: Parts, within: Ranges | None) -> tuple[Parts, Integers]:
        """The parts within --max-bytes and the ranges, and each one's place in the order that memory is laid out."""
        # llama.cpp takes devices in the order of their names, which puts ROCm10 before ROCm2.
        names = np.array([*map(str, self.node.numbers(self.count)), "host"])
        turn = names.argsort().argsort()[parts.device]
        if self.pattern.order == "graph":
            keys = [turn] if self.mapped else [np.where(parts.device == HOST, 0, -parts.bytes), turn]
        else:
            keys = [self.offsets[parts.tensor], self.files[parts.tensor], *[turn] * self.pinned]
        order = np.lexsort(keys)
        parts = parts.take(order)
        if most := self.settings.max_bytes:
            for device in np.unique(parts.device):
                sizes = parts.bytes[parts.device == device]
                parts.bytes[parts.device == device] = np.clip(most - (sizes.cumsum() - sizes), 0, sizes)
        created = order if self.pattern.order == "graph" else np.arange(len(order))
        parts, created = parts.take(parts.bytes > 0), created[parts.bytes > 0]
        if within is None:
            return parts, created
        which, skipped, sizes = overlaps(self._positions(parts), parts.bytes, within)
        return Parts(parts.device[which], parts.tensor[which], parts.start[which] + skipped, sizes), created[which]

    def file_bytes(self, parts: Parts) -> int:
        """The distinct bytes of the model that a node reads to load all of these parts."""
        if self._populates_files:
            return sum(file.bytes for file in self.model.files)
        begins = self._positions(parts)
        return range_bytes(merge_ranges([np.column_stack([begins, begins + parts.bytes])]))

    def _positions(self, parts: Parts) -> Integers:
        starts: Integers = np.array(self.model.file_starts, np.int64)[self.files] + self.offsets
        return starts[parts.tensor] + parts.start

    @property
    def _populates_files(self) -> bool:
        return self.populates and not any(map(read_on_demand, self.model.tensors))

    def operations(
        self, parts: Parts, created: Integers, devices: list[int], first: int, sample: bool
    ) -> tuple[Ops, int]:
        """The worker that feeds the node's `first` device also does what is done once for the node."""
        own = np.isin(parts.device, devices)
        if not own.any():
            return joined(), 0
        table = rows(
            self.pattern.copy,
            len(own),
            device=np.where(parts.device == HOST, first, parts.device),
            file=self.files[parts.tensor],
            tensor=parts.tensor,
            bytes=parts.bytes,
            offset_in_tensor=parts.start,
            file_offset=self.offsets[parts.tensor] + parts.start,
        )
        leads, copies = first in devices, table[own]
        early, between, places = self._allocate(copies, parts.take(own), created[own])
        if self.pattern.pipelines:
            bodies, staging_bytes = self._pipeline(copies, devices)
        elif (self.settings.threads or 1) == 1:
            ops, starts, staging_bytes = self._transfer(copies, self._chunk(copies))
            bodies, between = [inserted(ops, starts[places], between)], joined()
        else:
            chunk = self._chunk(copies)
            lanes = [
                self._transfer(run, chunk)
                for run in split_among_threads(copies, chunk, self.block, self.settings.threads or 1)
            ]
            bodies, staging_bytes = [lane.ops for lane in lanes], sum(lane.staging_bytes for lane in lanes)
        used, late = own, joined()
        if leads and not self.mapped and (on_host := parts.device == HOST).any():
            pin, (late, _, bounce_bytes) = transfers.into_host_buffer(table[on_host], self.block)
            used, early = own | on_host, joined(early, pin)
            staging_bytes = max(staging_bytes, bounce_bytes) if len(bodies) == 1 else staging_bytes + bounce_bytes
            staging_bytes += int(pin["bytes"][0])
        opening = self._opening(table, used, first if leads else devices[0], leads, sample)
        return in_lanes(joined(opening, early, between), bodies, late, devices), staging_bytes

    def _allocate(self, table: Ops, parts: Parts, created: Integers) -> tuple[Ops, Ops, Integers]:
        """Sets where each part goes. Returns what precedes all copies, and the rest with the part that each precedes.

        With several threads, the rest too comes before they start.
        """
        early, between, places = [], [], [np.empty(0, np.intp)]
        for device in dict.fromkeys(parts.device.tolist()):
            own = np.flatnonzero(parts.device == device)
            own = own[created[own].argsort()]
            layout = lay_out(self.pattern.allocator, self.model, parts.take(own), device)
            table["allocation"][own], table["device_offset"][own] = layout.allocation, layout.offset
            if layout.before is None:
                early.append(layout.setup)
            else:
                between.append(layout.setup)
                places.append(own[layout.before])
        return joined(*early), joined(*between), np.concatenate(places)

    def _pipeline(self, table: Ops, devices: list[int]) -> tuple[list[Ops], int]:
        staged = self.settings.staging != "none"
        replicas = self.settings.split_mode == "replicate" and self.settings.schedule != "solo"
        rank, team = (devices[0], self.count) if staged and replicas and len(devices) == 1 else (0, 1)
        shape = pipeline_shape(self.settings, self.node, self.block, rank, team, int(table["bytes"].sum()))
        if not staged:
            runs = split_among_threads(table, shape.chunk, 1, shape.lanes)
            return [self._transfer(run, shape.chunk).ops for run in runs], 0
        bodies = pipeline(table, shape, self.read, Call.COPY_ASYNC if self.pinned else self.pattern.copy)
        return bodies, len(bodies) * shape.lane_bytes

    def _chunk(self, table: Ops) -> int:
        whole = int(table["bytes"].max()) + 2 * (self.block - 1)
        chunk = min(self.settings.chunk_size or whole, whole)
        if self.pinned and not self.settings.chunk_size:
            chunk = MIB if self.block == 1 else transfers.DIRECT_BYTES + 2 * self.block
        return chunk + -chunk % self.block

    def _transfer(self, table: Ops, chunk: int) -> transfers.TransferRows:
        if self.pinned:
            return transfers.through_ring(table, self.read, chunk, self.block)
        if self.settings.staging == "heap":
            return transfers.through_heap(table, self.read, self.pattern.copy, chunk, self.block)
        return transfers.from_mapping(table, self.pattern.copy, chunk)

    def _opening(self, table: Ops, used: NDArray[np.bool], device: int, leads: bool, sample: bool) -> Ops:
        files = np.unique(table["file"][used]).tolist()
        if not self.mapped:
            return open_files(files, device, Call.OPEN if self.block == 1 else Call.OPEN_DIRECT)
        calls = [Call.OPEN, *[Call.ADVISE_SEQUENTIAL] * self.pattern.advise_sequential]
        if not (self.populates and leads):
            return open_files(files, device, *calls, Call.MAP)
        files = list(range(len(self.model.files)))
        if sample or not self._populates_files:
            return joined(open_files(files, device, *calls, Call.MAP), populate_parts(self.model, table, device))
        return joined(open_files(files, device, *calls), populate_files(self.model, device))
