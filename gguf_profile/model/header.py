"""A GGUF header scanner that steps over arrays, where `gguf.GGUFReader` would build a view of every token."""

import mmap
import struct
from typing import Any, NamedTuple

from gguf import GGUFValueType

from gguf_profile.model.table import Scalar

_FORMATS = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.BOOL: "?",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT64: "d",
}


class HeaderError(Exception):
    """Completes the sentence "FILE …"."""


class Entry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type_id: int
    data_offset: int


class Header(NamedTuple):
    metadata: dict[str, Scalar]
    entries: list[Entry]
    bytes: int


def scan_header(data: mmap.mmap) -> Header:
    try:
        return _Scanner(data).header()
    except (struct.error, OverflowError):
        raise HeaderError("is truncated or damaged: its header runs past its end. Download it again.") from None


class _Scanner:
    def __init__(self, data: mmap.mmap) -> None:
        self.data = data
        self.position = 4
        self.order = "<"

    def header(self) -> Header:
        (version,) = self.unpack("I")
        if version not in (2, 3):
            raise HeaderError(f"is GGUF version {version}; versions 2 and 3 are read. Convert the model again.")
        tensor_count, key_count = self.unpack("QQ")
        metadata = {}
        for _ in range(key_count):
            key = self.string()
            if (value := self.value(*self.unpack("I"))) is not None:
                metadata[key] = value
        return Header(metadata, [self.entry() for _ in range(tensor_count)], self.position)

    def unpack(self, codes: str) -> tuple[Any, ...]:
        values = struct.unpack_from(self.order + codes, self.data, self.position)
        self.position += struct.calcsize(self.order + codes)
        return values

    def string(self) -> str:
        (length,) = self.unpack("Q")
        return str(self.unpack(f"{length}s")[0], "utf-8", "backslashreplace")

    def value(self, type_id: GGUFValueType) -> Scalar | None:
        if type_id == GGUFValueType.STRING:
            return self.string()
        if type_id == GGUFValueType.ARRAY:
            self.skip_array()
            return None
        value: Scalar = self.unpack(self.format(type_id))[0]
        return value

    def format(self, type_id: GGUFValueType) -> str:
        if type_id not in _FORMATS:
            raise HeaderError(f"is damaged: its header has a value of unknown type {type_id}. Download it again.")
        return _FORMATS[type_id]

    def skip_array(self) -> None:
        type_id, count = self.unpack("IQ")
        if type_id == GGUFValueType.STRING:
            length_at, data, position = struct.Struct(self.order + "Q").unpack_from, self.data, self.position
            for _ in range(count):
                position += 8 + length_at(data, position)[0]
            self.position = position
        elif type_id == GGUFValueType.ARRAY:
            for _ in range(count):
                self.skip_array()
        else:
            self.position += count * struct.calcsize(self.order + self.format(type_id))

    def entry(self) -> Entry:
        name = self.string()
        (dimensions,) = self.unpack("I")
        *shape, type_id, data_offset = self.unpack(f"{dimensions}QIQ")
        return Entry(name, tuple(shape), type_id, data_offset)
