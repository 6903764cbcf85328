"""What the user of a loader can change in it. Each text is an instruction, and None means that nothing can be."""

from dataclasses import dataclass

_SPELLINGS = {
    "load-mode": {"mmap": "`-lm mmap`", "none": "`-lm none`", "dio": "`-lm dio`"},
    "direct-io": {"mmap": "neither `--no-mmap` nor `-dio`", "none": "`--no-mmap`", "dio": "`-dio`"},
    "no-mmap": {"mmap": "no `--no-mmap`", "none": "`--no-mmap`", "dio": "`-dio`, after upgrading llama.cpp"},
    None: {
        "mmap": "`-lm mmap` (in older builds, neither `--no-mmap` nor `-dio`)",
        "none": "`-lm none` (`--no-mmap` in older builds)",
        "dio": "`-lm dio` (`-dio` in older builds)",
    },
}


def load_mode_flags(style: str | None) -> dict[str, str]:
    """By load mode, as a build of llama.cpp spells it. Each build refuses the others' flags. None is an unknown one."""
    return _SPELLINGS.get(style, _SPELLINGS[None])


@dataclass(frozen=True)
class Advice:
    """`{mmap}`, `{none}` and `{dio}` stand for llama.cpp's flags. The defaults suit a loader that can be changed."""

    direct_reads: str | None = None
    cached_reads: str = "read through the page cache"
    pinned_staging: str = "make the server copy from pinned buffers, as llama.cpp does with {none}"
    less_pinning: str = "in your loader, pin one small ring of buffers and reuse it"
    fewer_waits: str = "in your loader, queue the copies without waiting for each (`--pattern pipelined` times that)"
    fewer_copies: str = "in your loader, copy in larger pieces (`--chunk-size 32MiB` times that)"
    fewer_allocations: str = "in your loader, allocate one buffer for each GPU, as llama.cpp does"
    parallel_devices: str | None = (
        "in your loader, feed each GPU from its own thread (`--schedule together` times that)"
    )
