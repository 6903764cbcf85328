"""The report's opening: the time, what binds it, and the best next step."""

from collections.abc import Sequence

import numpy as np

from gguf_profile.analysis.findings.case import Case, Finding
from gguf_profile.units import format_seconds

_CEILINGS = {
    "storage": "the storage",
    "cache": "the speed of memory",
    "link": "the link to the GPU",
    "links": "the links to the GPUs",
}
_STATES = {"cold": "from storage (cold)", "warm": "from the page cache (warm)", "partial": "partly cached"}


def verdict(case: Case, findings: Sequence[Finding]) -> str:
    timed = {group: seconds for group in case.loads if (seconds := case.seconds(group))}
    if not timed:
        return "There is no load time, since not every device finished a pass."
    states = _STATES | ({"warm": "with a warm cache, which it bypasses"} if case.bypasses_cache else {})
    times = " and ".join(
        format_seconds(seconds) + ("" if case.cells.imported else f" {states.get(group, f'with the cache {group}')}")
        for group, seconds in timed.items()
    )
    opening = f"{_subject(case)} takes {times}"
    if top := next((finding for finding in findings if finding.seconds and finding.id != "noisy"), None):
        which = f"; the {top.cache} one is" if len(timed) > 1 and top.gain else ","
        gain = f" ({top.gain} gain: {'' if top.gain == 'measured' else 'up to '}{format_seconds(top.seconds or 0)})"
        verb = "limited" if (top.seconds or 0) >= 0.4 * timed.get(top.cache or "", 0) else "slowed"
        return f"{opening}{which} {verb} by {top.cause}. Next: {top.advice}{gain if top.gain else ''}."
    slowest = max(timed, key=timed.__getitem__)
    if (bound := case.loads[slowest].bound) is None:
        return f"{opening}. No cause of delay stands out, {_without_ceilings(case)}."
    limit = _CEILINGS[bound.ceiling if case.on_gpus or bound.ceiling == "storage" else "cache"]
    room = timed[slowest] - bound.seconds
    opening += f"; the {slowest} one reaches" if len(timed) > 1 else ", and reaches"
    if not case.matters(room, 2 * timed[slowest]):
        return f"{opening} {bound.share:.0%} of what {limit} allows. There is little to gain."
    return (
        f"{opening} {bound.share:.0%} of what {limit} allows. Next: let `gguf-profile tune` search for a faster way "
        f"(estimated gain: up to {format_seconds(room)})."
    )


def _subject(case: Case) -> str:
    cells, schedule = case.cells, case.config.get("schedule")
    words = ["The sample" if case.attributes.get("sample") else "The load"]
    if schedule in ("solo", "by-node") and cells.device_count > 1:
        words.append(f"of the slowest {'device' if schedule == 'solo' else 'node'} alone")
    if cells.imported and len(np.unique(cells.of_devices("pid"))) > 1:
        words.append("of all the processes, from the first one's start,")
    if case.attributes.get("gpu_measured") is False:
        words.append("onto stand-in devices" if case.on_gpus else "into RAM")
    return " ".join(words)


def _without_ceilings(case: Case) -> str:
    if case.cells.imported:
        return "and `run --like` shows how fast this machine does it"
    if not case.attributes["complete"]:
        return "but the run did not finish"
    if not case.config.get("ceilings"):
        return "and a run without --no-ceilings shows how fast it could be"
    return "and the ceiling that would show how fast it could be is unknown"
