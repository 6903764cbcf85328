"""Searches the planner's options for the plan whose sizes are nearest to a traced load's."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gguf_profile.config import load_config
from gguf_profile.errors import ProfileError
from gguf_profile.model import Model
from gguf_profile.ops import Kind
from gguf_profile.plan import LOADERS, Node, preview_load
from gguf_profile.plan.loaders import chunked
from gguf_profile.plan.preview import DevicePlan
from gguf_profile.traces.infer.tables import DeviceTable

ALLOCATION_WEIGHT = 0.25
MOST_STEPS = 8
Options = dict[str, Any]


class Trial(NamedTuple):
    options: Options
    plans: list[DevicePlan]
    likeness: float = 0
    rank: tuple[float, int] = (0, 0)
    """Likeness of copies and allocations, and then the devices whose copies also come in the same order."""


class Search:
    def __init__(self, model: Model, devices: Sequence[DeviceTable]) -> None:
        self._model = model
        self._sizes = [device.ops["bytes"][device.of_load(Kind.COPY)] for device in devices]
        self._copies = [tally(sizes) for sizes in self._sizes]
        self._allocations = [tally(allocation_sizes(device)) for device in devices]

    def nearest(self) -> Trial:
        """Of equals, the one with the fewest options."""
        plain = [self._try(options) for options in self._ways()]
        if (best := _best(plain)).likeness == 1:
            return best
        splits = [
            trial for trial in plain if trial.likeness and LOADERS[trial.options["pattern"]].split_mode != "replicate"
        ]
        return _best([best, *map(self._placed, splits), *map(self._with_host_experts, splits)])

    def _ways(self) -> Iterator[Options]:
        for name, loader in LOADERS.items():
            yield {"pattern": name}
            if loader.split_mode == "layer":
                yield from ({"pattern": name, "load_mode": mode} for mode in ("none", "dio"))
        if (largest := int(max(sizes.max() for sizes in self._sizes))) % 4096 == 0:
            yield {"pattern": chunked.LOADER.name, "chunk_size": largest}

    def _placed(self, plain: Trial) -> Trial:
        """Guess each device's layers from its bytes, then move one layer at a time while that helps."""
        if not (blocks := _blocks(plain)):
            return plain
        others = {name for plan in plain.plans for name in plan.contents.other_tensors}
        output_bytes = sum(tensor.bytes for tensor in self._model.tensors if tensor.name in others)
        block_bytes = max(_loaded(plain) - output_bytes, 1) / blocks
        loaded = np.array([sizes.sum() for sizes in self._sizes])
        loaded[-1] += block_bytes - output_bytes
        layers = (loaded / block_bytes).round().clip(1, blocks + 1).astype(int)
        moves = np.eye(len(layers), dtype=int)
        moves = np.r_[moves, moves[1:] - moves[:-1]]

        def trial(layers: Any) -> Trial:
            ngl = {"gpu_layers": int(layers.sum())} if layers.sum() <= blocks else {}
            split = {"tensor_split": ",".join(map(str, layers))} if len(set(layers)) > 1 else {}
            return self._try(plain.options | ngl | split)

        best = trial(layers)
        for _ in range(MOST_STEPS):
            if best.likeness == 1 or best.likeness < plain.likeness / 2:
                break
            nearby = [step for step in itertools.chain(layers + moves, layers - moves) if step.min() > 0]
            found, step = max(((trial(step), step) for step in nearby), key=lambda pair: pair[0].rank)
            if found.rank <= best.rank:
                break
            best, layers = found, step
        return _best([plain, best])

    def _with_host_experts(self, plain: Trial) -> Trial:
        expert_bytes = _loaded(plain) - _loaded(self._try(plain.options | {"cpu_moe": True}))
        if expert_bytes <= 0:
            return plain
        guess = round((_loaded(plain) - sum(sizes.sum() for sizes in self._sizes)) / expert_bytes * _blocks(plain))
        return _best(
            [plain, *(self._try(plain.options | {"n_cpu_moe": n}) for n in range(max(guess - 1, 1), guess + 3))]
        )

    def _try(self, options: Options) -> Trial:
        try:
            plans = preview_load(self._model, load_config(**options), [None] * len(self._sizes), Node()).devices
        except ProfileError:
            # The pattern cannot load this model, so the trace is not of it.
            return Trial(options, [])
        copies = _likeness(self._copies, [tally(plan.copies["bytes"]) for plan in plans])
        allocations = _likeness(self._allocations, [tally(plan.allocations["bytes"]) for plan in plans])
        in_order = sum(map(np.array_equal, self._sizes, (plan.copies["bytes"] for plan in plans)))
        return Trial(options, plans, copies, (copies + ALLOCATION_WEIGHT * allocations, in_order))


def _best(trials: Sequence[Trial]) -> Trial:
    return max(trials, key=lambda trial: trial.rank)


def _loaded(trial: Trial) -> int:
    return sum(plan.copied_bytes for plan in trial.plans)


def _blocks(trial: Trial) -> int:
    return len({block for plan in trial.plans for block in plan.contents.whole_blocks + plan.contents.partial_blocks})


def allocation_sizes(device: DeviceTable) -> Any:
    """The sizes of those made in the load or filled by it."""
    filled = np.isin(device.ops["allocation"], np.unique(device.ops["allocation"][device.of_load(Kind.COPY)]))
    return device.ops["bytes"][device.of_load(Kind.ALLOC) | (filled & (device.ops["kind"] == Kind.ALLOC))]


def tally(sizes: Any) -> Counter[int]:
    values, counts = np.unique(sizes[sizes >= 0], return_counts=True)
    return Counter(dict(zip(values.astype(np.int64).tolist(), counts.tolist(), strict=True)))


def bytes_of(tally: Counter[int]) -> int:
    return sum(size * count for size, count in tally.items())


def _likeness(seen: Sequence[Counter[int]], planned: Sequence[Counter[int]]) -> float:
    common = sum(bytes_of(one & other) for one, other in zip(seen, planned, strict=True))
    return common / max(sum(map(bytes_of, seen)), sum(map(bytes_of, planned)), 1)
