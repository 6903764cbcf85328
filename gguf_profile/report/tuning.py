"""What `tune` prints, and the configuration that it writes."""

import json
from typing import Any

from gguf_profile.analysis import Summary
from gguf_profile.analysis.tuning import Entry, Result, Tuning
from gguf_profile.report.layout import paragraph, sections, shown, table
from gguf_profile.text import counted, printable
from gguf_profile.units import KIB, format_seconds, three_digits

CONFIG_MARK = "# Written by `gguf-profile tune`"


def _size(size: int) -> str:
    return f"{size // KIB**2}MiB" if size % KIB**2 == 0 else f"{size // KIB}KiB"


def _typed(entry: Entry) -> dict[str, Any]:
    return {name: _size(value) if name == "chunk_size" else value for name, value in entry.knobs.items()}


def _flags(entry: Entry) -> str:
    words = [f"--{name.replace('_', '-')} {value}" for name, value in _typed(entry).items() if name != "numa_bind"]
    return " ".join(words + ["--no-numa-bind"] * (entry.knobs.get("numa_bind") is False))


def _llama_flags(entry: Entry) -> str:
    return " ".join(filter(None, [entry.knobs.get("environment"), f"-lm {entry.knobs['load_mode']}"]))


def _gain(entry: Entry) -> str:
    if entry.speedup is None:
        return ""
    interval = f" ({entry.low:.2f}–{entry.high:.2f})" if entry.low and entry.high else ""
    return f"{entry.speedup:.2f}×{interval}"


def standing(result: Result) -> str:
    winner = result.winner
    if winner.trial == result.default.trial:
        return "nothing that was tried beat the default"
    if result.confirmed:
        return f"confirmed on whole passes, {_gain(winner)} as fast as the default"
    if result.stage == "search" or winner.low is None:
        return "UNCONFIRMED: the budget left too few passes to check it against the default"
    if not winner.clearly_faster:
        slower = winner.high is not None and winner.high < 1
        return f"UNCONFIRMED: {'measured afresh, the default was faster' if slower else 'the noise hides any gain'}"
    return f"UNCONFIRMED: whole passes did not fit the budget; on a sample, {_gain(winner)} the default's speed"


def _advice(result: Result) -> str:
    if len(result.llama_cpp) < 2:
        return f"For llama.cpp, {result.cache}: the budget left no time to rank its options."
    if (choice := result.llama_cpp_choice) is None:
        few = any(entry.low is None and entry.speedup for entry in result.llama_cpp)
        hidden = "there were too few passes to tell" if few else "the noise hides any difference from it"
        return f"For llama.cpp, {result.cache}: keep the default{f'; {hidden}' if result.llama_cpp_ties else ''}."
    variable = choice.knobs.get("environment")
    paste = f"set {variable}" if variable else f"add -lm {choice.knobs['load_mode']}"
    others = [entry for entry in [result.llama_cpp[0], *result.llama_cpp_ties] if entry is not choice]
    ties = f" The noise does not part it from {' or '.join(map(_llama_flags, others))}." if others else ""
    older = " (--no-mmap in older builds)" if choice.knobs["load_mode"] == "none" else ""
    return f"For llama.cpp, {result.cache}: {paste}{older}, {_gain(choice)} as fast on a sample.{ties}"


def render(summary: Summary, tuning: Tuning, heading: list[str], width: int) -> str:
    verdicts = [f"Fastest {result.cache}: {_flags(result.winner)}; {standing(result)}." for result in tuning.results]
    rows = []
    for result in tuning.results:
        own = [("tuned", result.winner), ("default", result.default)][result.winner.trial == result.default.trial :]
        entries = own + [(f"llama.cpp {_llama_flags(entry)}", entry) for entry in result.llama_cpp]
        for index, (name, entry) in enumerate(entries):
            whole = result.whole and index < len(own)
            rows.append(
                [
                    "" if index else result.cache,
                    name,
                    f"n={entry.n}",
                    shown(entry.seconds, lambda seconds: format_seconds(seconds.median)) if whole else "sample",
                    shown(entry.delivered_gb_per_s, lambda rate: three_digits(rate.median)),
                    _gain(entry),
                ]
            )
    closing = [
        *summary.notes,
        f"{counted(tuning.passes, 'pass', 'passes')} of {counted(tuning.trials, 'trial')} are in the store. "
        "The rows for llama.cpp are replays of its calls, each against its default, -lm mmap. Intervals are 95%.",
    ]
    return sections(
        [line for text in (*verdicts, *map(_advice, tuning.results)) for line in paragraph(text, width)],
        [line for text in heading for line in paragraph(text, width)],
        table("<<<>><", [["", "", "", "Load", "Delivered GB/s", "Speed-up"], *rows]),
        [line for text in closing for line in paragraph(text, width)],
    )


def config_text(summary: Summary, tuning: Tuning, result: Result) -> str:
    name = (summary.model or {}).get("name")
    where = f"{counted(len(summary.devices), f'{summary.backend} device')}{'' if summary.gpu_measured else ' (no GPU)'}"
    values = {**tuning.options, **_typed(result.winner), "cache": result.cache}
    lines = [
        printable(f"{CONFIG_MARK} for a {result.cache} load of {name} onto {where}:"),
        f"# {standing(result)}.",
        *(f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in values.items()),
    ]
    return "\n".join(lines) + "\n"
