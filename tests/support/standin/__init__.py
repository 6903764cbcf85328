"""Builds the stand-in HIP runtime, and reads its log. amdhip64.c lists its settings."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

INIT_COPIES = 2
"""Runtime initialisation makes one allocation and this many copies before any pass."""


def build(folder):
    """Returns the value for ROCM_PATH."""
    library = folder / "lib" / "libamdhip64.so"
    library.parent.mkdir(parents=True)
    flags = ["-O2", "-Wall", "-Wextra", "-shared", "-fPIC", "-pthread"]
    source = Path(__file__).with_name("amdhip64.c")
    subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", library], check=True)
    return folder


class Logged(NamedTuple):
    function: str
    device: int
    size: int
    address: int


@dataclass
class StandIn:
    root: Path
    log: Path

    def env(self, devices=2, **settings):
        """Variables that put it in ROCm's place. `faults="…"` sets STANDIN_FAULTS, and so on."""
        self.log.mkdir(exist_ok=True)
        settings = {"devices": devices, "log": self.log} | settings
        return {"ROCM_PATH": str(self.root)} | {f"STANDIN_{k.upper()}": str(v) for k, v in settings.items()}

    def _lines(self):
        return {int(path.stem): path.read_text().splitlines() for path in self.log.glob("*.log")}

    def violations(self):
        return [line for lines in self._lines().values() for line in lines if line.startswith("VIOLATION")]

    def calls(self):
        """By process."""
        return {
            pid: [Logged(name, *map(int, rest)) for name, *rest in map(str.split, lines) if name != "VIOLATION"]
            for pid, lines in self._lines().items()
        }

    def count(self, function):
        return sum(call.function == function for calls in self.calls().values() for call in calls)
