"""The members of a JSON array, one at a time."""

from collections.abc import Iterator
from typing import Any

import ijson

from gguf_profile.traces.source import BlockFile, Source


def items(source: Source, prefix: str, blocks: Iterator[bytes] | None = None) -> Iterator[Any]:
    """The values at an ijson `prefix`. A file that ends early gives those before the break."""
    try:
        yield from ijson.items(BlockFile(blocks or source.blocks()), prefix)
    except (ijson.JSONError, ValueError, ArithmeticError) as error:
        cause = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
        if "premature EOF" not in cause:
            raise source.damaged(f"not valid JSON: {cause.splitlines()[0].rstrip('.')}") from None
        source.cut_off = True


def in_head(source: Source, prefix: str) -> Any:
    """The first value at `prefix` if it lies in the file's first block, else None."""
    try:
        return next(ijson.items(BlockFile(iter([source.head])), prefix), None)
    except (ijson.JSONError, ValueError, ArithmeticError):
        return None
