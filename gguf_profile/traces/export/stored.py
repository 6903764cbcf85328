"""A store's operations, read for export a device at a time."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gguf_profile.store import KINDS, Phase, Store
from gguf_profile.store.schema import MAX_OPS_PER_CHUNK, OP_VARIABLES

PHASES = [phase.name.lower() for phase in Phase]
NUMBERS = [name for name in OP_VARIABLES if name not in ("kind", "function", "phase")]


class Stretch(NamedTuple):
    """Consecutive operations of one device in one repeat. Codes are spelled out, and unknown is None."""

    repeat: int
    device: int
    columns: dict[str, list[Any]]


def pieces(store: Store) -> Iterator[Stretch]:
    """In the order of repeat, device and operation."""
    counts = np.nan_to_num(store.read("op_count")).astype(int)
    spelled = {"kind": KINDS, "phase": PHASES, "function": store.function_names()}
    # Devices share chunks, so they are read together as long as that keeps their order.
    step = store.devices_per_chunk if store.op_count <= MAX_OPS_PER_CHUNK // 4 else 1
    for repeat in range(store.repeat_count):
        for first in range(0, store.device_count, step):
            own = counts[first : first + step, repeat].tolist()
            for op in range(0, max(own), MAX_OPS_PER_CHUNK):
                where = (slice(first, first + step), repeat, slice(op, op + MAX_OPS_PER_CHUNK))
                blocks = dict(zip(OP_VARIABLES, store.read_many(list(OP_VARIABLES), where), strict=True))
                for row, count in enumerate(own):
                    values = {name: block[row, : count - op] for name, block in blocks.items()}
                    columns = {name: [names[code] for code in values[name].tolist()] for name, names in spelled.items()}
                    yield Stretch(repeat, first + row, columns | {name: _whole(values[name]) for name in NUMBERS})


def _whole(values: Any) -> list[int | None]:
    unknown = np.isnan(values)
    numbers = np.where(unknown, 0, values).astype(np.int64).astype(object)
    numbers[unknown] = None
    return list(numbers)


def tensor_names(store: Store) -> list[str]:
    return list(store.table("tensors").get("name", np.array([])).tolist())
