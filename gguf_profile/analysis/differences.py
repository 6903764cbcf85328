"""What differs between two runs, and whether they may be joined."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gguf_profile.analysis.stats import int_or_none
from gguf_profile.errors import ProfileError
from gguf_profile.ops import Kind
from gguf_profile.store import Store
from gguf_profile.text import listed

# These choose where and how often a load is measured, and leave the load itself as it is.
_INCIDENTAL = {
    "allow_busy",
    "backend",
    "cache",
    "ceilings",
    "cold_repeats",
    "device_ids",
    "devices",
    "exclude",
    "llama_args",
    "nodes",
    "repeats",
    "stall_timeout",
    "verify",
    "wait",
}


@dataclass(frozen=True)
class Difference:
    area: str
    name: str
    base: Any
    new: Any


def _facts(store: Store) -> dict[tuple[str, str], Any]:
    attributes = store.attributes
    model = attributes.get("model") or {}
    variables = [item for values in attributes.get("environment", {}).values() for item in values.items()]

    def distinct(name: str) -> str | None:
        return listed(sorted(set(filter(None, store.read(name).tolist())))) or None

    return {
        **{("run", name): attributes.get(name) for name in ("source", "backend", "gpu_measured")},
        **{("model", name): model.get(name) for name in ("fingerprint", "tensor_bytes")},
        **{("configuration", name): value for name, value in (attributes.get("config") or {}).items()},
        **{("environment", name): listed(sorted({v for n, v in variables if n == name})) for name, _ in variables},
        **{("software", name): version for name, version in attributes["software"].items()},
        # Verifying is untimed, but on host it changes where the copies go.
        **(
            {("run", "verify"): attributes.get("config", {}).get("verify")}
            if attributes.get("backend") == "host"
            else {}
        ),
        **(
            {("run", "uploaded bytes"): int_or_none(store.read("summary/bytes")[:, :, Kind.COPY].sum())}
            if attributes.get("trace")
            else {}
        ),
        ("software", "runtime"): distinct("runtime_version"),
        ("hardware", "devices"): store.device_count,
        ("hardware", "hosts"): distinct("host"),
        ("hardware", "GPUs"): distinct("name"),
    }


def differences(base: Store, new: Store) -> list[Difference]:
    return _differences(_facts(base), _facts(new))


def _differences(before: dict[tuple[str, str], Any], after: dict[tuple[str, str], Any]) -> list[Difference]:
    return [
        Difference(*key, before.get(key), after.get(key)) for key in before | after if before.get(key) != after.get(key)
    ]


def check_joinable(stores: Sequence[Store]) -> list[str]:
    """Refuse runs that did not measure the same load. Returns notes on what else differs."""
    if len(stores) == 1:
        return []
    seen: dict[str, Store] = {}
    also: dict[str, None] = {}
    first = _facts(stores[0])
    for store in stores:
        if (twin := seen.setdefault(store.attributes["id"], store)) is not store:
            raise ProfileError(f"{twin.path} and {store.path} are the same run, which would count twice. Name it once.")
        found = _differences(first, _facts(store))
        also |= dict.fromkeys(d.name for d in found if d.area in ("software", "environment"))
        blocking = [
            f"{d.area} {d.name} is {_brief(d.base)} in one and {_brief(d.new)} in the other"
            for d in found
            if d.area in ("run", "model") or (d.area == "configuration" and d.name not in _INCIDENTAL)
        ]
        if blocking:
            raise ProfileError(
                f"{stores[0].path} and {store.path} did not measure the same load: {'; '.join(blocking)}. "
                "Report them apart, or set them side by side with `gguf-profile compare`."
            )
    return [f"The runs differ in {listed(list(also))}."] if also else []


def _brief(value: object) -> str:
    return "unset" if value is None else str(value)[:16]
