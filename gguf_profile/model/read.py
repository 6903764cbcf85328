"""From a path, or an Ollama name, to a `Model`."""

import hashlib
import os
from pathlib import Path

from gguf_profile.model import ollama
from gguf_profile.model.files import model_reference
from gguf_profile.model.gguf.read import join_shards, read_gguf
from gguf_profile.model.reading import naming, opened, watched
from gguf_profile.model.table import Model
from gguf_profile.units import MIB

_READERS = {".gguf": read_gguf}
"""By suffix. A file with any other is tried as GGUF, whose reader says what else it is."""
_SAMPLES, _SAMPLE_BYTES = 16, 4096
_PIECE_BYTES = 4 * MIB


def read_model(path: str | os.PathLike[str], *, stall_seconds: float | None = None) -> Model:
    """Read the headers alone, given any one shard or `ollama:NAME:TAG`. Files are opened read-only.

    A read that hangs is given up at Ctrl-C, or after `stall_seconds`.
    """
    reference = model_reference(path)
    return watched(reference, lambda: _read(reference), stall_seconds)


def _read(reference: str) -> Model:
    if reference.startswith(ollama.PREFIX):
        return join_shards(ollama.ollama_files(reference), {}, reference)
    path = Path(reference)
    return _READERS.get(path.suffix, read_gguf)(path)


def fingerprint(model: Model, *, stall_seconds: float | None = None) -> str:
    """A SHA-256 of each file's size, header and 16 evenly spaced blocks: quick, and blind to other bytes."""
    return watched(model.path, lambda: _fingerprint(model), stall_seconds)


def _fingerprint(model: Model) -> str:
    digest = hashlib.sha256()
    for path, size, header_bytes in model.files:
        header = [(at, min(_PIECE_BYTES, header_bytes - at)) for at in range(0, header_bytes, _PIECE_BYTES)]
        ends = [size * sample // _SAMPLES for sample in range(1, _SAMPLES + 1)]
        samples = [(max(0, end - _SAMPLE_BYTES), min(size, _SAMPLE_BYTES)) for end in ends]
        digest.update(size.to_bytes(8, "little"))
        with naming(path), opened(path) as file:
            for offset, length in samples:
                file.request(offset, length)
            for offset, length in header + samples:
                digest.update(file.read(offset, length, length))
    return digest.hexdigest()
