"""Settings declared once, as dataclass fields, for the command line, TOML files and the Python API."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Flag, auto
from typing import Any, TypeVar

from gguf_profile.errors import UsageError
from gguf_profile.text import suggestion

T = TypeVar("T")
Parser = Callable[[Any], Any]


class Tag(Flag):
    """What an option is to the rest. Every list of options is derived from these."""

    LOAD = auto()
    """Shapes the load, so runs that differ in it cannot be joined."""
    TUNABLE = auto()
    """`tune` searches it."""
    PLACEMENT = auto()
    """Says where tensors go, which rules out replicas."""
    SHORTHAND = auto()
    """Stands for an --override-tensor rule."""
    PACING = auto()
    """Says how a table of operations is run, so it applies to a trace's too."""
    DEVICES = auto()
    """Says which devices share the model. `tune` writes it, and the placement, into its configuration."""
    SETUP = auto()
    """`tune` takes it, and does not write it."""
    PASSES = auto()
    """Says how many passes `run` makes, and what follows them."""


@dataclass(frozen=True)
class Option:
    """How one field is typed. `parse` takes text or a ready value, and raises ValueError."""

    parse: Parser
    help: str
    tags: Tag
    metavar: str = ""
    aliases: tuple[str, ...] = ()
    repeatable: bool = False


def option(
    default: T, parse: Parser, help: str, metavar: str = "", *aliases: str, tags: Tag, repeatable: bool = False
) -> T:
    described = Option(parse, help, tags, metavar, aliases, repeatable)
    return dataclasses.field(default=default, metadata={"option": described})


def choice(
    default: T, choices: tuple[str, ...], help: str, *aliases: str, tags: Tag, unmodelled: tuple[str, ...] = ()
) -> T:
    def parse(value: object) -> str:
        word = str(value).strip().lower()
        if word in unmodelled:
            raise ValueError(f"'{word}' is not modelled. Choose from: {', '.join(choices)}.")
        if word not in choices:
            raise ValueError(f"'{value}' is unknown. {suggestion(word, choices)}")
        return word

    return option(default, parse, help, "|".join(choices), *aliases, tags=tags)


def options_of(settings: type[Any]) -> dict[str, Option]:
    return {field.name: field.metadata["option"] for field in dataclasses.fields(settings) if field.metadata}


def tagged(settings: type[Any], tags: Tag) -> tuple[str, ...]:
    """The options that have any of `tags`."""
    return tuple(name for name, option in options_of(settings).items() if option.tags & tags)


def parse_values(settings: type[Any], values: Mapping[str, Any], origin: str = "") -> dict[str, Any]:
    """Check and convert the values that are set. Errors name `origin`, a file, or else the option."""
    known = options_of(settings)
    aliases = {_spelled(alias): name for name, option in known.items() for alias in option.aliases}
    negations = {f"no_{name}": name for name, option in known.items() if option.parse is switch}
    parsed = {}
    for key, value in values.items():
        spelled = _spelled(key)
        name = aliases.get(spelled) or negations.get(spelled, spelled)
        where = f"{origin}: {key}" if origin else f"--{name.replace('_', '-')}"
        if name not in known:
            raise UsageError(f"{origin + ': ' if origin else ''}unknown key '{key}'. {suggestion(name, known)}")
        if value is not None:
            if name in parsed:
                raise UsageError(f"{where} is set twice. Keep one.")
            try:
                parsed[name] = not switch(value) if spelled in negations else known[name].parse(value)
            except ValueError as error:
                raise UsageError(f"{where}: {error}") from None
    return parsed


def _spelled(key: str) -> str:
    return key.lstrip("-").replace("-", "_")


def switch(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"'{value}' must be true or false, with no quotes")
    return value


def whole_number(least: int, most: int) -> Callable[[object], int]:
    def parse(value: object) -> int:
        if not re.fullmatch(r"[+-]?\d{1,18}", str(value).strip()) or not least <= int(str(value)) <= most:
            raise ValueError(f"'{value}' must be a whole number from {least:,} to {most:,}")
        return int(str(value))

    return parse


def list_of(parse_item: Callable[[Any], T]) -> Callable[[object], tuple[T, ...]]:
    """A list, or text whose items are parted by commas."""

    def parse(value: object) -> tuple[T, ...]:
        items = value if isinstance(value, list | tuple | range) else str(value).split(",")
        if not items:
            raise ValueError("the list is empty")
        return tuple(parse_item(item) for item in items)

    return parse
