"""`plan_model`, the API behind `gguf-profile plan`."""

import os
from typing import Any

from gguf_profile.config import load_config
from gguf_profile.model import read_model
from gguf_profile.plan import Preview, preview_load


def plan_model(
    model: str | os.PathLike[str], *, config: str | os.PathLike[str] | None = None, **options: Any
) -> Preview:
    """The operations that `profile` would do on one node, worked out with no GPU."""
    settings = load_config(config, **options)
    return preview_load(read_model(model), settings, settings.devices or len(settings.device_ids or [0]))
