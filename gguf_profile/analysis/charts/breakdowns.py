"""Where a pass's bytes and time went: by layer, by tensor role and by quantization type."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from gguf_profile.analysis.charts.views import Calls, View, choose_views, operations
from gguf_profile.analysis.stats import finite_or_none, int_or_none, ratio
from gguf_profile.analysis.tables.pass_table import Array, PassTable
from gguf_profile.errors import UsageError
from gguf_profile.ops import Kind
from gguf_profile.plan.llama.roles import block_and_role
from gguf_profile.text import suggestion

BY = ("layer", "role", "type")
NO_LAYER = "outside the layers"
NO_TENSOR = "no one tensor"


@dataclass(frozen=True)
class BreakdownPart:
    """Sums over all devices, so `seconds` is not the time that the load took."""

    name: str
    tensors: int
    copies: int
    bytes: int | None
    """Uploaded."""
    seconds: float | None
    """In every call made for these tensors: allocating, reading and copying, and their share of the waits for
    queued copies."""
    share: float | None
    """Of the time in all calls."""
    copy_gb_per_s: float | None
    """Unknown where copies were only queued."""


@dataclass(frozen=True)
class Breakdown:
    """Layers come in their order; roles and types, with the most time first."""

    by: str
    cache: str
    shown_pass: str
    parts: list[BreakdownPart]


def check_by(by: str) -> None:
    if by not in BY:
        raise UsageError(f"There is no breakdown by '{by}'. {suggestion(by, BY)}")


class BreakdownsBuilder:
    def __init__(self, view: View, tensors: Mapping[str, Array]) -> None:
        self._view = view
        self._names: list[str] = tensors["name"].tolist() if tensors else []
        self._types: list[str] = tensors["type"].tolist() if tensors else []
        self._sums = np.zeros((5, 1 + len(self._names)))
        self._queued = np.zeros((3, 1 + len(self._names)))

    def add(self, ops: Calls) -> None:
        copies = ops.kind == Kind.COPY
        terms = (None, copies, np.where(copies, ops.bytes, 0), ops.duration_ns, np.where(copies, ops.copy_ns, 0))
        for total, term in zip(self._sums, terms, strict=True):
            total += np.bincount(ops.tensor + 1, term, len(total))
        queueing = np.where(ops.queued | (ops.kind == Kind.WAIT), ops.duration_ns, 0)
        weights = (np.where(ops.queued, values, 0) for values in (ops.copy_ns, ops.bytes))
        for total, term in zip(self._queued, (queueing, *weights), strict=True):
            total += np.bincount(ops.tensor + 1, term, len(total))

    def _share_out_waits(self) -> None:
        """The time to queue a copy says nothing of it, so that and all the waits go to the queued copies in proportion
        to their time on the device, or else to their bytes."""
        queueing, on_device, sizes = self._queued
        weights = sizes if np.isnan(on_device).any() else on_device
        if weights.sum() > 0:
            self._sums[3] += queueing.sum() * weights / weights.sum() - queueing
            self._queued[:] = 0

    def result(self) -> list[Breakdown]:
        """Empty where no operation names a tensor."""
        used = np.flatnonzero(self._sums[0, 1:])
        if not len(used):
            return []
        self._share_out_waits()
        named = [block_and_role(self._names[tensor]) for tensor in used]
        layers = [NO_LAYER if block is None else str(block) for block, _ in named]
        roles = [role.removesuffix(".weight") for _, role in named]
        keys = zip(BY, (layers, roles, [self._types[tensor] for tensor in used]), strict=True)
        return [Breakdown(by, self._view.cache, self._view.label, self._parts(by, own, used)) for by, own in keys]

    def _parts(self, by: str, keys: list[str], used: Array) -> list[BreakdownPart]:
        names, part_of, tensors = np.unique(np.array(keys, object), return_inverse=True, return_counts=True)
        sums = np.column_stack([np.bincount(part_of, total[used + 1]) for total in self._sums])
        parts = [self._part(*part) for part in zip(names.tolist(), tensors.tolist(), sums, strict=True)]
        if by == "layer":
            parts.sort(key=lambda part: np.inf if part.name == NO_LAYER else int(part.name))
        else:
            parts.sort(key=lambda part: -(part.seconds or 0))
        return parts + ([self._part(NO_TENSOR, 0, self._sums[:, 0])] if self._sums[0, 0] else [])

    def _part(self, name: str, tensors: int, sums: Array) -> BreakdownPart:
        _, copies, size, ns, copy_ns = sums.tolist()
        share = ratio(finite_or_none(ns), finite_or_none(self._sums[3].sum()))
        return BreakdownPart(
            name,
            tensors,
            int(copies),
            int_or_none(size),
            finite_or_none(ns / 1e9),
            share,
            ratio(finite_or_none(size), finite_or_none(copy_ns)),
        )


def break_down(cells: PassTable, by: str) -> list[Breakdown]:
    """One for the median pass of each cache state."""
    check_by(by)
    found = []
    for view in [view for view in choose_views(cells) if view.typical]:
        builder = BreakdownsBuilder(view, cells.tables("tensors")[0])
        for ops in operations(cells, view):
            builder.add(ops)
        found += [one for one in builder.result() if one.by == by]
    return found
