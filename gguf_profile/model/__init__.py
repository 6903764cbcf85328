"""A GGUF file as a table of tensors. Also writes synthetic models."""

from gguf_profile.model.read import fingerprint, model_reference, read_model
from gguf_profile.model.synth import synthesize
from gguf_profile.model.table import Model, ModelFile, Tensor

__all__ = ["Model", "ModelFile", "Tensor", "fingerprint", "model_reference", "read_model", "synthesize"]
