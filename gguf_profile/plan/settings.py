"""The knobs that shape a load, and the patterns that set them."""

import dataclasses
from dataclasses import dataclass
from typing import Any, TypeVar

from gguf_profile.options import choice, option
from gguf_profile.units import MIB, parse_size

PATTERNS: dict[str, dict[str, Any]] = {"chunked": {"chunk_size": 32 * MIB, "schedule": "together"}}


@dataclass(frozen=True)
class Settings:
    """A knob that is None takes the pattern's value."""

    pattern: str = choice("chunked", tuple(PATTERNS), "Which way of loading to replay. Default: chunked.")
    chunk_size: int | None = option(None, parse_size, "Largest single copy. Default: 32MiB.", "SIZE")
    schedule: str | None = choice(
        None,
        ("together", "solo", "by-node"),
        "together (the default) starts all devices at one instant; solo gives each device of a node a pass "
        "alone; by-node runs one node at a time.",
    )
    max_bytes: int | None = option(
        None, parse_size, "Load only this much onto each device, which makes the run a sample.", "SIZE"
    )


S = TypeVar("S", bound=Settings)


def with_pattern_defaults(settings: S) -> S:
    unset = {knob: value for knob, value in PATTERNS[settings.pattern].items() if getattr(settings, knob) is None}
    return dataclasses.replace(settings, **unset)
