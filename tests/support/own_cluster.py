"""A Dask cluster such as a user already has."""

import os

import pytest
from distributed import Client, LocalCluster, Security

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}


@pytest.fixture(scope="module")
def security():
    return Security.temporary()


@pytest.fixture(scope="module")
def client(security):
    environment = dict(os.environ)
    with (
        LocalCluster(n_workers=2, threads_per_worker=2, memory_limit="1GiB", security=security, **LOOPBACK) as cluster,
        Client(cluster, set_as_default=False) as connected,
    ):
        yield connected
    # Dask's nanny sets variables in its parent.
    os.environ.clear()
    os.environ.update(environment)


def state(client):
    def of_worker(dask_worker):
        with open("/proc/self/maps") as maps:  # noqa: PTH123
            mapped = [line for line in maps if ".gguf" in line]
        return os.getpid(), os.sched_getaffinity(0), set(dask_worker.metrics), set(dask_worker.plugins), mapped

    def of_scheduler(dask_scheduler):
        return set(dask_scheduler.tasks), dict(dask_scheduler.task_metadata), set(dask_scheduler.plugins)

    return client.run(of_worker), client.run_on_scheduler(of_scheduler)
