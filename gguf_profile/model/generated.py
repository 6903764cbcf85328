"""Random bytes in memory, standing where a model's file would."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from gguf_profile.model.table import Model, ModelFile, Tensor
from gguf_profile.units import MIB

_PIECE_BYTES = 8 * MIB


@contextlib.contextmanager
def generated_model(size: int) -> Iterator[Model]:
    """The file has no name, so it goes with this process."""
    random = np.random.default_rng(0)
    with os.fdopen(os.memfd_create("generated"), "wb") as file:
        for offset in range(0, size, _PIECE_BYTES):
            file.write(random.bytes(min(_PIECE_BYTES, size - offset)))
        file.flush()
        entry = ModelFile(Path(f"/proc/self/fd/{file.fileno()}"), size, 0)
        yield Model((entry,), (Tensor("generated", "I8", (size,), size, 0, 0),), {}, "generated data")
