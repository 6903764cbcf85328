"""Where each part lies in its device's memory, and when that memory is allocated."""

import bisect
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from gguf_profile.model import Model
from gguf_profile.ops.table import Call, Ops, joined, rows
from gguf_profile.plan.llama.placement import UNQUANTIZED, Parts
from gguf_profile.plan.steps.draft import Draft
from gguf_profile.plan.steps.transfers import Integers
from gguf_profile.units import MIB

_ROW_ELEMENTS, _TENSOR_ALIGNMENT = 512, 128


class Layout(NamedTuple):
    """`allocation` and `offset` are by part."""

    allocation: Integers
    offset: Integers
    setup: Ops
    """Allocations and memsets."""
    before: Integers | None
    """The part that each row of `setup` comes just before. None: all come before the first copy."""


def allocate_each(draft: Draft, padded: bool = False) -> None:
    """Each part has an allocation of its own, made just before its first copy."""

    def lay_out(parts: Parts, device: int) -> Layout:
        each, zeros = np.arange(len(parts.bytes)), np.zeros_like(parts.bytes)
        pads = _pads(draft.request.model, parts, quantized_only=False) if padded else zeros
        sizes = parts.bytes + pads
        allocations = rows(Call.ALLOCATE, len(each), device=device, tensor=parts.tensor, allocation=each, bytes=sizes)
        fills = _fills(Call.FILL_BLOCKING, parts, pads, each, zeros)
        return Layout(each, zeros, joined(allocations, fills), np.r_[each, np.flatnonzero(pads)])

    _allocate(draft, lay_out)


def allocate_buffer(draft: Draft, padded: bool = False) -> None:
    """Each device has one allocation, made before any copy."""

    def lay_out(parts: Parts, device: int) -> Layout:
        zeros = np.zeros_like(parts.bytes)
        pads = _pads(draft.request.model, parts, quantized_only=True) if padded else zeros
        sizes = parts.bytes + pads
        sizes += -sizes % _TENSOR_ALIGNMENT
        offsets = sizes.cumsum() - sizes
        allocation = rows(Call.ALLOCATE, 1, device=device, allocation=0, bytes=sizes.sum())
        return Layout(zeros, offsets, joined(allocation, _fills(Call.FILL_AND_WAIT, parts, pads, zeros, offsets)), None)

    draft.one_allocation = True
    _allocate(draft, lay_out)


def allocate_cached(draft: Draft) -> None:
    """As PyTorch's caching allocator does."""

    def lay_out(parts: Parts, device: int) -> Layout:
        segments, places = caching_allocator(parts.bytes.tolist())
        allocation, offset = np.array(places, np.int64).T
        first = np.unique(allocation, return_index=True)[1]
        setup = rows(Call.ALLOCATE, len(first), device=device, allocation=allocation[first], bytes=segments)
        return Layout(allocation, offset, setup, first)

    _allocate(draft, lay_out)


def _allocate(draft: Draft, lay_out: Callable[[Parts, int], Layout]) -> None:
    for device in dict.fromkeys(draft.parts.device.tolist()):
        own = np.flatnonzero(draft.parts.device == device)
        own = own[draft.place_in_memory[own].argsort()]
        layout = lay_out(draft.parts.take(own), device)
        draft.copies["allocation"][own], draft.copies["device_offset"][own] = layout.allocation, layout.offset
        if layout.before is None:
            draft.setup = joined(draft.setup, layout.setup)
        else:
            draft.late_setup = joined(draft.late_setup, layout.setup)
            draft.late_setup_before = np.r_[draft.late_setup_before, own[layout.before]]


def _fills(call: Call, parts: Parts, pads: Integers, allocation: Integers, offset: Integers) -> Ops:
    padded = np.flatnonzero(pads)
    return rows(
        call,
        len(padded),
        device=parts.device[padded],
        tensor=parts.tensor[padded],
        allocation=allocation[padded],
        device_offset=(offset + parts.bytes)[padded],
        bytes=pads[padded],
    )


def _pads(model: Model, parts: Parts, quantized_only: bool) -> Integers:
    """llama.cpp's kernels read rows in runs of 512 elements, so it zeroes what the last row lacks."""
    pads = np.zeros(len(parts.tensor), np.int64)
    for at, index in enumerate(parts.tensor.tolist()):
        tensor = model.tensors[index]
        missing = -(tensor.shape or (1,))[0] % _ROW_ELEMENTS
        if missing and not (quantized_only and tensor.type in UNQUANTIZED):
            pads[at] = missing * tensor.bytes // tensor.elements
    return pads


def _segment_bytes(size: int) -> int:
    if size <= MIB:
        return 2 * MIB
    return 20 * MIB if size < 10 * MIB else size + -size % (2 * MIB)


def caching_allocator(requests: Iterable[int]) -> tuple[list[int], list[tuple[int, int]]]:
    """PyTorch's segments for requests that are never freed, and each request's segment and offset."""
    segments: list[int] = []
    places = []
    pools: dict[bool, list[tuple[int, int, int]]] = {True: [], False: []}
    for request in requests:
        size = request + -request % 512
        small = size <= MIB
        pool = pools[small]
        if (best := bisect.bisect_left(pool, (size,))) < len(pool):
            room, age, offset = pool.pop(best)
        else:
            room = _segment_bytes(size)
            # Of equal blocks PyTorch takes the lowest address, and runtimes hand addresses out downwards.
            age, offset = -len(segments), 0
            segments.append(room)
        places.append((-age, offset))
        if room - size > (0 if small else MIB):
            bisect.insort(pool, (room - size, age, offset + size))
    return segments, places
