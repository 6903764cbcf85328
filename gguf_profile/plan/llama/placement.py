"""Which bytes of which tensor go to which of a node's devices."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gguf_profile.errors import UsageError
from gguf_profile.model import Model, Tensor
from gguf_profile.plan.llama.roles import INPUT, has_no_kernel, tensor_uses
from gguf_profile.plan.node import Node
from gguf_profile.plan.patterns import PATTERNS
from gguf_profile.plan.settings import HOST_SHORTHANDS, Settings
from gguf_profile.plan.values import host_rules
from gguf_profile.text import counted

HOST = -1
UNQUANTIZED = {"F64", "F32", "F16", "BF16", "F8_E4M3", "I8", "I16", "I32", "I64"}


class Parts(NamedTuple):
    """Columns with a row for each run of a tensor's bytes that goes to one place."""

    device: NDArray[np.int64]
    tensor: NDArray[np.int64]
    start: NDArray[np.int64]
    bytes: NDArray[np.int64]

    def take(self, which: NDArray[np.bool] | NDArray[np.intp]) -> "Parts":
        return Parts(*(column[which] for column in self))


def place(model: Model, settings: Settings, free_bytes: Sequence[int | None], node: Node) -> tuple[Parts, list[str]]:
    """Split a model as llama.cpp does, in the order that it creates tensors. Also returns notes."""
    count, pattern = len(free_bytes), PATTERNS[settings.pattern]
    gpus, main = _chosen(settings, count, node)
    by_rows = settings.split_mode == "row"
    bounds = _bounds(settings, gpus, node.total_bytes if by_rows and node.total_bytes else free_bytes)
    blocks, uses = tensor_uses(model)
    slots = _offloaded(settings, blocks) if gpus else range(0)
    shares = np.arange(len(slots), dtype=np.float32) / np.float32(len(slots) or 1)
    owners = {slot: gpus[at] for slot, at in zip(slots, np.searchsorted(bounds, shares, side="right"), strict=True)}
    given = [rule.partition("=") for rule in settings.override_tensor or ()]
    implied = [rule.partition("=") for name in HOST_SHORTHANDS for rule in host_rules(name, getattr(settings, name))]
    rules = [
        (re.compile(regex).search, HOST if name == "CPU" else node.find(name, count, "--override-tensor"))
        for regex, _, name in given + implied
    ]

    found: dict[tuple[int, int], tuple[int, int]] = {}
    for slot, _, index, matrix in uses:
        tensor = model.tensors[index]
        forced = next((device for search, device in rules if search(tensor.name)), None) if rules else None
        if forced is not None:
            found[forced, index] = 0, tensor.bytes
        elif slot == INPUT or slot not in owners or (pattern.needs_kernels and has_no_kernel(tensor)):
            found[HOST, index] = 0, tensor.bytes
        elif by_rows and matrix:
            for device, span in zip(gpus, _row_spans(tensor, bounds), strict=True):
                found[device, index] = span
        else:
            found[main if by_rows else owners[slot], index] = 0, tensor.bytes
    parts = Parts(*np.array([key + span for key, span in found.items() if span[1]], np.int64).reshape(-1, 4).T)

    notes = [
        f"--override-tensor {regex}={name} matches no tensor."
        for (regex, _, name), (search, _) in zip(given, rules, strict=False)
        if not any(search(tensor.name) for tensor in model.tensors)
    ]
    if settings.split_mode != "none" and any((settings.tensor_split or ())[len(gpus) :]):
        notes.append(f"--tensor-split has more shares than the {counted(len(gpus), 'device')}; the rest are unused.")
    return parts, notes


def _chosen(settings: Settings, count: int, node: Node) -> tuple[list[int], int]:
    """The devices that take layers, and the main one."""
    names = settings.device or ()
    gpus = [node.find(name, count, "--device") for name in names if name != "none"] if names else list(range(count))
    main = settings.main_gpu or 0
    if not gpus or settings.split_mode == "layer":
        return gpus, HOST
    if main < 0 and settings.split_mode == "none":
        return [], HOST
    if not 0 <= main < len(gpus):
        raise UsageError(
            f"--main-gpu is {main}, among {counted(len(gpus), 'device')} numbered from 0. "
            "Lower it, or take more with --devices."
        )
    return [gpus[main]] if settings.split_mode == "none" else gpus, gpus[main]


def _bounds(settings: Settings, gpus: list[int], memory: Sequence[int | None]) -> NDArray[np.float32]:
    """Each device's cumulative share. llama.cpp works in float32, and a wider type moves some layers."""
    asked = [*(settings.tensor_split or ()), *[0.0] * len(gpus)][: len(gpus)]
    sizes = [memory[gpu] for gpu in gpus]
    shares = np.array(asked, np.float32)
    if not shares.any():
        shares = np.array(sizes if None not in sizes and any(sizes) else [1] * len(gpus), np.float32)
    sums = shares.cumsum(dtype=np.float32)
    return np.asarray(sums / sums[-1:])


def _offloaded(settings: Settings, blocks: int) -> range:
    asked = settings.gpu_layers
    if asked is None or not 0 <= asked <= blocks:
        return range(blocks + 1)
    end = blocks + PATTERNS[settings.pattern].offloads_output_first
    return range(end - asked, end)


def _row_spans(tensor: Tensor, bounds: NDArray[np.float32]) -> Iterator[tuple[int, int]]:
    """Each device's first byte and size, with the rounding of RDNA2 and later."""
    count = math.prod(tensor.shape[1:])
    step = 1 if tensor.type in UNQUANTIZED else 64 if tensor.type == "Q3_K" else 128
    cuts = [min(int(row), count) // step * step * (tensor.bytes // count) for row in np.float32(count) * bounds[:-1]]
    for start, end in zip([0, *cuts], [*cuts, tensor.bytes], strict=True):
        yield start, end - start
