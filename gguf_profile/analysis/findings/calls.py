"""Findings on how the loader calls the runtime."""

from collections.abc import Iterator

import numpy as np

from gguf_profile.analysis.account import Cause
from gguf_profile.analysis.findings.case import Case, Claim, Finding
from gguf_profile.analysis.traced.overlap import took_turns
from gguf_profile.ops import Kind
from gguf_profile.text import counted
from gguf_profile.units import MIB, format_seconds, format_size

_FEW_ALLOCATIONS = 8


def _total(case: Case, name: str, kind: Kind) -> float:
    """Of the worker and the pass that the account follows."""
    return float(case.cells[f"summary/{name}"][case.worker, kind].sum())


def small_copies(case: Case) -> Iterator[Finding]:
    if not (claim := case.claim(Cause.CALLS)).seconds:
        return
    count, chunk = _total(case, "count", Kind.COPY), case.method.chunk_bytes
    mean_bytes, each = _total(case, "bytes", Kind.COPY) / count, case.account.part(Cause.CALLS).seconds / count
    cut_small = chunk and chunk < 4 * MIB and mean_bytes > chunk / 2
    advice = case.spelled(
        case.advice.fewer_copies if cut_small or case.method.queues_copies else case.advice.fewer_waits
    )
    yield Finding(
        "small-copies",
        [],
        f"{counted(int(count), 'copy', 'copies')} of {format_size(mean_bytes)} on average each cost "
        f"{format_seconds(each)} whatever their size.",
        advice,
        "the fixed cost of many copies",
        *claim,
        evidence={"copies": count, "mean_bytes": mean_bytes, "latency_seconds": each},
    )


def pinning_seconds(case: Case) -> float:
    """The part of the account's pinning that is in calls of its own, and not inside copies."""
    return min(_total(case, "total_ns", Kind.PIN) / 1e9, case.account.part(Cause.PINNING).seconds)


def slow_pinning(case: Case) -> Iterator[Finding]:
    seconds, size = pinning_seconds(case), _total(case, "bytes", Kind.PIN)
    if not (case.cells.on_gpus and (claim := case.claim(Cause.PINNING, most=seconds)).seconds):
        return
    advice = case.spelled(case.advice.less_pinning)
    yield Finding(
        "slow-pinning",
        [],
        f"Pinning host memory took {format_seconds(seconds)}, in "
        f"{counted(int(_total(case, 'count', Kind.PIN)), 'call')}{f' for {format_size(size)}' if size > 0 else ''}.",
        advice,
        "pinning host memory",
        *claim,
        evidence={"pinned_bytes": size, "seconds": seconds},
    )


def alloc_bound(case: Case) -> Iterator[Finding]:
    if not (case.cells.on_gpus and (claim := case.claim(Cause.ALLOCATING)).seconds):
        return
    seconds, count = case.account.part(Cause.ALLOCATING).seconds, _total(case, "count", Kind.ALLOC)
    by_device = case.cells.by_device(case.cells["summary/total_ns"][:, Kind.ALLOC], case.account.cache)
    flagged = by_device > np.nanmax(by_device) / 2
    if devices := case.singled_out(flagged):
        claim = case.claim_for(devices, Cause.ALLOCATING)
    yield Finding(
        "alloc-bound",
        case.singled_out(flagged),
        f"{counted(int(count), 'allocation')}{case.on(flagged)} took {format_seconds(seconds)}, "
        f"{seconds / case.account.seconds:.0%} of the load.",
        case.advice.fewer_allocations
        if count > _FEW_ALLOCATIONS * len(case.worker)
        else "keep the server running between loads, since the driver is slow to hand out memory; and check dmesg",
        "allocating device memory",
        *claim,
        evidence={"allocations": count, "seconds": seconds},
    )


def serial_devices(case: Case) -> Iterator[Finding]:
    cells = case.cells
    devices = [device for device in case.account.devices if case.copy_seconds[device] > 0]
    if len(devices) < 2:
        return
    total, longest = float(case.copy_seconds[devices].sum()), float(case.copy_seconds[devices].max())
    copying = [Cause.LINK, Cause.CALLS] if cells.method.queues_copies else [Cause.LINK, Cause.CALLS, Cause.PINNING]
    if not (claim := case.claim(*copying, most=total - longest)).seconds:
        return
    in_turn, one_thread = took_turns(cells, devices, cells.only_queued) if cells.imported else (True, True)
    if in_turn:
        yield Finding(
            "serial-devices",
            [],
            f"One {'thread' if one_thread else 'process'} fed {len(devices)} {'GPUs' if cells.on_gpus else 'devices'} "
            f"in turn, with no overlap: their copies took {format_seconds(total)} in all, and the longest share "
            f"{format_seconds(longest)}.",
            case.advice.parallel_devices or "no flag changes that, so put the largest share on the fastest link",
            "loading the devices one after another",
            *(claim._replace(part=Cause.LINK) if case.advice.parallel_devices else Claim(claim.cache)),
            evidence={"devices": len(devices), "total_seconds": total, "longest_seconds": longest},
        )
