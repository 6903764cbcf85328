"""llama.cpp's real GPU loader, with RAM as the device, through the kit in ../shared/llamacpp.

Build it with the kit's build.sh, and set LLAMACPP_BUILD to the folder that it was given.
"""

import json
import os
import sys
from pathlib import Path

from benchmarks.harness import output_of

OBSERVE = Path(__file__).parent.parent.parent / "shared" / "llamacpp" / "observe.py"
ALL_ON_DEVICES = ("-ot", "token_embd=CUDA0")
"""The kit's time ends with the last copy, before the host's tensors are read. These flags leave it none."""


def absent() -> str | None:
    """Why the real loader cannot be run here, if it cannot."""
    if not OBSERVE.exists():
        return "the kit, ../shared/llamacpp, is absent"
    if not Path(os.environ.get("LLAMACPP_BUILD", os.devnull), "backend.so").exists():
        return "LLAMACPP_BUILD does not name a folder that the kit's build.sh has built"
    return None


def observe(what: str, model, devices: int, *flags):
    """`what` is calls, order or time."""
    return json.loads(output_of(sys.executable, OBSERVE, os.environ["LLAMACPP_BUILD"], what, model, devices, *flags))


def load_seconds(model, devices: int = 1, *flags) -> float:
    """One whole load. The caller puts the page cache in order first."""
    return observe("time", model, devices, *ALL_ON_DEVICES, *flags)["seconds"]
