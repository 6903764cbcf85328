"""Where each part lies in its device's memory, and when that memory is allocated."""

import bisect
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gguf_profile.model import Model
from gguf_profile.ops.table import Call, Ops, joined, rows
from gguf_profile.plan.llama.placement import UNQUANTIZED, Parts
from gguf_profile.units import MIB

Integers = NDArray[np.int64]
_ROW_ELEMENTS, _TENSOR_ALIGNMENT = 512, 128


class Layout(NamedTuple):
    """`allocation` and `offset` are by part."""

    allocation: Integers
    offset: Integers
    setup: Ops
    """Allocations and memsets."""
    before: Integers | None
    """The part that each row of `setup` comes just before. None: all come before the first copy."""


def lay_out(allocator: str, model: Model, parts: Parts, device: int) -> Layout:
    """Allocate for one device's parts, in their order."""
    count = len(parts.bytes)
    each, zeros = np.arange(count), np.zeros(count, np.int64)
    if allocator == "caching":
        segments, places = caching_allocator(parts.bytes.tolist())
        allocation, offset = np.array(places, np.int64).reshape(count, 2).T
        first = np.unique(allocation, return_index=True)[1]
        setup = rows(Call.ALLOCATE, len(first), device=device, allocation=allocation[first], bytes=segments)
        return Layout(allocation, offset, setup, first)

    pads = zeros if allocator in ("tensor", "packed") else _pads(model, parts, quantized_only=allocator == "buffer")
    sizes, padded = parts.bytes + pads, np.flatnonzero(pads)
    if allocator in ("buffer", "packed"):
        sizes += -sizes % _TENSOR_ALIGNMENT
        allocation, offset, fill, before = zeros, sizes.cumsum() - sizes, Call.FILL_AND_WAIT, None
        allocations = rows(Call.ALLOCATE, 1, device=device, allocation=0, bytes=sizes.sum())
    else:
        allocation, offset, fill, before = each, zeros, Call.FILL_BLOCKING, np.r_[each, padded]
        allocations = rows(Call.ALLOCATE, count, device=device, tensor=parts.tensor, allocation=each, bytes=sizes)
    fills = rows(
        fill,
        len(padded),
        device=device,
        tensor=parts.tensor[padded],
        allocation=allocation[padded],
        device_offset=(offset + parts.bytes)[padded],
        bytes=pads[padded],
    )
    return Layout(allocation, offset, joined(allocations, fills), before)


def _pads(model: Model, parts: Parts, quantized_only: bool) -> Integers:
    """llama.cpp's kernels read rows in runs of 512 elements, so it zeroes what the last row lacks."""
    pads = np.zeros(len(parts.tensor), np.int64)
    for at, index in enumerate(parts.tensor.tolist()):
        tensor = model.tensors[index]
        missing = -(tensor.shape or (1,))[0] % _ROW_ELEMENTS
        if missing and not (quantized_only and tensor.type in UNQUANTIZED):
            pads[at] = missing * tensor.bytes // tensor.elements
    return pads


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
            room = 2 * MIB if small else 20 * MIB if size < 10 * MIB else size + -size % (2 * MIB)
            # Of equal blocks PyTorch takes the lowest address, and runtimes hand addresses out downwards.
            age, offset = -len(segments), 0
            segments.append(room)
        places.append((-age, offset))
        if room - size > (0 if small else MIB):
            bisect.insort(pool, (room - size, age, offset + size))
    return segments, places
