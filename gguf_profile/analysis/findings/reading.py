"""Findings on getting the file into memory."""

from collections.abc import Iterator

import numpy as np

from gguf_profile.analysis.findings.case import Case, Finding
from gguf_profile.analysis.stats import finite_or_none
from gguf_profile.analysis.tables.loads import Load
from gguf_profile.text import listed
from gguf_profile.units import MIB, format_seconds, format_size, three_digits

NEAR_CEILING = 0.6
_SHARED = 0.6
_KEEP_CACHED = "keep the model in the page cache between loads (`vmtouch -l`), or put it on faster storage"


def _reading(case: Case) -> Iterator[tuple[str, Load, float, float]]:
    """Each kind of load that went to storage, with its time and its file rate."""
    for group, load in case.loads.items():
        stored = group in ("cold", "partial") or (load.bound and load.bound.ceiling == "storage")
        if stored and load.seconds and load.file_gb_per_s:
            yield group, load, load.seconds.median, load.file_gb_per_s.median


def _filesystem(case: Case) -> str:
    return listed(sorted(set(case.cells.of_devices("filesystem").tolist()) - {""})) or "an unknown filesystem"


def storage_bound(case: Case) -> Iterator[Finding]:
    for group, load, seconds, rate in _reading(case):
        warm = case.warm_seconds(load)
        # Direct reads bypass the cache, so their warm passes show nothing of what caching would save.
        direct = case.bypasses_cache
        stake = seconds - warm if warm and not direct else load.bound.seconds if load.bound else 0
        near = load.bound and load.bound.ceiling == "storage" and load.bound.share >= NEAR_CEILING
        if not case.matters(stake, seconds) or (load.bound and not near):
            continue
        message = f"A {group} load reads {three_digits(rate)} GB/s from {_filesystem(case)}"
        if load.bound:
            message += (
                f", {load.bound.share:.0%} of the {three_digits(load.bound.gb_per_s)} GB/s that the storage gives."
            )
            cached = "-lm mmap" if case.llama else "--source buffered"
            advice = f"read through the page cache with `{cached}`" if group == "warm" else _KEEP_CACHED
        else:
            message += (
                f" and takes {format_seconds(stake)} longer than a warm one. The storage itself was not measured."
            )
            advice = f"{_KEEP_CACHED}; `--pattern pipelined --cache cold` tells slow storage from a slow way of reading"
        yield Finding(
            "storage-bound",
            [],
            message,
            advice,
            "the storage" if load.bound else "reading the file",
            stake,
            group,
            "measured" if warm and not direct else "estimated",
            {"file_gb_per_s": rate, "storage_gb_per_s": load.bound.gb_per_s if load.bound else None},
        )


def slow_reading(case: Case) -> Iterator[Finding]:
    """The storage could give much more than the load took from it."""
    cells = case.cells
    for group, load, seconds, rate in _reading(case):
        storage = finite_or_none(np.fmin.reduce(np.fmin(case.rates.storage_together, case.rates.storage_alone)))
        if group == "warm" or not load.bound or not storage or rate >= NEAR_CEILING * storage:
            continue
        direct = case.bypasses_cache
        stake = seconds - max(load.bound.seconds, 0 if direct else case.warm_seconds(load) or 0)
        if not case.matters(stake, seconds):
            continue
        mask = cells.of_group(group)
        mapped = "mmap" in cells["source"][mask].tolist()
        faults = finite_or_none(
            np.median(np.bincount(cells.pass_of[mask], cells["major_faults"][mask])[np.unique(cells.pass_of[mask])])
        )
        ahead = finite_or_none(np.fmin.reduce(cells.of_devices("read_ahead_bytes")))
        message = (
            f"A {group} load reads {three_digits(rate)} GB/s from {_filesystem(case)}, which gives parallel readers "
            f"{three_digits(storage)}."
        )
        if mapped:
            message += " The mapping is filled by page faults"
            message += f", {faults:,.0f} of them major" if faults else ""
            message += f", with {format_size(ahead)} of read-ahead." if ahead is not None else "."
        if case.llama and case.config.get("load_mode") != "dio":
            advice = "read with direct I/O: `-lm dio`"
        elif case.config.get("pattern") == "pipelined":
            advice = "search for a better `--threads`, `--chunk-size` and `--source` with `gguf-profile tune`"
        else:
            advice = "read ahead of the copies with several threads, as `--pattern pipelined` does"
        if mapped and ahead is not None and ahead < MIB:
            advice += "; or raise the filesystem's read_ahead_kb to 4096"
        yield Finding(
            "page-faults" if mapped else "slow-reads",
            [],
            message,
            advice,
            "reading the file through page faults" if mapped else "the way that the file is read",
            stake,
            group,
            evidence={
                "file_gb_per_s": rate,
                "storage_gb_per_s": storage,
                "major_faults": faults,
                "read_ahead_bytes": ahead,
            },
        )


