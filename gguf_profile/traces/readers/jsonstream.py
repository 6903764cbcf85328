"""The members of a JSON array, one at a time."""

from collections.abc import Iterator
from typing import Any

import ijson
import numpy as np

from gguf_profile.traces.source import BlockFile, Source

MOST_DIGITS, MOST_DEPTH = 2000, 4000
_DIGITS_ALIKE = bytes.maketrans(b"123456789", b"0" * 9)
_STEPS = bytes.maketrans(b"[{]}", b"\1\1\xff\xff"), bytes(set(range(256)) - set(b"[{]}"))


def items(source: Source, prefix: str, blocks: Iterator[bytes] | None = None) -> Iterator[Any]:
    """The values at an ijson `prefix`. A file that ends early gives those before the break."""
    try:
        yield from ijson.items(_guarded(source, blocks or source.blocks()), prefix)
    except (ijson.JSONError, ValueError, ArithmeticError) as error:
        cause = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
        if "premature EOF" not in cause:
            raise source.damaged(f"not valid JSON: {cause.splitlines()[0].rstrip('.')}") from None
        source.cut_off = True


def in_head(source: Source, prefix: str) -> Any:
    """The first value at `prefix` if it lies in the file's first block, else None."""
    try:
        return next(ijson.items(_guarded(source, iter([source.head])), prefix), None)
    except (ijson.JSONError, ValueError, ArithmeticError):
        return None


def _guarded(source: Source, blocks: Iterator[bytes]) -> BlockFile:
    """ijson 3.6 crashes on an integer too long for `int`, and its memory grows with the square of the nesting."""

    def checked(block: bytes) -> bytes:
        if b"0" * MOST_DIGITS in block.translate(_DIGITS_ALIKE):
            raise source.damaged(f"it has a number of {MOST_DIGITS:,} digits or more")
        if np.frombuffer(block.translate(*_STEPS), np.int8).cumsum().max(initial=0) > MOST_DEPTH:
            raise source.damaged(f"it is nested more than {MOST_DEPTH:,} deep")
        return block

    return BlockFile(map(checked, blocks))
