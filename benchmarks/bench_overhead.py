"""`run`, in its Dask worker, against a C loop that makes the same calls to the stand-in runtime."""

import json
import os
import statistics
import tempfile
from pathlib import Path

import gguf_profile
from benchmarks.harness import COMMAND, Estimate, check, interleaved, output_of, ratio, synthetic_model
from gguf_profile.units import format_size
from tests.support import standin

ROUNDS, PASSES = 15, 5


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        libraries = standin.build(folder) / "lib"
        source = Path(__file__).with_name("loop.c")
        output_of("cc", "-O2", source, "-o", folder / "loop", f"-L{libraries}", "-lamdhip64", f"-Wl,-rpath,{libraries}")

        small = gguf_profile.read_model(synthetic_model("256MiB"))
        times = _measure(folder, small, 4096)
        operations = sum(1 + -(-tensor.bytes // 4096) for tensor in small.tensors)
        extra = [(ours - c) / operations * 1e6 for ours, c in zip(times["ours"], times["c"], strict=True)]
        check("µs more per operation, 4 KiB chunks", Estimate.of(extra), at_most=3)

        large = gguf_profile.read_model(synthetic_model("2GiB", layers=8))
        for chunk in (4 << 20, 32 << 20):
            times = _measure(folder, large, chunk)
            check(f"time over C's, {format_size(chunk)} chunks", ratio(times["ours"], times["c"]), at_most=1.02)


def _measure(folder, model, chunk):
    env = os.environ | {"ROCM_PATH": str(folder), "STANDIN_FAST": "1", "STANDIN_DEVICES": "1"}
    table = "\n".join(f"{tensor.offset} {tensor.bytes}" for tensor in model.tensors)

    def ours():
        options = [
            "--backend",
            "hip",
            "--cache",
            "warm",
            "--repeats",
            PASSES,
            "--chunk-size",
            chunk,
            "--no-ceilings",
            "--json",
        ]
        report = json.loads(output_of(*COMMAND, "run", model.path, *options, cwd=folder, env=env))
        return statistics.median(one["seconds"] for one in report["passes"])

    def c():
        return statistics.median(
            map(float, output_of(folder / "loop", model.path, chunk, PASSES, input=table, env=env).split())
        )

    ours()  # fills the page cache
    return interleaved(ROUNDS, ours=ours, c=c)
