"""A pass of --pattern llama.cpp on host, over the time of llama.cpp's real loader.

`python -m benchmarks.bench_likeness MODE DEVICES` measures one case. LIKENESS_ROUNDS sets the rounds (9).
"""

import json
import os
import statistics
import sys
import tempfile

from benchmarks import harness, llamacpp
from gguf_profile import read_model
from gguf_profile.config import load_config
from gguf_profile.devices.host import HostDevice
from gguf_profile.ops import Call
from gguf_profile.plan import plan_load, resolve
from gguf_profile.replay import Replay
from gguf_profile.storage.page_cache import evict

ROUNDS = int(os.environ.get("LIKENESS_ROUNDS", 9))
ONCE = ("--repeats", 1, "--no-ceilings", "--json")


def real(path, devices, mode):
    evict(read_model(path))
    cold = llamacpp.load_seconds(path, devices, "-lm", mode)
    if mode == "dio":
        with path.open("rb", buffering=0) as file:
            while file.read(1 << 20):
                pass
    times = {"cold": cold, "warm": llamacpp.load_seconds(path, devices, "-lm", mode)}
    return times if mode == "dio" else times | {"control": control(path, devices, mode)}


def replayed(path, devices, mode):
    load = ("--backend", "host", "--pattern", "llama.cpp", "--devices", devices, "-lm", mode, *llamacpp.ALL_ON_DEVICES)
    with tempfile.TemporaryDirectory(dir=harness.SCRATCH) as folder:
        report = harness.output_of(*harness.COMMAND, "run", path, *load, *ONCE, cwd=folder)
    return {measured["cache"]: measured["seconds"] for measured in json.loads(report)["passes"]}


class LikeTheKit(HostDevice):
    """Faults all its memory in when it is allocated, between the mapping and the first copy."""

    def allocate(self, size):
        self.reserve([size], keep_all=True)
        return super().allocate(size)


def control(path, devices, mode):
    """The same table, warm, into the kit's kind of destination. Like the kit, it leaves out the faulting."""
    model, settings = read_model(path), load_config(llama_args=" ".join(["-lm", mode, *llamacpp.ALL_ON_DEVICES]))
    targets = {number: LikeTheKit() for number in range(devices)}
    replay = Replay(model, plan_load(model, resolve(settings), [None] * devices, list(targets)).ops, targets)
    replay.run()
    replay.release()
    for target in targets.values():
        target.close()
    ops, starts, durations, _ = replay.timings()
    return (starts[-1] + durations[-1] - durations[ops["call"] == Call.ALLOCATE].sum()) / 1e9


def compare(mode, devices):
    path = harness.synthetic_model("2GiB")
    sides = harness.interleaved(
        ROUNDS, replayed=lambda: replayed(path, devices, mode), real=lambda: real(path, devices, mode)
    )
    for cache in ("warm", "cold"):
        ours, theirs = ([times[cache] for times in sides[side]] for side in ("replayed", "real"))
        name, ratio = f"-lm {mode}, {devices} devices, {cache}", harness.ratio(ours, theirs)
        print(f"       {name}: replayed {statistics.median(ours):.3f} s, real {statistics.median(theirs):.3f} s")
        if cache == "warm":
            harness.check(f"{name}: ratio", ratio, at_least=0.9, at_most=1.1)
            if controls := [times["control"] for times in sides["real"] if "control" in times]:
                harness.check(f"{name}: ratio with the kit's destination", harness.ratio(controls, theirs))
        else:
            harness.check(f"{name}: ratio", ratio)
            harness.check(f"{name}: low end of the interval", ratio.low, at_most=1.1)
            harness.check(f"{name}: high end of the interval", ratio.high, at_least=0.9)


def main():
    if reason := llamacpp.absent():
        print(f"Not measured: {reason}.")
        return
    for mode in ("mmap", "none", "dio"):
        for devices in (1, 2):
            compare(mode, devices)


if __name__ == "__main__":
    compare(sys.argv[1], int(sys.argv[2]))