def shared_storage(case: Case) -> Iterator[Finding]:
    both = ~np.isnan(case.rates.storage_alone + case.rates.storage_together)
    if not both.any() or case.config.get("schedule") == "by-node":
        return
    alone, together = (
        float(np.median(rates[both])) for rates in (case.rates.storage_alone, case.rates.storage_together)
    )
    for group, load, seconds, _ in _reading(case):
        stake = min(seconds, (load.file_bytes.median if load.file_bytes else 0) / 1e9 / together) * (
            1 - together / alone
        )
        if together < _SHARED * alone and case.matters(stake, seconds):
            yield Finding(
                "shared-storage",
                [],
                f"A node reads {three_digits(alone)} GB/s from {_filesystem(case)} alone, and {three_digits(together)} "
                f"when all {len(case.cells.hosts)} read at once.",
                "copy the model to each node's own disk, or stagger the loads, which `--schedule by-node` times",
                "storage that the nodes share",
                stake,
                group,
                evidence={"alone_gb_per_s": alone, "together_gb_per_s": together},
            )


def cache_too_small(case: Case) -> Iterator[Finding]:
    cells = case.cells
    model_bytes = (case.attributes.get("model") or {}).get("tensor_bytes", np.nan)
    needed = np.full(len(cells.device), model_bytes) if case.attributes.get("sample") else cells["file_bytes"]
    short = (cells["available_ram_bytes"] < needed) & cells.done
    # Pages that another cgroup brought in stay cached whatever this one's limit.
    if not short.any() or (cells.groups == ["warm"] and not case.attributes.get("sample")):
        return
    worst = np.flatnonzero(short)[cells["available_ram_bytes"][short].argmin()]
    room, limit = cells["available_ram_bytes"][worst], cells.of_devices("cgroup_limit_bytes")[cells.device[worst]]
    nodes = [cells.hosts[node] for node in np.unique(cells.node_of_device[cells.device[short]])]
    confined = limit < room + 2 * needed[worst]
    cached = case.seconds("warm") or finite_or_none(needed[worst] / 1e9 / np.fmin.reduce(case.rates.cache_alone))
    cold = case.seconds("cold")
    yield Finding(
        "cache-too-small",
        [],
        f"The load reads {format_size(needed[worst])}, and {listed(nodes, 3)} can cache {format_size(room)}"
        f"{f' under a cgroup limit of {format_size(limit)}' if confined else ''}, so every load goes to storage.",
        f"{'raise the memory limit' if confined else 'add or free RAM'} by {format_size(needed[worst] - room)} or more",
        "too little memory to cache the model",
        max(0.0, cold - cached) if cold and cached else None,
        "cold",
        evidence={
            "file_bytes": needed[worst],
            "available_ram_bytes": room,
            "cgroup_limit_bytes": finite_or_none(limit),
        },
    )
