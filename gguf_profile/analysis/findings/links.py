"""Findings on the path from RAM to a GPU. A run on `host` has none."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from gguf_profile.analysis.findings.case import Case, Finding
from gguf_profile.analysis.stats import finite_or_none, medians_by
from gguf_profile.analysis.tables.ceilings import ceiling_column
from gguf_profile.system.topology import Link
from gguf_profile.text import parse_spans
from gguf_profile.units import three_digits

_PAGEABLE_SLOW = 0.6
_CONTENDED = 0.7
_LINK_EFFICIENCY = 0.85
"""Published pinned rates are about this share of a link's theory."""


def pageable_slow(case: Case) -> Iterator[Finding]:
    pageable = case.config.get("staging") != "pinned" and not case.queued and not case.cells.imported
    if not (case.on_gpus and case.storage_free and pageable):
        return
    together = case.config.get("schedule") in ("together", "by-node")
    pinned = np.fmin(case.rates.link_alone, case.rates.link_together if together else np.nan)
    # The fit leaves out the fixed cost of each copy, which is another finding's.
    rate = np.fmax(case.cells.by_device(case.cells["copy_gb_per_s"], case.main), case.bytes / 1e9 / case.copy_seconds)
    # What a device loses against the others is a straggler's, not this finding's.
    rate = np.maximum(rate, medians_by(np.zeros(len(rate), int), rate, 1, upper=True))
    stake = case.bytes / 1e9 * (1 / rate - 1 / pinned)
    slow = (rate < _PAGEABLE_SLOW * pinned) & case.matters(stake, case.bytes / 1e9 / rate) & ~case.crowded
    total = case.total_stake(np.where(slow, stake, 0))
    if slow.any() and not case.singled_out(slow) and case.matters(total, case.seconds(case.main) or np.nan):
        advice = "stage through pinned buffers" + (": `-lm none`" if case.llama else ", as `--pattern pipelined` does")
        if case.attributes.get("backend") == "hip":
            advice += "; `gguf-profile tune` also tries GPU_PINNED_MIN_XFER_SIZE"
        figures = {"pageable_gb_per_s": float(np.median(rate[slow])), "pinned_gb_per_s": float(np.median(pinned[slow]))}
        source = "the mapped file" if case.config.get("load_mode") == "mmap" else "ordinary memory"
        yield Finding(
            "pageable-slow",
            [],
            f"Copies from {source} move {three_digits(figures['pageable_gb_per_s'])} GB/s, and from pinned memory "
            f"{three_digits(figures['pinned_gb_per_s'])}.",
            advice,
            "copying from memory that is not pinned",
            total,
            case.main,
            evidence=dict(figures),
        )


def _link(speed: float, width: float) -> Link | None:
    return None if np.isnan(speed + width) else Link(speed, int(width))


def _links_under_load(case: Case) -> list[Link | None]:
    """The best sample of each, since a link that had fallen idle may have slowed itself down."""
    cells = case.cells
    probed = (ceiling_column(cells, name, "link", "alone") for name in ("link_gts", "link_width"))
    samples = np.r_[
        np.column_stack([cells.device, cells["link_gts"], cells["link_width"]]),
        np.column_stack([np.arange(cells.device_count), *probed]),
    ]
    samples = samples[~np.isnan(samples).any(axis=1)]
    best = {int(device): _link(*link) for device, *link in samples[np.argsort(samples[:, 1] * samples[:, 2])].tolist()}
    return [best.get(device) for device in range(cells.device_count)]


