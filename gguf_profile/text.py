"""Wording helpers, and the guard that keeps users' text from acting on a terminal."""

import difflib
import itertools
import re
from collections.abc import Iterable, Sequence


def printable(text: object) -> str:
    """Spell out control characters, so that a name cannot move the cursor or forge a line."""
    spelled = str(text)
    if spelled.isprintable():
        return spelled
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in spelled)


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def listed(items: Sequence[object], most: int = 6) -> str:
    """Join items with commas, and count those past `most`."""
    shown = ", ".join(map(str, items[:most]))
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def device_name(device: int, ordinal: int | None) -> str:
    """A GPU goes by the runtime's number, which users type. RAM has only its place in the run."""
    return f"device {device}" if ordinal is None else f"GPU {ordinal}"


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence offering the nearest known word, or all of them when none is near."""
    choices = sorted(known)
    if near := difflib.get_close_matches(word.lower(), choices, n=1):
        return f"Did you mean {near[0]}?"
    return f"Choose from: {', '.join(choices)}."


def natural_order(name: str) -> list[tuple[str, int]]:
    """A sort key that puts node2 before node10."""
    return [(word, int(digits or 0)) for word, digits in re.findall(r"(\D*)(\d{0,18})", name)]


def spans(numbers: Iterable[int]) -> str:
    """Such as 0-3,8."""
    runs = itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    ends = [[number for _, number in run] for _, run in runs]
    return ",".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in ends)


def parse_spans(text: str) -> set[int]:
    ends = [span.split("-") for span in text.split(",") if span]
    return {number for span in ends for number in range(int(span[0]), int(span[-1]) + 1)}
