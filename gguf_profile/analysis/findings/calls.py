"""Findings on how the loader calls the runtime."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from gguf_profile.analysis.findings.case import Case, Finding
from gguf_profile.analysis.stats import finite_or_none
from gguf_profile.analysis.tables.overlap import took_turns
from gguf_profile.ops import Kind
from gguf_profile.text import counted
from gguf_profile.units import KIB, MIB, format_seconds, format_size

_DOMINANT = 0.25
_SMALL_BYTES = 64 * KIB


def small_copies(case: Case) -> Iterator[Finding]:
    if case.queued or not case.storage_free:
        return
    count = case.of_kind("count", Kind.COPY)
    mean_bytes = case.bytes / count
    latency = case.cells.by_device(case.cells["copy_latency_ns"], case.main) / 1e9
    # Copies of one size give no fit. If they are small, what the link does not need for their bytes is fixed cost.
    unfitted = (case.copy_seconds - np.nan_to_num(case.bytes / 1e9 / case.rates.link_alone)) / np.maximum(count, 1)
    latency = np.where(np.isnan(latency) & (mean_bytes <= _SMALL_BYTES), unfitted, latency)
    stake = np.minimum(count * latency, case.copy_seconds)
    flagged = (stake > _DOMINANT * case.copy_seconds) & case.matters(
        case.total_stake(np.nan_to_num(stake)), case.seconds(case.main) or np.nan
    )
    if not flagged.any() or case.singled_out(flagged):
        return
    worst, chunk = int(np.where(flagged, stake, 0).argmax()), case.config.get("chunk_size")
    cut_small = chunk and chunk < 4 * MIB and mean_bytes[worst] > chunk / 2
    if case.config.get("staging") == "pinned" and not cut_small:
        return
    yield Finding(
        "small-copies",
        [],
        f"{counted(int(count[worst]), 'copy', 'copies')} of {format_size(mean_bytes[worst])} on average each cost "
        f"{format_seconds(latency[worst])} whatever their size: {stake[worst] / case.copy_seconds[worst]:.0%} of the "
        "time in copies.",
        "copy in larger pieces: `--chunk-size 32MiB`"
        if cut_small
        else "queue the copies without waiting for each, as `--pattern pipelined` does",
        "the fixed cost of many copies",
        case.total_stake(np.where(flagged, stake, 0)),
        case.main,
        evidence={"copies": count[worst], "mean_bytes": mean_bytes[worst], "latency_seconds": latency[worst]},
    )


def alloc_bound(case: Case) -> Iterator[Finding]:
    seconds, count = case.of_kind("total_ns", Kind.ALLOC) / 1e9, case.of_kind("count", Kind.ALLOC)
    busy = case.load_seconds
    flagged = (seconds > _DOMINANT * busy) & case.matters(seconds, busy) & ~case.crowded
    if not (case.on_gpus and flagged.any()):
        return
    worst = int(np.where(flagged, seconds, 0).argmax())
    many = count[worst] > 8
    yield Finding(
        "alloc-bound",
        case.singled_out(flagged),
        f"{counted(int(count[worst]), 'allocation')}{case.on(flagged)} took {format_seconds(seconds[worst])}, "
        f"{seconds[worst] / busy[worst]:.0%} of the device's load.",
        "allocate one buffer for each device, as `--pattern llama.cpp` does"
        if many
        else "keep the process alive between loads, since the driver is slow to hand out memory; and check dmesg",
        "allocating device memory",
        case.total_stake(np.where(flagged, seconds, 0)),
        case.main,
        evidence={"allocations": count[worst], "seconds": seconds[worst]},
    )


def serial_devices(case: Case) -> Iterator[Finding]:
    cells, fed = case.cells, defaultdict(list)
    if not (cells.imported or cells.serial):
        return
    for device in np.flatnonzero(case.copy_seconds > 0).tolist():
        fed[int(cells.node_of_device[device]), finite_or_none(cells.of_devices("pid")[device])].append(device)
    devices = max(fed.values(), key=lambda own: case.copy_seconds[own].sum() - case.copy_seconds[own].max(), default=[])
    if len(devices) < 2:
        return
    in_turn, one_thread = took_turns(cells, devices, case.queued) if cells.imported else (True, True)
    total, longest = float(case.copy_seconds[devices].sum()), float(case.copy_seconds[devices].max())
    if in_turn and case.matters(total - longest, case.seconds(case.main) or 0):
        yield Finding(
            "serial-devices",
            [],
            f"One {'thread' if one_thread else 'process'} fed {len(devices)} {'GPUs' if case.on_gpus else 'devices'} "
            f"in turn, with no overlap: their copies took {format_seconds(total)} in all, and the longest share "
            f"{format_seconds(longest)}.",
            "feed each device from a thread of its own, which "
            + ("`run --like` with `--schedule together`" if cells.imported else "`--schedule together`")
            + " times",
            "loading the devices one after another",
            total - longest,
            case.main,
            evidence={"devices": len(devices), "total_seconds": total, "longest_seconds": longest},
        )
