"""The parts of a report that only an imported trace has."""

from gguf_profile.analysis import Summary


def heading(summary: Summary) -> list[str]:
    """Sentences that stand for the line on the model and the pattern."""
    return []


def sections(summary: Summary, width: int) -> list[list[str]]:
    """Blocks of lines that stand for the table of calls and for the line on what was timed."""
    return []
