"""Profiles a model on nodes that dask-jobqueue gets from Slurm. Needs the jobqueue extra.

python cluster/jobqueue.py /models/m.gguf --nodes 16 --gpus 8 --interface ib0 --directive=--gpus-per-node=8

The nodes must share the current folder, through which dask-jobqueue hands them the run's TLS keys.
"""

import argparse
import shlex

import dask
from dask_jobqueue import SLURMCluster
from distributed import Client

import gguf_profile

# Dask's defaults wake threads that stall the timed loop, and its nanny slows large allocations.
QUIET = {
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "5s",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL": "5s",
    "DASK_DISTRIBUTED__NANNY__PRE_SPAWN_ENVIRON": "{'MALLOC_TRIM_THRESHOLD_': None}",
}

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("model")
parser.add_argument("--nodes", type=int, required=True)
parser.add_argument("--gpus", type=int, required=True, help="on each node")
parser.add_argument("--interface", required=True, help="the network interface that joins the nodes")
parser.add_argument("--directive", action="append", default=[], help="a further option for sbatch")
parser.add_argument("--wait", default="30min", help="how long the jobs may queue")
arguments = parser.parse_args()

dask.config.set({"distributed.scheduler.allowed-failures": 0})
with (
    SLURMCluster(
        n_workers=arguments.nodes * arguments.gpus,
        processes=arguments.gpus,
        cores=arguments.gpus,
        # dask-jobqueue demands a figure. Slurm's --mem=0 and Dask's --memory-limit 0 override it.
        memory="1GiB",
        job_mem="0",
        job_extra_directives=["--exclusive", *arguments.directive],
        job_script_prologue=[f"export {name}={shlex.quote(value)}" for name, value in QUIET.items()],
        worker_extra_args=["--memory-limit", "0", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"],
        interface=arguments.interface,
        security=True,
        shared_temp_directory=".",
        scheduler_options={"dashboard_address": "127.0.0.1:8787"},
    ) as cluster,
    Client(cluster) as client,
):
    try:
        devices = arguments.nodes * arguments.gpus
        run = gguf_profile.profile(arguments.model, devices, client, wait=arguments.wait, progress=True)
    except gguf_profile.ProfileError as error:
        raise SystemExit(f"Error: {error}") from None
print(run.report())
print(f"\nStored in {run.path}")
