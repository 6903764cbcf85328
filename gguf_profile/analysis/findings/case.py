"""What the findings look at, and what they return."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from gguf_profile.analysis.stats import Floats
from gguf_profile.analysis.tables.ceilings import Rates
from gguf_profile.analysis.tables.devices import main_group
from gguf_profile.analysis.tables.loads import Load
from gguf_profile.analysis.tables.pass_table import Array, PassTable
from gguf_profile.analysis.tables.stragglers import Straggler, crowded_nodes
from gguf_profile.ops import Kind
from gguf_profile.text import listed, spans

TRIVIAL_SHARE, TRIVIAL_SECONDS = 0.1, 0.005
"""Less than this much of a load, or than this long, is not worth a finding."""


@dataclass(frozen=True)
class Finding:
    """`devices` is empty where the finding is of the whole run."""

    id: str
    devices: list[int]
    message: str
    advice: str
    cause: str
    """What limits the load, as it completes "limited by …"."""
    seconds: float | None = None
    """The time at stake, in a load of kind `cache`."""
    cache: str | None = None
    gain: str | None = "estimated"
    """Whether following the advice was "measured" or "estimated" to save `seconds`. None: it saves no time."""
    evidence: dict[str, float | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Case:
    cells: PassTable
    attributes: Mapping[str, Any]
    loads: Mapping[str, Load]
    rates: Rates
    stragglers: Sequence[Straggler]
    queued: bool
    """Whether copy calls returned before their data had moved, with no device-side time to go by."""

    @property
    def config(self) -> Mapping[str, Any]:
        return self.attributes.get("config") or {}

    @property
    def on_gpus(self) -> bool:
        return bool(self.attributes.get("backend") != "host")

    @property
    def llama(self) -> bool:
        """Whether advice should speak in llama.cpp's flags."""
        return bool(self.config.get("pattern") == "llama.cpp")

    @cached_property
    def main(self) -> str:
        return main_group(self.cells) or ""

    @property
    def storage_free(self) -> bool:
        """Whether the main passes' copies had no storage to wait for, as far as can be told."""
        return (self.main == "warm" and not self.bypasses_cache) or self.cells.imported

    @cached_property
    def crowded(self) -> Array:
        """By device: whether its node had more workers than cores."""
        return np.asarray(crowded_nodes(self.cells)[self.cells.node_of_device])

    @property
    def bypasses_cache(self) -> bool:
        return "direct" in self.cells["source"][self.cells.group == "warm"].tolist()

    def seconds(self, group: str) -> float | None:
        load = self.loads.get(group)
        return load.seconds.median if load and load.seconds else None

    def warm_seconds(self, load: Load) -> float | None:
        """The warm time for as many bytes as `load` had, which differ where a time limit ended the passes."""
        warm = self.loads.get("warm")
        if not (warm and warm.seconds and warm.bytes and load.bytes) or load is warm:
            return None
        return warm.seconds.median * load.bytes.median / warm.bytes.median

    def of_kind(self, name: str, *kinds: Kind) -> Floats:
        """By device: a summary variable's sum over some kinds, as the median of the main passes."""
        return self.cells.by_device(self.cells[f"summary/{name}"][:, kinds].sum(axis=1), self.main)

    @cached_property
    def bytes(self) -> Floats:
        return self.of_kind("bytes", Kind.COPY)

    @cached_property
    def load_seconds(self) -> Floats:
        return self.cells.by_device(self.cells.own_ns, self.main) / 1e9

    @cached_property
    def copy_seconds(self) -> Floats:
        """By device: the time that its data took to move."""
        waits = self.of_kind("total_ns", Kind.WAIT) if self.queued and self.cells.imported else 0
        return (self.cells.by_device(self.cells.copy_ns, self.main) + waits) / 1e9

    def matters(self, seconds: Any, of: Any) -> Any:
        """Works on numbers and on arrays. What is unknown does not matter."""
        return (seconds >= TRIVIAL_SECONDS) & (seconds >= TRIVIAL_SHARE * of)

    def singled_out(self, flagged: Array) -> list[int]:
        """The flagged devices, unless they are so many that the finding is of the whole run."""
        devices: list[int] = np.flatnonzero(flagged).tolist()
        return [] if len(devices) > np.count_nonzero(~np.isnan(self.load_seconds)) / 2 else devices

    def naming(self, devices: Sequence[int]) -> str:
        if len(devices) > 1:
            return f"devices {listed(spans(devices).split(','))}"
        where = [self.cells.of_devices(name)[devices[0]] for name in ("host", "pci_bus_id")]
        return f"device {devices[0]}" + (f" ({', '.join(filter(None, where))})" if any(where) else "")

    def on(self, flagged: Array) -> str:
        """Such as " on device 3", or nothing where the finding is of the whole run."""
        return f" on {self.naming(devices)}" if (devices := self.singled_out(flagged)) else ""

    def total_stake(self, by_device: Floats) -> float:
        """Devices that take turns add up; of those that load at once, the worst counts."""
        if self.cells.serial:
            return float(np.bincount(self.cells.node_of_device, np.nan_to_num(by_device)).max())
        return float(np.nanmax(by_device))
