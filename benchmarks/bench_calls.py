"""Plans of --pattern llama.cpp against the calls of the real loader, on any models.

`python -m benchmarks.bench_calls MODEL...` compares those given; with none, a synthetic one.
"""

import shlex
import sys

from benchmarks import harness, llamacpp
from gguf_profile import plan_model
from tests.support.loads import planned_calls

LOADS = (
    (1, "-lm mmap"),
    (3, "-ts 2,1,1 -lm none"),
    (2, "-ngl 3 -lm dio"),
    (2, "-ngl 1 -sm none -mg 1"),
    (3, "-dev CUDA2,CUDA0 -ot ffn_up=CUDA1,attn_norm=CPU -ncmoe 2"),
    (2, "-ncffn 1 -ot token_embd=CUDA1 -lm none"),
)


def main(*paths):
    if reason := llamacpp.absent():
        print(f"Not measured: {reason}.")
        return
    for path in paths or [harness.synthetic_model("256MiB")]:
        differing = [
            flags
            for devices, flags in LOADS
            if planned_calls(plan_model(path, devices=devices, llama_args=flags))
            != llamacpp.observe("calls", path, devices, *shlex.split(flags))["per_device"]
        ]
        harness.check(f"{path}: loads that differ, of {len(LOADS)} {differing or ''}", len(differing), at_most=0)


if __name__ == "__main__":
    main(*sys.argv[1:])
    sys.exit(bool(harness.missed))
