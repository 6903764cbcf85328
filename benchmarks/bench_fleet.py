"""64 worker processes on 8 namespace hosts, and the start skew. Needs root."""

import contextlib
import os
import tempfile
import time
from pathlib import Path

import gguf_profile
from benchmarks.harness import Estimate, check, synthetic_model
from tests.support.commands import Cli
from tests.support.hosts import Fabric, Network


def main():
    model = synthetic_model("16MiB")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        workers = min(8, len(os.sched_getaffinity(0)))
        run = gguf_profile.profile(model, workers, backend="host", cache="warm", repeats=41, output=folder / "a.zarr")
        skews = Estimate.of(one.start_skew_seconds * 1e6 for one in run.summary.passes)
        check(f"start skew, µs, {workers} workers on one node", skews, at_most=100)
        if os.geteuid():
            print("       not measured: namespace hosts need root")
            return

        with _fabric(folder, 2, 1) as fabric:
            report = fabric.run(model, "--backend", "host", "--cache", "warm", "--repeats", 41).json
            data = gguf_profile.open_run(report["stores"][0]).dataset().load()
            # Each node measures its lag by its own clock, so add the error in that clock's offset, which is known here.
            planted = [[fabric.network.clock_offset_seconds(host) * 1e9] for host in (1, 2)]
            starts = data.start_lag_ns + data.clock_offset_ns - planted
            true_skews = (starts.max("device") - starts.min("device")).values / 1e3
            check("true start skew, µs, 2 hosts with a worker each", Estimate.of(true_skews), at_most=100)
            check("stored clock uncertainty, µs", Estimate.of(data.clock_uncertainty_ns.values.ravel() / 1e3))

        with _fabric(folder, 8, 8) as fabric:
            begun = time.perf_counter()
            report = fabric.run(model, "--backend", "host", "--devices", 64, "--verify").json
            check("64 workers on 8 hosts: seconds for a verified run", time.perf_counter() - begun)
            whole = [one for one in report["passes"] if one["verified"] and one["device_count"] == 64]
            check("64 workers on 8 hosts: whole passes", len(whole), at_least=4)


@contextlib.contextmanager
def _fabric(folder, nodes, workers):
    (folder / str(nodes)).mkdir()
    with contextlib.closing(Network(nodes)) as network, contextlib.closing(Cli(folder / str(nodes), {})) as cli:
        fabric = Fabric(cli, network)
        for host in range(1, nodes + 1):
            fabric.join(host, "--backend", "host", "--devices", workers)
        fabric.ready()
        yield fabric
