"""Findings on the path from RAM to a GPU. A run on `host` has none."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from gguf_profile.analysis.account import Cause
from gguf_profile.analysis.findings.calls import pinning_seconds
from gguf_profile.analysis.findings.case import Case, Finding, NextStep
from gguf_profile.analysis.stats import finite_or_none
from gguf_profile.analysis.tables.links import device_links
from gguf_profile.devices.pinning import ALWAYS_STAGE, can_always_stage
from gguf_profile.system.topology import card_of
from gguf_profile.text import parse_spans
from gguf_profile.units import format_size, three_digits

_CONTENDED = 0.7
_LINK_EFFICIENCY = 0.85
"""Published pinned rates are about this share of a link's theory."""


def _pinned_gb_per_s(case: Case) -> float | None:
    """The ceiling of the slowest link that the account follows."""
    together = case.method.side_by_side and not case.crowded.any()
    rates = np.fmin(case.rates.link_alone, case.rates.link_together if together else np.nan)
    return finite_or_none(np.fmin.reduce(rates[case.account.devices]))


def pageable_slow(case: Case) -> Iterator[Finding]:
    in_copies, pinned = case.account.part(Cause.PINNING).seconds - pinning_seconds(case), _pinned_gb_per_s(case)
    if not (pinned and (claim := case.claim(Cause.PINNING, most=in_copies)).seconds):
        return
    size = float(case.cells.copied_bytes[case.worker].sum()) / 1e9
    pageable = size / (in_copies + size / pinned)
    source = "the mapped file" if case.method.source == "mmap" else "ordinary memory"
    advice = case.spelled(case.advice.pinned_staging)
    steps = [NextStep(advice, claim.seconds)]
    if can_always_stage(case.info.backend or "", case.cells.of_devices("runtime_version")[case.account.devices[0]]):
        steps.append(NextStep(f"start the server with `{ALWAYS_STAGE}`, whose gain `gguf-profile tune` measures"))
    yield Finding(
        "pageable-slow",
        [],
        f"Copies from {source} move {three_digits(pageable)} GB/s, and from pinned memory {three_digits(pinned)}.",
        advice,
        "copying from memory that is not pinned",
        *claim,
        evidence={"pageable_gb_per_s": pageable, "pinned_gb_per_s": pinned},
        steps=steps,
    )


def link_bound(case: Case) -> Iterator[Finding]:
    claim, pinned = case.claim(Cause.LINK), _pinned_gb_per_s(case)
    if not (case.cells.on_gpus and pinned and claim.seconds and case.account.parts[0].cause == Cause.LINK):
        return
    size = float(case.cells.copied_bytes[case.worker].sum())
    replicas = case.method.replicas and case.cells.device_count > 1
    fewer = "split the model among the GPUs and give none a whole copy" if replicas else "use a smaller quantization"
    yield Finding(
        "link-bound",
        [],
        f"The link carries {three_digits(pinned)} GB/s at best, and {format_size(size)} must cross it.",
        f"no way of loading is faster than the link, so {fewer}, or use faster slots",
        "the link to the GPU",
        *claim,
        evidence={"link_gb_per_s": pinned, "bytes": size},
    )


def link_degraded(case: Case) -> Iterator[Finding]:
    cells, alike = case.cells, defaultdict(list)
    for device, (now, slot, card) in enumerate(device_links(cells)):
        if now and slot and cells.on_gpus and cells.of_devices("integrated")[device] != 1:
            if now.gb_per_s < slot.gb_per_s:
                alike[now, slot, True].append(device)
            elif card and slot.gb_per_s < card.gb_per_s:
                alike[slot, card, False].append(device)
    for (now, could, fault), devices in alike.items():
        needs = np.fmax.reduce(case.bytes[devices]) / 1e9 / (_LINK_EFFICIENCY * now.gb_per_s)
        claim = case.claim_for(devices, Cause.LINK, Cause.PEER_WAIT, most=needs * (1 - now.gb_per_s / could.gb_per_s))
        if not (fault or claim.seconds):
            continue
        link = f"The PCIe link of {case.naming(devices)} runs at {now} under load"
        yield Finding(
            "link-degraded",
            devices,
            f"{link}, where card and slot can do {could}: a fault, unless a narrow riser or cable is meant to be there."
            if fault
            else f"{link}, all that its slot can do. The card can do {could}: a narrow slot, not a fault.",
            "reseat the card and any riser, and check the slot's BIOS settings and the power profile"
            if fault
            else "move the card to a faster slot, or give it less of the model with `-ts`",
            "a degraded PCIe link" if fault else "a narrow PCIe slot",
            *claim,
            evidence={"link_gb_per_s": now.gb_per_s, "possible_gb_per_s": could.gb_per_s, "fault": float(fault)},
        )


