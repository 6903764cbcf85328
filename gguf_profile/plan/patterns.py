"""Each pattern is a set of values for the planner's knobs."""

from dataclasses import dataclass
from typing import Literal

from gguf_profile.ops.table import Call
from gguf_profile.units import MIB


@dataclass(frozen=True)
class Pattern:
    """The first five are defaults for the options of the same names."""

    chunk_size: int | None = None
    source: str = "mmap"
    split_mode: str = "replicate"
    schedule: str = "together"
    staging: str = "pinned"
    pipelines: bool = False
    """Whether lanes read whole chunks of the file into rings, which a node's workers share."""
    allocator: Literal["tensor", "slice", "buffer", "packed", "caching"] = "tensor"
    copy: Call = Call.COPY
    """Of pageable memory. Pinned memory's copies are asynchronous."""
    populate: bool = False
    advise_sequential: bool = False
    maps_on_integrated: bool = True
    order: Literal["file", "graph"] = "file"
    """`graph` is device by device, in the order that llama.cpp creates tensors, or largest first when read."""
    loads_host_tensors: bool = False
    needs_kernels: bool = False
    """Whether a tensor that llama.cpp's GPU back end cannot use stays on the host."""
    offloads_output_first: bool = True

    def staging_for(self, source: str) -> str:
        return "none" if source == "mmap" and not self.pipelines else self.staging


PATTERNS = {
    "chunked": Pattern(chunk_size=32 * MIB),
    "llama.cpp": Pattern(
        split_mode="layer",
        schedule="serial",
        allocator="buffer",
        copy=Call.COPY_AND_WAIT,
        populate=True,
        advise_sequential=True,
        maps_on_integrated=False,
        order="graph",
        loads_host_tensors=True,
        needs_kernels=True,
    ),
    "llama.cpp-2023": Pattern(
        split_mode="row",
        schedule="serial",
        allocator="slice",
        staging="heap",
        copy=Call.COPY_BLOCKING,
        populate=True,
        loads_host_tensors=True,
        offloads_output_first=False,
    ),
    "pytorch": Pattern(source="buffered", allocator="caching", staging="heap"),
    "pipelined": Pattern(source="auto", pipelines=True, allocator="packed"),
}
