"""Node names as operators write them: lists, Slurm's ranges, and * for anything."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

MAX_NAMES = 65_536


def parse_hostlist(value: object) -> tuple[str, ...]:
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    names: list[str] = []
    for item in re.findall(r"(?:\[[^\]]*\]|[^,\s])+", text):
        names += _expand(item, MAX_NAMES - len(names))
    if not names:
        raise ValueError("name at least one node, such as gpu01,gpu[03-08]")
    return tuple(names)


def _expand(item: str, room: int) -> list[str]:
    names = [""]
    for index, part in enumerate(re.split(r"\[([^\]]*)\]", item)):
        bounds = [re.fullmatch(r"\s*(\d{1,9})(?:-(\d{1,9}))?\s*", span) for span in part.split(",")]
        ranges = [(len(b[1]), range(int(b[1]), int(b[2] or b[1]) + 1)) for b in bounds if b]
        bracketed = index % 2 == 1
        if "[" in part or "]" in part or (bracketed and not (all(bounds) and all(r for _, r in ranges))):
            raise ValueError(f"'{item}' is not a node name or a range such as gpu[01-04,07]")
        if len(names) * (sum(len(numbers) for _, numbers in ranges) if bracketed else 1) > room:
            raise ValueError(f"that is more than {MAX_NAMES:,} nodes")
        endings = [f"{n:0{width}}" for width, numbers in ranges for n in numbers] if bracketed else [part]
        names = [name + ending for name in names for ending in endings]
    return names


def matches(node: str, names: Iterable[str]) -> bool:
    """A name matches with or without the node's domain, or the address that tells it from a namesake."""
    forms = {node.lower(), node.lower().partition("@")[0], re.split(r"[.@]", node.lower())[0]}
    return any(
        name.lower() in forms or ("*" in name and any(fnmatchcase(form, name.lower()) for form in forms))
        for name in names
    )
