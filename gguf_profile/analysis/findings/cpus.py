"""Findings on the CPUs that feed the devices."""

from collections.abc import Iterator

import numpy as np

from gguf_profile.analysis.account import Cause
from gguf_profile.analysis.findings.case import Case, Finding
from gguf_profile.text import counted, parse_spans
from gguf_profile.units import format_seconds


def cpu_wait(case: Case) -> Iterator[Finding]:
    if not (claim := case.claim(Cause.CPU_WAIT)).seconds:
        return
    cells, device = case.cells, case.account.devices[0]
    visit = np.flatnonzero(cells.visit_of == cells.visit_of[case.worker[0]])
    cores = len(set().union(*map(parse_spans, cells.of_devices("cpus")[cells.device[visit]].tolist())))
    threads = int(np.nanmax(cells["lane_count"][visit]) if cells.serial else np.nansum(cells["lane_count"][visit]))
    quota, seconds = cells.of_devices("cpu_quota")[device], case.account.part(Cause.CPU_WAIT).seconds
    if quota < cores and quota <= threads:
        why, cause = f"its cgroup allows the time of {quota:g} CPUs", "a CPU quota"
        advice = f"raise the CPU limit of the container or job to {min(cores, threads + 1)}"
    elif threads > cores > 0:
        why, cause = f"{counted(threads, 'thread')} shared {counted(cores, 'core')}", "too few cores"
        advice = "give the server more cores"
        if case.crowded[device]:
            advice = (
                "give the server a core for each GPU (`--schedule solo` times each device with the cores to itself)"
            )
    else:
        why, cause = "other work was using them", "other work on the CPUs"
        advice = "stop the other work on the CPUs, or give the server CPUs of its own"
    host = cells.hosts[cells.node_of_device[device]]
    yield Finding(
        "cpu-wait",
        [],
        f"The load waited {format_seconds(seconds)} for a CPU{f' on {host}' if host else ''}: {why}.",
        advice,
        cause,
        *claim,
        evidence={"seconds": seconds, "threads": threads, "cores": cores or None, "cpu_quota": quota},
    )


def numa_balancing(case: Case) -> Iterator[Finding]:
    """The kernel unmaps pages to see who touches them, and amdgpu suspends the process's queues each time."""
    cells = case.cells
    if case.info.backend != "hip" or cells.of_devices("numa_balancing")[case.account.devices[0]] != 1:
        return
    stalled = (cells["stall_count"][cells.of_group(case.account.cache)] > 0).any() and not case.crowded.any()
    if stalled or case.claim(Cause.PINNING, Cause.UNEXPLAINED).seconds:
        yield Finding(
            "numa-balancing",
            [],
            "Automatic NUMA balancing is on. It suspends a process's GPU queues for about 10 ms at a time, which may "
            "be why copies are slow or stall.",
            "run `sudo sysctl kernel.numa_balancing=0`, and measure again",
            "automatic NUMA balancing",
            case.account.cache,
        )
