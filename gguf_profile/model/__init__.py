"""A GGUF file as a table of tensors. Also writes synthetic models."""

import importlib
from typing import TYPE_CHECKING, Any

from gguf_profile.model.files import model_reference
from gguf_profile.model.table import Model, ModelFile, Tensor

if TYPE_CHECKING:
    from gguf_profile.model.read import fingerprint, read_model
    from gguf_profile.model.synth import synthesize

__all__ = ["Model", "ModelFile", "Tensor", "fingerprint", "model_reference", "read_model", "synthesize"]

# These need NumPy, which finding a model's files must not wait for.
_HOMES = {"fingerprint": "read", "read_model": "read", "synthesize": "synth"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
