"""The verdict, on planted causes: does it name the largest, and is its gain what removing that cause gives?

Causes are planted alone and in pairs, on the stand-in runtime, on the local disk and on the three models of storage.
What a cause costs is measured: the cold load with all that is planted, less the same load without that one.
Each storage is two causes. Its latency and seeks are removed first, and then its pipe too, as caching the model does.
BENCH_SEED picks other sizes and patterns, and BENCH_CASES=0:10 runs a part.
"""

import contextlib
import itertools
import json
import os
import random
import statistics
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness import COMMAND, Estimate, check, output_of, synthetic_model
from tests.support import slowfs, standin, sysroot

PARTS = {
    "latency": "storage-wait",
    "pipe": "storage",
    "link": "link",
    "pageable": "pinning",
    "pin": "pinning",
    "alloc": "allocating",
    "cpu": "cpu-wait",
    "peer": "peer-wait",
}
"""The part of the account that each planted cause belongs in."""
MODEL_MIB = {"nas": 256, "bucket": 24, "disk": 128, "local": 128}
"""So that each storage costs about 0.7 s."""
STORAGE_SECONDS = 0.7
OTHERS = ("link", "pageable", "pin", "alloc", "cpu", "peer")
# `pin` needs a load through pinned buffers, which makes no pageable copy and feeds its devices in turn.
APART = ({"pin", "pageable"}, {"pin", "peer"})


@dataclass(frozen=True)
class Case:
    storage: str
    seconds: dict[str, float]
    """About what each of the other causes is to cost."""
    options: tuple[str, ...]

    @property
    def causes(self):
        return [*self.seconds] if self.storage == "local" else ["latency", "pipe", *self.seconds]


def cases(chance):
    singles = [(storage, ()) for storage in slowfs.PROFILES] + [("local", (other,)) for other in OTHERS]
    pairs = [(storage, (other,)) for storage in slowfs.PROFILES for other in OTHERS]
    pairs += [("local", pair) for pair in itertools.combinations(OTHERS, 2) if set(pair) not in APART]
    for storage, others in singles + pairs:
        factor = chance.uniform(1.7, 2.3) ** chance.choice((-1, 1)) if len(others) + (storage != "local") > 1 else 1
        seconds = dict(zip(others, (STORAGE_SECONDS * factor, STORAGE_SECONDS), strict=False))
        patterns = [("--pattern", "chunked"), ("--pattern", "pytorch")]
        if not {"pageable", "peer"} & set(others):
            patterns.append(("--pattern", "llama.cpp"))
        options = ("--pattern", "llama.cpp", "-lm", "none") if "pin" in others else chance.choice(patterns)
        yield Case(storage, seconds, (*options, "--devices", "2" if "peer" in others else "1"))


class Bench:
    def __init__(self, folder):
        self.folder, self.slowfs, self.rocm = folder, slowfs.build(folder), standin.build(folder)
        # The workers bind themselves to their GPU's NUMA node, and that is how they meet the busy core.
        self.busy_core = max(os.sched_getaffinity(0))
        sysroot.write(folder / "one-core/sys/devices/system/node", {"node0/cpulist": self.busy_core})
        for ordinal in (0, 1):
            sysroot.add_gpu(folder / "one-core", ordinal, numa_node=0)

    def report(self, case, without=None):
        model = synthetic_model(f"{MODEL_MIB[case.storage]}MiB", layers=8)
        planted = {cause: seconds for cause, seconds in case.seconds.items() if cause != without}
        env = os.environ | {"ROCM_PATH": str(self.rocm)} | self.faults(case, planted, model.stat().st_size)
        options = ("--cache", "cold", "--repeats", "1", "--no-ceilings") if without else ()
        with contextlib.ExitStack() as stack:
            profile = slowfs.PROFILES.get(case.storage)
            if profile:
                removed = {"latency": slowfs.Profile(0, profile.mb_per_s), "pipe": slowfs.Profile(0, 10**6)}
                profile = removed.get(without, profile)
                model = stack.enter_context(slowfs.mounted(self.slowfs, model.parent, profile)) / model.name
            if "cpu" in case.seconds:
                env["GGUF_PROFILE_SYSROOT"] = str(self.folder / "one-core")
            for _ in range(round(8 * planted.get("cpu", 0))):
                # Each in a session of its own, since the kernel may share a core among sessions first.
                spin = ["taskset", "-c", str(self.busy_core), "sh", "-c", "while :; do :; done"]
                spinner = subprocess.Popen(spin, start_new_session=True)
                stack.callback(spinner.wait)
                stack.callback(spinner.kill)
            command = (*COMMAND, "run", model, *case.options, *options, "--json")
            return json.loads(output_of(*command, env=env, cwd=self.folder))

    @staticmethod
    def faults(case, planted, size):
        rate = {cause: round(size / 1e6 / seconds) for cause, seconds in planted.items()}
        allocations = {"chunked": 75, "pytorch": 12, "llama.cpp": 1}[case.options[1]]
        rules = {
            "pageable": lambda: f"rate hipMemcpyWithStream -1 0 {rate['pageable']}",
            "peer": lambda: f"rate hipMemcpyWithStream 1 0 {rate['peer']}",
            "pin": lambda: f"delay hipHostMalloc -1 0 {round(planted['pin'] / 5 * 1e6)}",
            "alloc": lambda: f"delay hipMalloc -1 0 {round(planted['alloc'] / allocations * 1e6)}",
        }
        env = {"STANDIN_FAULTS": ";".join(rule() for cause, rule in rules.items() if cause in planted)}
        return env | ({"STANDIN_LINK": str(rate["link"])} if "link" in planted else {})


def cold_seconds(report):
    return report["loads"][0]["seconds"]["median"]


def main():
    if reason := slowfs.unavailable():
        print(f"       not measured: it {reason}")
        return
    part = slice(*(int(end) if end else None for end in os.environ.get("BENCH_CASES", ":").split(":")))
    named, errors = [], []
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder))
        for case in list(cases(random.Random(int(os.environ.get("BENCH_SEED", 0)))))[part]:
            report = bench.report(case)
            costs = {cause: cold_seconds(report) - cold_seconds(bench.report(case, cause)) for cause in case.causes}
            alone = costs | ({"pipe": costs["pipe"] - costs["latency"]} if "pipe" in costs else {})
            largest, bottleneck = max(alone, key=alone.get), report["bottleneck"]
            finding = bottleneck["finding"]
            gain = finding["steps"][0]["seconds"] if finding else bottleneck["part"]["gain_seconds"]
            named.append(bottleneck["part"]["cause"] == PARTS[largest])
            errors.append(gain / costs[largest] - 1)
            measured = ", ".join(f"{cause} {seconds:.2f} s" for cause, seconds in alone.items())
            print(
                f"       {case.storage}: {measured} ({' '.join(case.options[1:])}): "
                f"{bottleneck['part']['cause']}, {gain:.2f} s"
                f"{'' if named[-1] and abs(errors[-1]) <= 0.25 else '  <-'}",
                flush=True,
            )
    right = [was_named and abs(error) <= 0.25 for was_named, error in zip(named, errors, strict=True)]
    check(f"share of {len(named)} verdicts that name the largest cause", statistics.mean(named), at_least=0.95)
    check("share that also give its gain within 25%", statistics.mean(right), at_least=0.95)
    check("the gain's error, as a share of what was measured", Estimate.of(map(abs, errors)), at_most=0.25)
