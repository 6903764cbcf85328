"""The ceilings: against fio, against the passes, and what they add to a run."""

import json
import shutil
import tempfile
from collections import defaultdict

from benchmarks.fio import best_job, read_gb_per_s
from benchmarks.harness import COMMAND, Estimate, check, interleaved, output_of, ratio, seconds, synthetic_model


def main():
    with tempfile.TemporaryDirectory() as folder:

        def run(model, *options):
            return json.loads(output_of(*COMMAND, "run", model, "--backend", "host", "--json", *options, cwd=folder))

        for size, devices in (("1MiB", 8), ("2GiB", 2)):
            arguments = (synthetic_model(size), "--devices", devices)
            times = interleaved(
                5,
                added=lambda a=arguments: seconds(lambda: run(*a)),
                bare=lambda a=arguments: seconds(lambda: run(*a, "--no-ceilings")),
            )
            added = Estimate.of(a - b for a, b in zip(times["added"], times["bare"], strict=True))
            allowed = max(2, Estimate.of(times["bare"]).median / 5)
            check(f"seconds added, {size} on {devices} devices", added, at_most=allowed)

        model, shares = synthetic_model("2GiB"), defaultdict(list)

        def storage_ceiling():
            report = run(model, "--pattern", "pipelined")
            for load in report["loads"]:
                shares[load["cache"]].append(load["bound"]["share"])
            return next(one["gb_per_s"]["median"] for one in report["ceilings"] if one["kind"] == "storage")

        if not shutil.which("fio"):
            print("       not measured: fio is not installed")
            return
        job = best_job(model)
        rates = interleaved(9, ours=storage_ceiling, fio=lambda: read_gb_per_s(model, job))
        check("the storage ceiling, GB/s", Estimate.of(rates["ours"]))
        check("the storage ceiling over fio's best", ratio(rates["ours"], rates["fio"]), at_least=0.85, at_most=1.15)
        for cache, values in shares.items():
            check(f"pipelined's share of its ceiling, {cache}", Estimate.of(values), at_most=1)
