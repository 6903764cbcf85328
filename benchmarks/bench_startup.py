"""The whole command on a tiny model, against a default LocalCluster that only starts and closes."""

import sys
import tempfile
import time

from benchmarks.harness import COMMAND, Estimate, check, interleaved, output_of, ratio, seconds, synthetic_model

# Timed inside its process, so that its interpreter and imports are not held against it.
LOCAL_CLUSTER = """
import time
from distributed import LocalCluster
begun = time.perf_counter()
LocalCluster(n_workers=8, dashboard_address="127.0.0.1:0").close()
print(time.perf_counter() - begun)
"""


def main():
    command = [*COMMAND, "run", synthetic_model("1MiB"), "--devices", 8, "--backend", "host", "--no-ceilings"]
    whole_script = []

    def local_cluster(folder):
        begun = time.perf_counter()
        inside = float(output_of(sys.executable, "-c", LOCAL_CLUSTER, cwd=folder))
        whole_script.append(time.perf_counter() - begun)
        return inside

    with tempfile.TemporaryDirectory() as folder:
        times = interleaved(
            9, ours=lambda: seconds(lambda: output_of(*command, cwd=folder)), dask=lambda: local_cluster(folder)
        )
    check("the command, seconds", Estimate.of(times["ours"]))
    check("LocalCluster, seconds", Estimate.of(times["dask"]))
    check("time over LocalCluster's", ratio(times["ours"], times["dask"]), at_most=0.5)
    check("time over that script's, its interpreter and imports included", ratio(times["ours"], whole_script))
