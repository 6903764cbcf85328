"""Which of a node's devices gets which bytes, and in what order."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gguf_profile.plan.llama.placement import HOST, Parts, split_model
from gguf_profile.plan.spec import LoadRequest
from gguf_profile.units import format_size

Order = NDArray[np.intp]


class Placement(NamedTuple):
    parts: Parts
    """Those that are loaded."""
    on_host: Parts
    first_device: int
    """Its worker also does what is done once for the node."""
    notes: list[str]

    def without_host(self) -> "Placement":
        """For a loader that does not read the tensors that stay on the host."""
        notes = list(self.notes)
        if host_bytes := int(self.on_host.bytes.sum()):
            notes.append(f"The split leaves {format_size(host_bytes)} on the host, which this pattern does not read.")
        return self._replace(parts=self.parts.take(self.parts.device != HOST), notes=notes)


def place(request: LoadRequest, needs_kernels: bool = False, output_first: bool = True) -> Placement:
    """Replicas, or llama.cpp's split: `split_model` says what the arguments change of that."""
    if request.spec.replicas:
        sizes = request.tensors["bytes"]
        tensors = np.flatnonzero(sizes).repeat(len(request.devices))
        parts = Parts(np.resize(request.devices, len(tensors)), tensors, np.zeros_like(tensors), sizes[tensors])
        return Placement(parts, parts.take(parts.device == HOST), 0, [])
    parts, notes = split_model(request, needs_kernels, output_first)
    first_device = min(parts.device[parts.device != HOST].tolist(), default=HOST)
    return Placement(parts, parts.take(parts.device == HOST), first_device, notes)


def device_turns(request: LoadRequest, parts: Parts) -> Order:
    """By part. llama.cpp takes devices in the order of their names, which puts ROCm10 before ROCm2."""
    names = np.array([*map(str, request.node.numbers(request.node_devices)), "host"])
    return names.argsort().argsort()[parts.device]


def file_order(request: LoadRequest, parts: Parts) -> Order:
    """With pinned staging it is device by device, since each has a ring of its own."""
    keys = [request.tensors["offset"][parts.tensor], request.tensors["file"][parts.tensor]]
    if request.spec.pinned:
        keys.append(device_turns(request, parts))
    return np.lexsort(keys)
