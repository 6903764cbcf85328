"""An imported load as a table of operations, for `run --like`."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gguf_profile.config import Config
from gguf_profile.errors import ProfileError, UsageError
from gguf_profile.model import Model
from gguf_profile.ops import NONE, Call, Kind, Ops, joined, rows
from gguf_profile.options import Tag, options_of, tagged
from gguf_profile.plan import Settings
from gguf_profile.store import Phase, RunInfo, Store
from gguf_profile.text import counted
from gguf_profile.units import MIB

MAX_OPS = 2_000_000
_GENERATED_BYTES = 256 * MIB
_FROM_THE_TRACE = options_of(Settings).keys() - tagged(Settings, Tag.PACING)
_VARIABLES = (
    "kind",
    "phase",
    "function",
    "start_ns",
    "bytes",
    "allocation",
    "device_offset",
    "tensor",
    "offset_in_tensor",
)
_NOTE = (
    "Replayed: the trace's allocations and uploads, back to back, from a mapping. Not replayed: the program's own "
    "work, its other calls, its frees and any pinned staging."
)


@dataclass(frozen=True)
class TracePlan:
    """`ops` is in the trace's order of time, and has no source in a file yet."""

    store: Store
    ops: Ops
    notes: tuple[str, ...]

    @property
    def generated_bytes(self) -> int:
        """Enough for the largest copy, and more than a CPU's cache if the load is."""
        sizes = self.ops["bytes"][self.ops["call"] != Call.ALLOCATE]
        return int(max(sizes.max(), min(sizes.sum(), _GENERATED_BYTES)))

    def options(self, given: Mapping[str, Any], generated: bool) -> dict[str, Any]:
        """The run's options: the trace's layout of processes and GPUs, under those that were given."""
        given = {name: value for name, value in given.items() if value is not None}
        if shaping := [name for name in given if name in _FROM_THE_TRACE]:
            raise UsageError(
                f"--like takes the load from the trace, so --{shaping[0].replace('_', '-')} has no effect. Drop it."
            )
        if generated and given.get("cache", "warm") != "warm":
            raise UsageError("Generated data is in memory, so it has no cold pass. Name the model, or drop --cache.")
        if given.get("verify") and _overwrites(self.ops):
            raise UsageError("The trace uploads to some addresses twice, so --verify cannot check it. Drop --verify.")
        gpus = self._gpus()
        one_process = len(np.unique(self.store.read("pid"))) == 1
        layout = {"device_ids": gpus, "schedule": "serial" if one_process and len(gpus) > 1 else "together"}
        return layout | given | ({"cache": "warm"} if generated else {})

    @contextlib.contextmanager
    def explaining(self, config: Config) -> Iterator[None]:
        """An error that names --device-ids may be about those that came from the trace."""
        try:
            yield
        except ProfileError as error:
            if str(error).count("--device-ids names GPU") and config.device_ids == tuple(self._gpus()):
                raise ProfileError(
                    f"The trace used {counted(max(self._gpus()) + 1, 'GPU')}, and there are fewer here. "
                    f"To replay it on one, pass --device-ids {','.join('0' * len(self._gpus()))}."
                ) from None
            raise

    def _gpus(self) -> list[int]:
        """Each device's GPU, numbered from 0 with no gaps."""
        return list(np.unique(self.store.read("ordinal"), return_inverse=True)[1].tolist())

    def table(self, model: Model, fingerprint: str, devices: int) -> Ops:
        """Copies read their own tensors where the import named them, and otherwise the largest file, in turn."""
        if devices != self.store.device_count:
            raise UsageError(
                f"The trace has {counted(self.store.device_count, 'device')}, one for each process and GPU, and the "
                f"run has {devices}. Drop --devices, and give --device-ids one GPU for each, or drop that too."
            )
        ops = joined(self.ops)
        if (traced := self.store.info.model) is None or traced.fingerprint != fingerprint:
            ops["tensor"] = ops["offset_in_tensor"] = NONE
        copy = ops["call"] != Call.ALLOCATE
        named = copy & (ops["tensor"] != NONE)
        places = np.array([(tensor.file, tensor.offset) for tensor in model.tensors])[ops["tensor"][named]]
        ops["file"][named], ops["file_offset"][named] = places[:, 0], places[:, 1] + ops["offset_in_tensor"][named]
        file = max(range(len(model.files)), key=lambda index: model.files[index].bytes)
        offset, limit = 0, model.files[file].bytes
        for row in np.flatnonzero(copy & ~named).tolist():
            if (size := int(ops["bytes"][row])) > limit:
                raise ProfileError(
                    f"{model.name} is smaller than one of the trace's copies. Name the traced model, or none."
                )
            if offset + size > limit:
                offset = 0
            ops["file"][row], ops["file_offset"][row] = file, offset
            offset += size
        return ops


