"""Runs a table of operations and times it. Knows nothing of Dask."""

from gguf_profile.replay.calls import function_names, initialize
from gguf_profile.replay.files import direct_block_bytes
from gguf_profile.replay.loop import Replay, Timings
from gguf_profile.replay.projection import project_ns
from gguf_profile.replay.team import RingHandle, Team, shared_ring

__all__ = [
    "Replay",
    "RingHandle",
    "Team",
    "Timings",
    "direct_block_bytes",
    "function_names",
    "initialize",
    "project_ns",
    "shared_ring",
]
