"""A worker's GPU runtime and its open devices."""

import contextlib
import functools
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from gguf_profile.agent.evidence import setting_facts
from gguf_profile.config import Config
from gguf_profile.devices import Device, DeviceInfo, Memory, open_backend
from gguf_profile.devices.busy import memory_held
from gguf_profile.devices.variables import runtime_variables
from gguf_profile.model import Model, fingerprint
from gguf_profile.replay import function_names, initialize
from gguf_profile.system.affinity import Binding
from gguf_profile.system.cpus import cpu_quota
from gguf_profile.system.topology import card_of

_backend = functools.cache(open_backend)
_cards_opened: set[str] = set()


@dataclass(frozen=True)
class Survey:
    backend: str
    in_ram: bool
    devices: list[DeviceInfo]
    functions: list[str]
    runtime_version: str | None
    environment: dict[str, str]
    cards_opened: set[str]
    """In earlier runs. A runtime keeps its context and its queues on them until the process ends."""


@dataclass(frozen=True)
class Opened:
    fingerprint: str
    cpus: list[int]
    """Those next to its first device, whether or not it is bound to them."""
    cpu_quota: float | None
    """CPUs' worth of time that its cgroup allows, which the workers of a node may share."""
    drives_gpu: bool
    memory: dict[int, Memory | None]
    """By the device's number on its node, as are the other mappings here."""
    other_jobs: dict[int, str]
    facts: dict[str, Any]
    """Further device variables of the store."""


class Hardware:
    def __init__(self) -> None:
        self.devices: dict[int, Device] = {}
        self._undo = contextlib.ExitStack()
        self._initialised: set[frozenset[int]] = set()
        self._init_ns = 0
        self._fresh = _backend.cache_info().currsize == 0

    @contextlib.contextmanager
    def _initialising(self) -> Iterator[None]:
        begun = time.monotonic_ns()
        yield
        self._init_ns += time.monotonic_ns() - begun

    def survey(self, backend: str) -> Survey:
        with self._initialising():
            self.backend = _backend(backend)
        found = self.backend
        return Survey(
            found.name,
            found.in_ram,
            found.devices(),
            function_names(found),
            found.version(),
            runtime_variables(),
            set(_cards_opened),
        )

    def open(self, model: Model, config: Config, devices: Mapping[int, DeviceInfo], sharing: int) -> Opened:
        """Move next to the first device, and open them all. Nothing is allocated."""
        self.binding = Binding(next(iter(devices.values())).numa_node)
        self._undo.callback(self.binding.set, False)
        self.binding.set(config.numa_bind)
        memory, other_jobs = {}, {}
        for number, info in devices.items():
            if info.pci_bus_id:
                _cards_opened.add(card_of(info.pci_bus_id))
            with self._initialising():
                self.devices[number] = device = self.backend.open(info.ordinal)
            self._undo.callback(_close, device)
            memory[number] = device.memory()
            if not config.allow_busy and (evidence := memory_held(info, memory[number], sharing)):
                other_jobs[number] = evidence
        self.infos = devices
        near = sorted(self.binding.near)
        return Opened(
            fingerprint(model), near, cpu_quota(), self.backend.drives_gpu(), memory, other_jobs, setting_facts(model)
        )

    def initialise(self, calls: frozenset[int]) -> int | None:
        """Returns the time that the runtime has taken to start: unknown, where an earlier run had paid for it."""
        if self.backend.in_ram:
            return None
        if calls not in self._initialised:
            for device in self.devices.values():
                with self._initialising():
                    initialize(device, calls)
            self._initialised.add(calls)
        return self._init_ns if self._fresh else None

    def close(self) -> None:
        self._undo.close()


def _close(device: Device) -> None:
    device.select()
    device.close()
