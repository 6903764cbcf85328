"""Names the tensor of each upload, where the trace leaves only one answer."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gguf_profile.model import Model
from gguf_profile.ops import Kind, merge_ranges
from gguf_profile.store import Phase
from gguf_profile.traces.trace import Columns

PAGE_BYTES = 4096
MOST_PAIRS = 2_000_000
MOST_CANDIDATES = 16
LEAST_TENSORS = 3
WHOLE_TENSOR_SHARE = 0.9

Ints = NDArray[Any]


def name_tensors(model: Model, ops: Columns) -> None:
    """Adds `tensor` and `offset_in_tensor`."""
    tensor = ops["tensor"] = np.full(len(ops["kind"]), np.nan, np.float32)
    offset = ops["offset_in_tensor"] = np.full(len(tensor), np.nan)
    uploads = np.flatnonzero((ops["kind"] == Kind.COPY) & (ops["phase"] == Phase.LOAD) & (ops["bytes"] > 0))
    rows = _from_a_mapping(ops, uploads)
    for file in range(len(model.files)):
        own = sorted((t.offset, t.bytes, index) for index, t in enumerate(model.tensors) if t.file == file and t.bytes)
        if not own or not len(rows):
            continue
        starts, sizes, indexes = np.array(own, np.int64).T
        sources, counts = ops["source"][rows].astype(np.int64), ops["bytes"][rows]
        if (base := _mapped_at(starts, sizes, sources, counts)) is not None:
            place = _holder(starts, sizes, sources - base, counts)
            named, place, rows = rows[place >= 0], place[place >= 0], rows[place < 0]
            tensor[named] = indexes[place]
            offset[named] = ops["source"][named].astype(np.int64) - base - starts[place]
    if np.isnan(tensor[uploads]).all():
        _by_size(model, ops, uploads)


def _from_a_mapping(ops: Columns, rows: Ints) -> Ints:
    """An address that feeds one GPU twice is a staging buffer."""
    rows = rows[(ops["source"][rows] > 0) & (ops["source"][rows] < 1 << 57)]
    keys = ops["source"][rows] + (ops["gpu"][rows].astype(np.uint64) << np.uint64(57))
    _, which, uses = np.unique(keys, return_inverse=True, return_counts=True)
    return np.asarray(rows[uses[which] == 1])


def _mapped_at(starts: Ints, sizes: Ints, sources: Ints, counts: Ints) -> int | None:
    """The address of the file's first byte: the one that makes the most tensors exactly covered by copies.

    Layers repeat, so a base that is out by a layer may fit as well. Only a page boundary, where a mapping
    begins, breaks such a tie.
    """
    sample = np.random.default_rng(0).permutation(len(sources))[: MOST_PAIRS // len(starts) + 1]
    bases, votes = np.unique((sources[sample, None] - starts)[counts[sample, None] <= sizes], return_counts=True)
    likely = bases[np.lexsort((bases % PAGE_BYTES != 0, -votes))[:MOST_CANDIDATES]].tolist()
    ranked = sorted((_covered(starts, sizes, sources - base, counts), base % PAGE_BYTES == 0, base) for base in likely)
    if not ranked or ranked[-1][0] < LEAST_TENSORS or (len(ranked) > 1 and ranked[-2][:2] == ranked[-1][:2]):
        return None
    return int(ranked[-1][2])


def _holder(starts: Ints, sizes: Ints, offsets: Ints, counts: Ints) -> Ints:
    """The tensor that holds the whole of each copy, or -1."""
    place = np.searchsorted(starts, offsets, "right") - 1
    return np.where(offsets + counts <= starts[place] + sizes[place], place, -1)


def _covered(starts: Ints, sizes: Ints, offsets: Ints, counts: Ints) -> int:
    """How many tensors the copies cover exactly; none, if a copy cuts across tensors or most cover nothing."""
    place = _holder(starts, sizes, offsets, counts)
    inside = (offsets + counts > starts[0]) & (offsets < starts[-1] + sizes[-1])
    if (inside & (place < 0)).any() or not inside.any():
        return 0
    spans = merge_ranges([np.column_stack([offsets, offsets + counts])[inside]])
    whole = _holder(spans[:, 0], spans[:, 1] - spans[:, 0], starts, sizes) >= 0
    return int(whole.sum()) if whole[place[inside]].mean() >= 0.5 else 0


def _by_size(model: Model, ops: Columns, rows: Ints) -> None:
    """Where the loader copies whole tensors, a size that only one tensor has names it."""
    sizes, first, tensors = np.unique([tensor.bytes for tensor in model.tensors], return_index=True, return_counts=True)
    place = np.searchsorted(sizes, ops["bytes"][rows]).clip(max=len(sizes) - 1)
    whole = sizes[place] == ops["bytes"][rows]
    if len(rows) and whole.mean() >= WHOLE_TENSOR_SHARE:
        copies = np.bincount(place[whole], minlength=len(sizes))
        named = whole & (tensors[place] == 1) & (copies[place] <= 2 * len(np.unique(ops["gpu"][rows])))
        ops["tensor"][rows[named]], ops["offset_in_tensor"][rows[named]] = first[place[named]], 0