def numa_remote(case: Case) -> Iterator[Finding]:
    nodes, used = case.cells.of_devices("numa_node"), case.cells.of_devices("cpu_numa_nodes").tolist()
    remote = np.array(
        [bool(text) and node >= 0 and node not in parse_spans(text) for node, text in zip(nodes, used, strict=True)]
    )
    if not (case.cells.on_gpus and (remote := remote & (case.copy_seconds > 0)).any()):
        return
    devices, rate = np.flatnonzero(remote).tolist(), case.bytes / 1e9 / case.copy_seconds
    message = (
        f"The CPUs that feed {case.naming(devices)} are on NUMA node {used[devices[0]]}, and the GPU is on node "
        f"{nodes[devices[0]]:.0f}."
    )
    local = finite_or_none(np.median(rate[others])) if (others := ~remote & (rate > 0)).any() else None
    lost = float(np.nanmax((case.copy_seconds - case.bytes / 1e9 / local)[remote])) if local else 0
    claim = case.claim_for(devices, Cause.PEER_WAIT, Cause.LINK, Cause.PINNING, most=lost)
    if local:
        if not case.matters(lost, case.seconds(case.main) or 0):
            return
        own = float(np.median(rate[remote]))
        message += f" It copies {three_digits(own)} GB/s, against {three_digits(local)} for the others."
    yield Finding(
        "numa-remote",
        devices,
        message,
        "run one server for each NUMA node's GPUs, under `numactl --cpunodebind=N`"
        if case.cells.serial
        else "give the server CPUs on the GPU's NUMA node "
        "(`numactl --cpunodebind=N`, or Slurm's --gres-flags=enforce-binding)",
        "copies that cross between CPU sockets",
        *claim,
        evidence={"remote_gb_per_s": finite_or_none(np.median(rate[remote])), "local_gb_per_s": local},
    )


def contention(case: Case) -> Iterator[Finding]:
    """Between cards. Partitions of one card, and processes on one GPU, share its link by design."""
    cells = case.cells
    if not (cells.on_gpus and case.method.side_by_side):
        return
    places = zip(cells.node_of_device.tolist(), cells.of_devices("pci_bus_id").tolist(), strict=True)
    cards = [f"{node} {card_of(bus_id) if bus_id else device}" for device, (node, bus_id) in enumerate(places)]
    card = np.unique(cards, return_inverse=True)[1]
    alone, together = case.rates.link_alone, np.bincount(card, case.rates.link_together)[card]
    slowed = (together < _CONTENDED * alone) & ~case.crowded
    own = case.account.devices[0]
    claim = case.claim(Cause.LINK, most=case.account.part(Cause.LINK).seconds * (1 - together[own] / alone[own]))
    if slowed[own] and len(np.unique(card[slowed])) > 1 and claim.seconds:
        apart, at_once = float(np.median(alone[slowed])), float(np.median(together[slowed]))
        yield Finding(
            "contention",
            case.singled_out(slowed),
            f"Pinned copies{case.on(slowed)} move {three_digits(apart)} GB/s to one GPU alone, and "
            f"{three_digits(at_once)} to each when all of a node's copy at once.",
            "spread the GPUs over PCIe switches and sockets, or start their servers one after another",
            "a path that the GPUs share",
            *claim,
            evidence={"alone_gb_per_s": apart, "together_gb_per_s": at_once},
        )