def link_degraded(case: Case) -> Iterator[Finding]:
    cells = case.cells
    slots, cards = (
        list(map(_link, cells.of_devices(f"{part}_link_gts").tolist(), cells.of_devices(f"{part}_link_width").tolist()))
        for part in ("slot", "card")
    )
    alike = defaultdict(list)
    for device, (now, slot, card) in enumerate(zip(_links_under_load(case), slots, cards, strict=True)):
        if now and slot and case.on_gpus and cells.of_devices("integrated")[device] != 1:
            if now.gb_per_s < slot.gb_per_s:
                alike[now, slot, True].append(device)
            elif card and slot.gb_per_s < card.gb_per_s:
                alike[slot, card, False].append(device)
    for (now, could, fault), devices in alike.items():
        # The link costs no more than the copies took, nor than it needs for their bytes.
        needs = np.fmin(case.copy_seconds[devices], case.bytes[devices] / 1e9 / (_LINK_EFFICIENCY * now.gb_per_s))
        stake = finite_or_none(np.fmax.reduce(needs) * (1 - now.gb_per_s / could.gb_per_s))
        binds = (needs > 0.6 * case.copy_seconds[devices]).any() and case.matters(
            stake or 0, case.seconds(case.main) or 0
        )
        if not (fault or binds):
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
            stake,
            case.main,
            evidence={"link_gb_per_s": now.gb_per_s, "possible_gb_per_s": could.gb_per_s, "fault": float(fault)},
        )


def numa_remote(case: Case) -> Iterator[Finding]:
    nodes, used = case.cells.of_devices("numa_node"), case.cells.of_devices("cpu_numa_nodes").tolist()
    remote = np.array(
        [bool(text) and node >= 0 and node not in parse_spans(text) for node, text in zip(nodes, used, strict=True)]
    )
    if not (case.on_gpus and (remote := remote & (case.copy_seconds > 0)).any()):
        return
    devices, rate = np.flatnonzero(remote).tolist(), case.bytes / 1e9 / case.copy_seconds
    message = (
        f"The CPUs that feed {case.naming(devices)} are on NUMA node {used[devices[0]]}, and the GPU is on node "
        f"{nodes[devices[0]]:.0f}."
    )
    stake, local = None, finite_or_none(np.median(rate[others])) if (others := ~remote & (rate > 0)).any() else None
    if local:
        stake = case.total_stake(np.where(remote, case.copy_seconds - case.bytes / 1e9 / local, 0))
        if not case.matters(stake, case.seconds(case.main) or 0):
            return
        own = float(np.median(rate[remote]))
        message += f" It copies {three_digits(own)} GB/s, against {three_digits(local)} for the others."
    yield Finding(
        "numa-remote",
        devices,
        message,
        "feed each GPU from its own NUMA node, which `--schedule together` times"
        if case.cells.serial
        else "give the job CPUs on the GPU's NUMA node (taskset, or Slurm's --gres-flags=enforce-binding)",
        "copies that cross between CPU sockets",
        stake,
        case.main,
        evidence={"remote_gb_per_s": finite_or_none(np.median(rate[remote])), "local_gb_per_s": local},
    )


def contention(case: Case) -> Iterator[Finding]:
    alone, together = case.rates.link_alone, case.rates.link_together
    stake = case.bytes / 1e9 * (1 / together - 1 / alone)
    # The load must have come near the shared rate, or something else holds it back.
    near = case.bytes / 1e9 / together > 0.5 * case.load_seconds
    slowed = (together < _CONTENDED * alone) & near & case.matters(stake, case.load_seconds) & ~case.crowded
    if case.on_gpus and case.config.get("schedule") in ("together", "by-node") and slowed.sum() > 1:
        figures = {
            "alone_gb_per_s": float(np.median(alone[slowed])),
            "together_gb_per_s": float(np.median(together[slowed])),
        }
        yield Finding(
            "contention",
            case.singled_out(slowed),
            f"Pinned copies{case.on(slowed)} move {three_digits(figures['alone_gb_per_s'])} GB/s to one GPU alone, and "
            f"{three_digits(figures['together_gb_per_s'])} to each when all of a node's copy at once.",
            "spread the GPUs over PCIe switches and sockets; `--schedule solo` times each without the others",
            "a path that the GPUs share",
            float(stake[slowed].max()),
            case.main,
            evidence=dict(figures),
        )
