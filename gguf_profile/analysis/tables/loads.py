"""How long each pass took, and the load time that they add up to."""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from gguf_profile.analysis.stats import Spread, finite_or_none, int_or_none, ratio, spread
from gguf_profile.analysis.tables.ceilings import Bound, Rates, bound_of
from gguf_profile.analysis.tables.pass_table import GROUPS, PassTable, group_name
from gguf_profile.store import Status


@dataclass(frozen=True)
class TimedPass:
    """Devices that started together. One that is not whole has no time, and counts in no figure of the fleet."""

    cache: str
    intent: str | None
    status: str
    seconds: float | None
    bytes: int | None
    """Delivered to all its devices."""
    file_bytes: int | None
    """Distinct bytes of the model, on the node that read the most."""
    repeat: int
    turn: int
    device_count: int
    unfinished_devices: list[int]
    resident_fraction: float | None
    start_skew_seconds: float | None
    verified: bool | None
    bound: Bound | None


@dataclass(frozen=True)
class Load:
    cache: str
    n: int
    passes: list[int]
    """Indexes into the run's passes."""
    median_pass: int
    """Of an even number, the faster of the middle two."""
    seconds: Spread | None
    bytes: Spread | None
    file_bytes: Spread | None
    file_gb_per_s: Spread | None
    delivered_gb_per_s: Spread | None
    bound: Bound | None
    """That of the median pass, as a share of the median time."""


def list_passes(cells: PassTable, rates: Rates | None = None) -> list[TimedPass]:
    """Without `rates`, no pass has a bound."""
    passes = []
    for members, lasted in zip(cells.passes, cells.pass_seconds, strict=True):
        first, statuses = members[0], set(cells["status"][members].tolist())
        status = next(state.value for state in (Status.LOST, Status.CUT_SHORT, Status.DONE) if state in statuses)
        lags = cells["start_lag_ns"][members[cells["op_count"][members] != 0]]
        verified = finite_or_none(cells["verified"][members].min())
        seconds = finite_or_none(lasted) if status == Status.DONE else None
        passes.append(
            TimedPass(
                cache=cells.pass_cache(members),
                intent=str(cells["intent"][first]) or None,
                status=status,
                seconds=seconds,
                bytes=int_or_none(cells.copied_bytes[members].sum()),
                file_bytes=int_or_none(cells["file_bytes"][members].max()),
                repeat=int(cells.repeat[first]),
                turn=int_or_none(cells["turn"][first]) or 0,
                device_count=len(members),
                unfinished_devices=cells.device[members[~cells.done[members]]].tolist(),
                resident_fraction=finite_or_none(cells["resident_fraction"][members].mean()),
                start_skew_seconds=None
                if cells.serial or len(lags) < 2
                else finite_or_none((lags.max() - lags.min()) / 1e9),
                verified=None if verified is None else bool(verified),
                bound=bound_of(cells, rates, members, seconds) if seconds and rates else None,
            )
        )
    return passes


def sum_up_loads(cells: PassTable, passes: list[TimedPass]) -> list[Load]:
    """Where devices took turns, or ran in separate runs, each round counts as the slowest of its passes."""
    if not cells.holds_load:
        return []
    cohorts: dict[str, dict[tuple[int, ...], list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, (members, one) in enumerate(zip(cells.passes, passes, strict=True)):
        if one.seconds is not None:
            cohorts[group_name(one.cache, one.intent or "")][tuple(sorted(cells.device[members]))].append(index)
    expected, loads = set(np.flatnonzero(~cells.idle).tolist()), []
    for group in GROUPS:
        if not cohorts[group] or not expected <= {device for cohort in cohorts[group] for device in cohort}:
            continue
        rounds = zip(*cohorts[group].values(), strict=False)
        indexes = [max(candidates, key=lambda index: passes[index].seconds or 0) for candidates in rounds]
        chosen = [passes[index] for index in indexes]
        median_pass = sorted(indexes, key=lambda index: passes[index].seconds or 0)[(len(indexes) - 1) // 2]
        middle = passes[median_pass].bound
        times = spread([one.seconds for one in chosen])
        loads.append(
            Load(
                cache=group,
                n=len(chosen),
                passes=indexes,
                median_pass=median_pass,
                seconds=times,
                bound=replace(middle, share=middle.seconds / times.median) if middle and times else None,
                bytes=spread([one.bytes for one in chosen]),
                file_bytes=spread([one.file_bytes for one in chosen]),
                file_gb_per_s=spread([ratio(one.file_bytes, (one.seconds or 0) * 1e9) for one in chosen]),
                delivered_gb_per_s=spread([ratio(one.bytes, (one.seconds or 0) * 1e9) for one in chosen]),
            )
        )
    return loads
