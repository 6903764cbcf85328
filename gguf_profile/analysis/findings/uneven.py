"""Findings on time that is spread unevenly: over devices, over copies, or over the course of a load."""

from collections.abc import Iterator

import numpy as np

from gguf_profile.analysis.account import Cause
from gguf_profile.analysis.findings.case import Case, Finding
from gguf_profile.ops import Kind
from gguf_profile.store.schema import PARTS
from gguf_profile.text import counted
from gguf_profile.units import format_seconds, format_size, three_digits

# A busy kernel keeps a thread waiting for tens of milliseconds, and a cold copy waits for a whole read-ahead.
_STALL_SECONDS, _LONG_STALL_SECONDS = 0.1, 1.0
_DECAY, _LONE_DECAY = 2.0, 3.0
_DECAY_SECONDS = 0.1
_MOVING = [cause for cause in Cause if cause not in (Cause.ALLOCATING, Cause.CPU_WAIT)]


def straggler(case: Case) -> Iterator[Finding]:
    for found in case.stragglers:
        size = float(np.nanmax(case.cells.by_device(case.cells.copied_bytes, found.cache)[found.devices]))
        stake = size / 1e9 * (1 / found.gb_per_s - 1 / found.peers_gb_per_s)
        each = " a device" if found.whole_node else ""
        who = f"node {found.host}" if found.whole_node else case.naming(found.devices)
        if not found.whole_node and (case.cells.serial or case.method.schedule == "solo"):
            advice = "check the card, its slot and its riser, since it is slow with no other device loading"
        elif not found.whole_node:
            advice = "check the card, its slot and its riser (`--schedule solo` shows whether it is slow alone too)"
        elif found.cache == "warm":
            advice = f"look for other jobs, CPU throttling or missing memory on {found.host}"
        else:
            advice = f"check the disk or the network path of {found.host}"
        # Devices that load at once hold up the pass until every slow one is mended.
        alike = [found] if case.method.serial else [one for one in case.stragglers if one.cache == found.cache]
        slow = [device for one in alike for device in one.devices]
        if len(alike) > 1:
            advice += f", and mend the {counted(len(alike) - 1, 'other slow one')} too"
        if found.whole_node and found.cache != case.main:
            claim = case.claim_for(slow, Cause.STORAGE, Cause.STORAGE_WAIT, most=stake)
        else:
            own_only = case.method.serial or case.cells.imported
            claim = case.claim_for(slow, Cause.PEER_WAIT, most=stake if own_only else np.inf)
        if case.matters(stake, 0) and (claim.seconds or found.cache == case.account.cache):
            yield Finding(
                "straggler",
                found.devices,
                f"{who[0].upper()}{who[1:]} loads {three_digits(found.gb_per_s)} GB/s{each}"
                f"{'' if case.cells.imported else f' {found.cache}'}, against {three_digits(found.peers_gb_per_s)} "
                f"for {counted(found.peers, 'peer')}.",
                advice,
                f"{who}, which is slower than its peers",
                *claim,
                evidence={"gb_per_s": found.gb_per_s, "peers_gb_per_s": found.peers_gb_per_s},
            )


def stalls(case: Case) -> Iterator[Finding]:
    cells = case.cells
    lost, count = cells["stall_ns"] / 1e9, cells["stall_count"]
    longest = cells["summary/max_ns"][:, Kind.COPY] / 1e9
    quiet = (cells.group == "warm") & ~case.crowded[cells.device]
    stalled = cells.of_group(case.account.cache) & (longest > np.where(quiet, _STALL_SECONDS, _LONG_STALL_SECONDS))
    if not (stalled := stalled & case.matters(lost, cells.own_ns / 1e9)).any():
        return
    worst = np.flatnonzero(stalled)[lost[stalled].argmax()]
    flagged, room = np.isin(np.arange(cells.device_count), cells.device[stalled]), cells["available_ram_bytes"][worst]
    passes = len(np.unique(cells.pass_of[stalled]))
    # A stall in another pass than the median one is no part of the load's time.
    claim = case.claim(Cause.UNEXPLAINED, most=float(lost[case.worker][stalled[case.worker]].sum()))
    yield Finding(
        "stalls",
        case.singled_out(flagged),
        f"{counted(int(count[worst]), 'copy', 'copies')} on {case.naming([int(cells.device[worst])])} stalled for "
        f"{format_seconds(lost[worst])} in all, and the longest took {format_seconds(longest[worst])}"
        + ("" if cells.imported else f"; {passes} of {len(cells.passes)} passes had stalls")
        + (f", with {format_size(room)} of RAM available." if room >= 0 else "."),
        "look for memory pressure (/proc/pressure/memory) and driver messages (dmesg) during a load",
        "copies that stall",
        *claim,
        evidence={
            "stalls": count[worst],
            "stalled_seconds": lost[worst],
            "longest_seconds": longest[worst],
            "available_ram_bytes": room,
        },
    )


def rate_decay(case: Case) -> Iterator[Finding]:
    """Both of the last two eighths are much slower than the first half, so no single stall explains it."""
    cells, group = case.cells, case.account.cache
    # Where a pass finds some of the model cached, its rate only shows which part that is.
    if not cells.imported and group not in ("cold", "warm"):
        return
    # A traced program that spent most of its time elsewhere says nothing of the rate.
    moving = cells["summary/total_ns"][:, [Kind.COPY, Kind.READ, Kind.WAIT]].sum(axis=1) > cells.own_ns / 2
    parts = np.diff(np.where(moving[:, None], cells["summary/reached_ns"], np.nan), axis=1) / 1e9
    early, late = np.median(parts[:, : PARTS // 2 - 1], axis=1), parts[:, -2:].min(axis=1)
    before, after = cells.by_device(early, group), cells.by_device(late, group)
    stake = cells.by_device(np.maximum(parts - early[:, None], 0).sum(axis=1), group)
    lone = np.bincount(cells.device[cells.of_group(group)], minlength=cells.device_count) < 2
    decayed = (after > np.where(lone, _LONE_DECAY, _DECAY) * before) & (stake > _DECAY_SECONDS) & ~case.crowded
    if not (decayed := decayed & case.matters(stake, cells.by_device(cells.own_ns, group) / 1e9)).any():
        return
    worst = int(np.where(decayed, stake, 0).argmax())
    part_bytes = cells.by_device(cells.copied_bytes, group)[worst] / PARTS
    course = np.median(parts[cells.of_group(group) & (cells.device == worst)], axis=0)
    fast_parts = 1 + int(np.flatnonzero(np.r_[True, course <= _DECAY * before[worst]]).max())
    rates = {"early_gb_per_s": part_bytes / before[worst] / 1e9, "late_gb_per_s": part_bytes / after[worst] / 1e9}
    direct = None if case.bypasses_cache else case.advice.direct_reads
    yield Finding(
        "rate-decay",
        case.singled_out(decayed),
        f"The {'' if cells.imported else f'{group} '}rate{case.on(decayed)} falls from "
        f"{three_digits(rates['early_gb_per_s'])} to {three_digits(rates['late_gb_per_s'])} GB/s after about "
        f"{format_size(fast_parts * part_bytes)}.",
        "check for RAM running short, a disk's burst allowance running out, or a limit on pinned pages"
        + (f"; or {case.spelled(direct)}, which needs no page cache" if direct else ""),
        "a rate that falls as the load goes on",
        *case.claim_for(np.flatnonzero(decayed).tolist(), *_MOVING, most=float(stake[worst])),
        evidence={**rates, "after_bytes": fast_parts * part_bytes},
    )
