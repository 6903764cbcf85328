"""A whole node's plan, by device, with no GPU at hand."""

from dataclasses import dataclass

from gguf_profile.model import Model
from gguf_profile.plan.ops import KIND_OF_CALL, Kind, Ops
from gguf_profile.plan.planner import plan_load
from gguf_profile.plan.settings import Settings


@dataclass(frozen=True)
class DevicePlan:
    device: int
    allocations: Ops
    copies: Ops
    memsets: int

    @property
    def allocated_bytes(self) -> int:
        return int(self.allocations["bytes"].sum())

    @property
    def copied_bytes(self) -> int:
        return int(self.copies["bytes"].sum())


@dataclass(frozen=True)
class Preview:
    model: Model
    settings: Settings
    devices: list[DevicePlan]
    sample: bool


def preview_load(model: Model, settings: Settings, count: int) -> Preview:
    plans = [plan_load(model, settings, [None] * count, [device]) for device in range(count)]
    devices = [
        DevicePlan(
            device,
            plan.allocations(device),
            plan.copies(device),
            int(((KIND_OF_CALL[plan.ops["call"]] == Kind.MEMSET) & (plan.ops["device"] == device)).sum()),
        )
        for plan in plans
        for device in plan.devices
    ]
    return Preview(model, settings, devices, any(plan.sample for plan in plans))
