"""`pipelined` on a real GPU, warm: against the pinned-copy ceiling and against --pattern llama.cpp.

BENCH_GPU_SIZE sets the model's size (8GiB). `python -m benchmarks.bench_gpu` compares settings instead.
"""

import json
import os
from collections import defaultdict

import numpy as np

from benchmarks import live, llamacpp
from benchmarks.harness import COMMAND, SCRATCH, Estimate, check, interleaved, output_of, ratio, synthetic_model
from gguf_profile.ops import KIND_OF_CALL, Kind

ROUNDS = 7
SIZE = os.environ.get("BENCH_GPU_SIZE", "8GiB")
SETTINGS = [
    *({"chunk_size": chunk, "threads": threads} for chunk in ("1M", "2M", "4M", "8M") for threads in (4, 8, 12, 16)),
    *({"source": "mmap", "chunk_size": chunk, "threads": threads} for chunk in ("2M", "4M") for threads in (8, 12, 16)),
]


def main():
    found = json.loads(output_of(*COMMAND, "devices", "--json"))
    if not found["real_gpu"]:
        print("Not measured: there is no GPU.")
        return
    print(f"       {found['devices'][0]['name']}, {len(os.sched_getaffinity(0))} CPUs, a model of {SIZE}")
    compare_with_targets()


def compare_with_targets():
    with live.workers(synthetic_model(SIZE), devices=1) as gpu:
        gpu.load("warm", pattern="pipelined", verify=True, max_bytes="1GiB")
        gpu.load("warm", pattern="pipelined")
        sides = interleaved(
            ROUNDS,
            ours=lambda: _profiled(gpu),
            llama=lambda: _gb_per_s(
                gpu.load("warm", pattern="llama.cpp", llama_args=" ".join(llamacpp.ALL_ON_DEVICES))
            ),
            ceilings=gpu.ceilings,
        )
    ours, ceilings = _by_name(sides["ours"]), _by_name(sides["ceilings"])
    for name, values in ours.items():
        check(f"pipelined, {name}", Estimate.of(values))
    check("--pattern llama.cpp, GB/s", Estimate.of(sides["llama"]))
    check("pinned copies, GB/s", Estimate.of(ceilings["link"]))
    check("page cache to RAM, GB/s", Estimate.of(ceilings["cache"]))
    check("pipelined over the pinned-copy ceiling", ratio(ours["GB/s"], ceilings["link"]), at_least=0.9)
    check("pipelined over --pattern llama.cpp", ratio(ours["GB/s"], sides["llama"]), at_least=2)


def compare_settings():
    with live.workers(synthetic_model(SIZE), devices=1) as gpu:
        sides = interleaved(3, **{str(knobs): lambda knobs=knobs: _profiled(gpu, **knobs) for knobs in SETTINGS})
    for knobs, passes in sides.items():
        print(knobs, "; ".join(f"{name} {np.median(values):.3g}" for name, values in _by_name(passes).items()))


def _gb_per_s(measured):
    return measured.bytes / measured.seconds / 1e9


def _by_name(rows):
    columns = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            columns[name].append(value)
    return columns


def _profiled(gpu, **knobs):
    """A pass's rate, and the figures that tell which limit it met: set-up, the readers or the link."""
    measured, timings = gpu.load("warm", pattern="pipelined", **knobs), gpu.timings()
    kinds, ends = KIND_OF_CALL[timings.ops["call"]], timings.start_ns + timings.duration_ns
    copies, reads = kinds == Kind.COPY, kinds == Kind.READ
    busy_ns = timings.device_duration_ns[copies].sum()
    return {
        "GB/s": _gb_per_s(measured),
        "ms to the first copy": timings.start_ns[copies].min() / 1e6,
        "ms until all rings are pinned": ends[kinds == Kind.PIN].max() / 1e6,
        "GB/s of one reader": measured.bytes / timings.duration_ns[reads].sum(),
        "µs to queue a copy": np.median(timings.duration_ns[copies]) / 1e3,
        "GB/s of copies on the device": measured.bytes / busy_ns,
        "share of the pass with a copy running": busy_ns / 1e9 / measured.seconds,
    }


if __name__ == "__main__":
    SCRATCH.mkdir(parents=True, exist_ok=True)
    compare_settings()
