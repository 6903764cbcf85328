"""Each device's copies as a fixed cost and a rate."""

from dataclasses import dataclass

from gguf_profile.analysis.stats import finite_or_none
from gguf_profile.analysis.tables.devices import main_group
from gguf_profile.analysis.tables.pass_table import PassTable


@dataclass(frozen=True)
class CopyCost:
    """A copy takes `latency_seconds` plus its size over `gb_per_s`: medians over the passes of kind `cache`."""

    device: int
    cache: str
    latency_seconds: float | None
    gb_per_s: float | None


def list_fits(cells: PassTable) -> list[CopyCost]:
    if (group := main_group(cells)) is None:
        return []
    figures = (cells.by_device(cells[name], group).tolist() for name in ("copy_latency_ns", "copy_gb_per_s"))
    return [
        CopyCost(
            device,
            group,
            *((None, None) if cells.only_queued else (finite_or_none(latency / 1e9), finite_or_none(rate))),
        )
        for device, (latency, rate) in enumerate(zip(*figures, strict=True))
    ]
