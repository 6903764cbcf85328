"""Two runs, side by side."""

from gguf_profile.analysis.compare import CONFIDENCE, MIN_PASSES, Change, Comparison
from gguf_profile.report.layout import paragraph, sections, shown, table
from gguf_profile.report.terminal import no_gpu_notice
from gguf_profile.units import format_seconds

_MAX_VALUE = 40


def render(comparison: Comparison, width: int = 100) -> str:
    heading = []
    for name, side in (("Base", comparison.base), ("New", comparison.new)):
        marks = [
            no_gpu_notice(side.backend, side.gpu_measured),
            side.sample and "SAMPLE.",
            side.complete or "INCOMPLETE.",
        ]
        heading += paragraph(" ".join([f"{name}: {side.store}", *(m for m in marks if isinstance(m, str))]), width)
    changes = [
        [
            change.cache,
            f"{shown(change.base, format_seconds)} (n={change.base_n})",
            f"{shown(change.new, format_seconds)} (n={change.new_n})",
            shown(change.change, "{:+.1%}".format),
            *_judged(change),
            change.gate or "not gated" if comparison.gate else "",
        ]
        for change in comparison.changes
    ]
    title = "Load time" if comparison.unit == "seconds" else "Time per GB"
    differing = [[d.area, d.name, _value(d.base), _value(d.new)] for d in comparison.differences]
    return sections(
        heading,
        table("<>>><<<", [[title, "Base", "New", "Change", f"{CONFIDENCE:.0%} interval", "", "Gate"], *changes]),
        table("<<<<", [["Differs", "", "Base", "New"], *differing])
        or ["Configuration, model, software and hardware are the same."],
        paragraph(f"Gate {comparison.gate}. {comparison.reason}", width) if comparison.gate else [],
    )


def _judged(change: Change) -> list[str]:
    if change.low is None or change.high is None:
        return [f"needs n≥{MIN_PASSES}", ""]
    word = "slower" if change.low > 0 else "faster" if change.high < 0 else "within the noise"
    return [f"{change.low:+.1%} to {change.high:+.1%}", word]


def _value(value: object) -> str:
    text = "unset" if value is None else str(value)
    return text if len(text) <= _MAX_VALUE else text[: _MAX_VALUE - 1] + "…"
