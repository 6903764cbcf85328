"""Why a load took as long as it did. Each finding is a function of the case; docs/findings.md lists them."""

from dataclasses import replace

import numpy as np

from gguf_profile.analysis.findings import calls, links, reading, trust, uneven
from gguf_profile.analysis.findings.case import Case, Finding
from gguf_profile.analysis.findings.verdict import verdict
from gguf_profile.analysis.stats import finite_or_none

__all__ = ["Case", "Finding", "diagnose", "verdict"]

_CHECKS = (
    trust.not_representative,
    trust.noisy,
    reading.storage_bound,
    reading.slow_reading,
    reading.shared_storage,
    reading.cache_too_small,
    links.pageable_slow,
    links.link_degraded,
    links.numa_remote,
    links.contention,
    uneven.straggler,
    uneven.stalls,
    uneven.rate_decay,
    calls.small_copies,
    calls.alloc_bound,
    calls.serial_devices,
)


def diagnose(case: Case) -> list[Finding]:
    """Ranked by the time at stake. Those whose cost is unknown come last."""
    # A figure that is unknown is NaN, and fails every comparison.
    with np.errstate(divide="ignore", invalid="ignore"):
        found = [finding for check in _CHECKS for finding in check(case)] if case.cells.groups else []
    plain = [
        replace(
            one, seconds=finite_or_none(one.seconds), evidence={k: finite_or_none(v) for k, v in one.evidence.items()}
        )
        for one in found
    ]
    return sorted(plain, key=lambda finding: -(finding.seconds or 0))
