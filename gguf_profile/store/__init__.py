"""The Zarr format, written and read in one place. docs/store.md describes it."""

from gguf_profile.store.reader import Store
from gguf_profile.store.schema import (
    FORMAT_VERSION,
    KINDS,
    Column,
    Phase,
    Record,
    Status,
    model_attribute,
    tensor_table,
)
from gguf_profile.store.writer import Writer

__all__ = [
    "FORMAT_VERSION",
    "KINDS",
    "Column",
    "Phase",
    "Record",
    "Status",
    "Store",
    "Writer",
    "model_attribute",
    "tensor_table",
]
