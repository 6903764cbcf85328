"""Runs a table of operations and times it. Knows nothing of Dask."""

from gguf_profile.replay.loop import Replay, Timings
from gguf_profile.replay.steps import function_names, initialize

__all__ = ["Replay", "Timings", "function_names", "initialize"]
