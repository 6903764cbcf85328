"""Time by runtime function."""

from dataclasses import dataclass

from gguf_profile.analysis.cells import Cells


@dataclass(frozen=True)
class FunctionRow:
    function: str


def function_rows(cells: Cells) -> list[FunctionRow]:
    return []