def read_trace_plan(path: str | os.PathLike[str]) -> TracePlan:
    store = Store(path)
    if not store.info.imported or not store.repeat_count:
        raise ProfileError(
            f"{store.path} is not an imported trace. Give --like a store that `gguf-profile import` wrote."
        )
    parts = []
    for block in store.operations(_VARIABLES, 0):
        kept = (block["kind"] == Kind.ALLOC) | ((block["kind"] == Kind.COPY) & (block["phase"] == Phase.LOAD))
        parts.append(np.column_stack([block[name][kept] for name in ("device", *_VARIABLES)]))
        if sum(map(len, parts)) > MAX_OPS:
            raise ProfileError(f"{store.path} has over {MAX_OPS:,} allocations and uploads. Trace the load alone.")
    found = np.concatenate(parts)
    columns = dict(zip(("device", *_VARIABLES), found.T, strict=True))
    copy = columns["kind"] == Kind.COPY
    if np.isnan(columns["bytes"][copy]).any():
        raise ProfileError(f"{store.path} has uploads of unknown size. Import a format that records sizes.")
    calls = np.array([_call(name, store.info) for name in store.function_names()])[columns["function"].astype(int)]
    known = {name: np.nan_to_num(columns[name], nan=NONE) for name in columns if name not in _VARIABLES[:4]}
    ops = rows(Call.ALLOCATE, len(found), **known)
    ops["call"][copy] = calls[copy]

    tables, starts, homeless = [], [], 0
    for device in range(store.device_count):
        own = np.flatnonzero((ops["device"] == device) & (ops["bytes"] > 0))
        table, kept, made = _with_homes(ops[own], columns["phase"][own] == Phase.LOAD)
        tables.append(table)
        # Never earlier than the row before, so that a copy stays behind its allocation.
        starts.append(np.maximum.accumulate(columns["start_ns"][own][kept]))
        homeless += made
    notes = (
        [f"The trace shows no allocation for {counted(homeless, 'upload')}; one more was made for them."]
        if homeless
        else []
    )
    return TracePlan(store, joined(*tables)[np.argsort(np.concatenate(starts), kind="stable")], (_NOTE, *notes))


def _call(function: str, info: RunInfo) -> Call:
    # The trace's waits are not replayed one by one, so a queued copy is waited for at once.
    if function in info.queuing_functions:
        return Call.COPY_AND_WAIT
    return Call.COPY if "WithStream" in function else Call.COPY_BLOCKING


def _with_homes(ops: Ops, in_load: Any) -> tuple[Ops, Any, int]:
    """One device's rows, with the allocations that the load made or used, numbered afresh, and one more for the
    copies that fit in none. Also the row of `ops` that each stands for, and the number of those copies."""
    copy = ops["call"] != Call.ALLOCATE
    sizes = dict(ops[~copy][["allocation", "bytes"]].tolist())
    room = np.array([sizes.get(allocation, 0) for allocation in ops["allocation"].tolist()], np.int64)
    homeless = copy & ((ops["device_offset"] < 0) | (ops["device_offset"] + ops["bytes"] > room))
    kept = np.flatnonzero(copy | in_load | np.isin(ops["allocation"], ops["allocation"][copy & ~homeless]))
    if homeless.any():
        spare = max(sizes, default=0) + 1
        ops["allocation"][homeless] = spare
        ops["device_offset"][homeless] = ops["bytes"][homeless].cumsum() - ops["bytes"][homeless]
        extra = rows(Call.ALLOCATE, 1, device=ops["device"][0], allocation=spare, bytes=ops["bytes"][homeless].sum())
        table, kept = joined(extra, ops[kept]), np.r_[kept[0], kept]
    else:
        table = ops[kept]
    numbers = {old: new for new, old in enumerate(table["allocation"][table["call"] == Call.ALLOCATE].tolist())}
    table["allocation"] = [numbers[old] for old in table["allocation"].tolist()]
    return table, kept, int(homeless.sum())


def _overwrites(ops: Ops) -> bool:
    copies = np.sort(ops[ops["call"] != Call.ALLOCATE], order=["device", "allocation", "device_offset"])
    same = copies[["device", "allocation"]][1:] == copies[["device", "allocation"]][:-1]
    return bool((same & (copies["device_offset"][1:] < (copies["device_offset"] + copies["bytes"])[:-1])).any())
