"""The options that shape a load."""

import dataclasses
from dataclasses import dataclass
from typing import TypeVar

from gguf_profile.errors import UsageError
from gguf_profile.options import choice, option, switch, whole_number
from gguf_profile.plan.patterns import PATTERNS
from gguf_profile.plan.values import MAX_BLOCKS, parse_gpus, parse_layers, parse_overrides, parse_shares
from gguf_profile.units import parse_seconds, parse_size

HOST_SHORTHANDS = ("cpu_moe", "n_cpu_moe", "n_cpu_ffn")
"""Options that stand for an --override-tensor rule."""
PLACEMENT = ("gpu_layers", "tensor_split", "main_gpu", "device", "override_tensor", *HOST_SHORTHANDS)
MAX_THREADS = 128
LOAD_MODES = {"auto": "auto", "mmap": "mmap", "buffered": "none", "direct": "dio"}
"""llama.cpp's name for each source."""
_SOURCES = {mode: source for source, mode in LOAD_MODES.items()}
_blocks = whole_number(0, MAX_BLOCKS)


def _command_line(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("give the command line as one piece of text")
    return value


@dataclass(frozen=True)
class Settings:
    """A knob that is None takes the pattern's value."""

    pattern: str = choice(
        "chunked", tuple(PATTERNS), "Which way of loading to replay. Default: chunked, or llama.cpp with --llama-args."
    )
    source: str | None = choice(
        None,
        tuple(LOAD_MODES),
        "How the file is read. auto (the default) is the pattern's way: pipelined picks direct or buffered by pass.",
    )
    chunk_size: int | None = option(None, parse_size, "Largest single copy. Default: 32MiB for chunked.", "SIZE")
    staging: str | None = choice(
        None,
        ("none", "heap", "pinned"),
        "The host memory that the bytes go through. none copies from the mapping. Default: the pattern's.",
    )
    threads: int | None = option(
        None, whole_number(1, MAX_THREADS), "Threads that load, in each worker. Default: 1; pipelined picks.", "N"
    )
    numa_bind: bool = option(True, switch, "Keep each worker on the CPUs next to its GPU. Default: on.")
    schedule: str | None = choice(
        None,
        ("together", "solo", "by-node", "serial"),
        "together starts all devices at one instant; solo gives each device of a node a pass alone; by-node runs "
        "one node at a time; serial feeds a node's devices from one thread. Default: the pattern's.",
    )
    max_bytes: int | None = option(
        None, parse_size, "Load only this much onto each device, which makes the run a sample.", "SIZE"
    )
    time_limit: float | None = option(
        None, parse_seconds, "Stop each pass after this long, which makes the run a sample.", "TIME"
    )
    llama_args: str | None = option(
        None, _command_line, "A whole llama.cpp command line, in quotes. Options given here win over it.", '"…"'
    )
    """Once loaded, only the names of its flags that were left out: their values may be secrets."""
    split_mode: str | None = choice(
        None,
        ("replicate", "layer", "row", "none"),
        "replicate puts every tensor on every device; the others are llama.cpp's. Default: the pattern's, or layer "
        "where replicas do not fit.",
        "-sm",
        unmodelled=("tensor", "graph", "attn"),
    )
    gpu_layers: int | None = option(
        None, parse_layers, "How many layers go to the devices. Default: all.", "N", "-ngl", "--n-gpu-layers"
    )
    tensor_split: tuple[float, ...] | None = option(
        None, parse_shares, "Each device's share. Default: by free memory.", "3,1,…", "-ts"
    )
    main_gpu: int | None = option(
        None, whole_number(-1, 1023), "The one device of -sm none, or that of -sm row's small tensors.", "N", "-mg"
    )
    device: tuple[str, ...] | None = option(
        None, parse_gpus, "The GPUs that take layers, in order, by llama.cpp's names.", "ROCm0,…", "-dev"
    )
    override_tensor: tuple[str, ...] | None = option(
        None,
        parse_overrides,
        "Put matching tensors on CPU, ROCm0, CUDA1…. The first match wins.",
        "REGEX=PLACE,…",
        "-ot",
        repeatable=True,
    )
    cpu_moe: bool | None = option(None, switch, "Keep all experts on the host.", "", "-cmoe")
    n_cpu_moe: int | None = option(None, _blocks, "Keep the first N blocks' experts on the host.", "N", "-ncmoe")
    n_cpu_ffn: int | None = option(None, _blocks, "Keep the first N blocks' dense FFN on the host.", "N", "-ncffn")
    load_mode: str | None = choice(
        None,
        ("auto", "mmap", "none", "dio"),
        "mmap copies from a mapping; none reads the file; dio reads it with O_DIRECT. Default: the pattern's.",
        "-lm",
        unmodelled=("mlock", "mmap+mlock"),
    )
    mmap: bool | None = option(None, switch, "The same as -lm mmap, and -lm none.")
    """Once loaded, None: `load_mode` holds it."""


S = TypeVar("S", bound=Settings)


def is_given(value: object) -> bool:
    return value is not None and value is not False


def with_pattern_defaults(settings: S) -> S:
    """Leaves open what depends on the devices: the source, the staging, and a `split_mode` that would be replicate."""
    pattern = PATTERNS[settings.pattern]
    placing = [name for name in PLACEMENT if is_given(getattr(settings, name))]
    if placing and settings.split_mode == "replicate":
        raise UsageError(
            f"--{placing[0].replace('_', '-')} places tensors, and --split-mode replicate puts every one on every "
            "device. Drop one of the two."
        )
    _source_and_staging(settings, integrated=False)
    usual_split = pattern.split_mode if pattern.split_mode != "replicate" else "layer" if placing else None
    return dataclasses.replace(
        settings,
        chunk_size=settings.chunk_size or pattern.chunk_size,
        schedule=settings.schedule or pattern.schedule,
        split_mode=settings.split_mode or usual_split,
    )


def resolve(settings: S, integrated: bool = False) -> S:
    """With nothing left open, for devices of which some are `integrated` or none is."""
    settings = with_pattern_defaults(settings)
    source, staging = _source_and_staging(settings, integrated)
    return dataclasses.replace(
        settings,
        split_mode=settings.split_mode or "replicate",
        source=source,
        load_mode=LOAD_MODES[source],
        staging=staging,
    )


def named_sources(source: str | None, load_mode: str | None) -> set[str]:
    """The ways of reading the file that these two options name. More than one is a contradiction."""
    return {source or "auto", _SOURCES[load_mode or "auto"]} - {"auto"}


def asks_for_source(settings: Settings) -> bool:
    return bool(named_sources(settings.source, settings.load_mode)) or settings.staging == "none"


def _source_and_staging(settings: Settings, integrated: bool) -> tuple[str, str]:
    pattern = PATTERNS[settings.pattern]
    asked = named_sources(settings.source, settings.load_mode)
    if len(asked) > 1:
        raise UsageError(
            f"--source {settings.source} contradicts --load-mode {settings.load_mode}, which reads the file another "
            "way. Keep one."
        )
    source = asked.pop() if asked else "buffered" if integrated and not pattern.maps_on_integrated else pattern.source
    if settings.staging == "none" and source != "mmap":
        raise UsageError(
            "--staging none copies straight from a mapping, and this load reads the file. Pass --source mmap, or "
            "--staging heap or pinned."
        )
    return source, settings.staging or pattern.staging_for(source)
