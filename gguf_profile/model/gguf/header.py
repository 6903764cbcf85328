"""A GGUF header scanner that steps over arrays, where `gguf.GGUFReader` would build a view of every token."""

import mmap
import struct
from typing import Any, NamedTuple

from gguf import GGUFValueType

from gguf_profile.model.gguf import limits
from gguf_profile.model.table import Scalar

_FORMATS: dict[int, str] = {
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
_LEAST_KEY_BYTES, _LEAST_ENTRY_BYTES, _LEAST_ARRAY_BYTES = 13, 24, 12


class HeaderError(Exception):
    """Completes the sentence "FILE …"."""


def damaged(how: str) -> HeaderError:
    return HeaderError(f"is damaged: {how}. Download it again.")


def check_limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise HeaderError(
            f"claims {count:,} {what}, and the limit is {limit:,}. No real model comes near that, so the file is "
            "likely damaged. Download it again."
        )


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
    with memoryview(data) as whole, whole[: limits.HEADER_BYTES] as view:
        scanner = _Scanner(view)
        try:
            return scanner.header()
        except (struct.error, OverflowError):
            if len(view) < len(data):
                raise damaged(f"its header runs past the limit of {limits.HEADER_BYTES:,} bytes") from None
            raise HeaderError("is truncated or damaged: its header runs past its end. Download it again.") from None


class _Scanner:
    """Reading past the end of `data` raises `struct.error`."""

    def __init__(self, data: memoryview) -> None:
        self.data = data
        self.position = 4
        # A version is a small number, so its first two bytes are zero in a big-endian file alone.
        self.order = ">" if bytes(data[4:6]) == b"\0\0" else "<"
        self.keys = self.strings = self.characters = 0

    def header(self) -> Header:
        (version,) = self.unpack("I")
        if version not in (2, 3):
            remedy = "Convert the model again" if version == 1 else "Download it again, or upgrade gguf-profile"
            raise HeaderError(f"is GGUF version {version}; versions 2 and 3 are read. {remedy}.")
        tensor_count, key_count = self.unpack("QQ")
        check_limit(tensor_count, limits.TENSORS, "tensors")
        self.count_keys(key_count)
        self.expect(key_count * _LEAST_KEY_BYTES + tensor_count * _LEAST_ENTRY_BYTES)
        metadata = {}
        for _ in range(key_count):
            key = self.name()
            if (value := self.value(*self.unpack("I"))) is not None:
                metadata[key] = value
        return Header(metadata, self.entries(tensor_count), self.position)

    def count_keys(self, count: int) -> None:
        self.keys += count
        check_limit(self.keys, limits.KEYS, "metadata keys and nested arrays")

    def expect(self, size: int) -> None:
        if self.position + size > len(self.data):
            raise struct.error

    def skip(self, size: int) -> None:
        self.expect(size)
        self.position += size

    def unpack(self, codes: str) -> tuple[Any, ...]:
        values = struct.unpack_from(self.order + codes, self.data, self.position)
        self.position += struct.calcsize(self.order + codes)
        return values

    def name(self) -> str:
        (length,) = self.unpack("Q")
        check_limit(length, limits.NAME_BYTES, "bytes in one name")
        return self.text(length)

    def text(self, length: int) -> str:
        self.skip(length)
        text = str(self.data[self.position - length : self.position], "utf-8", "backslashreplace")
        self.characters += len(text)
        check_limit(self.characters, limits.TEXT_CHARACTERS, "characters of names and values")
        return text

    def value(self, type_id: int) -> Scalar | None:
        if type_id == GGUFValueType.ARRAY:
            self.skip_array(1)
            return None
        if type_id == GGUFValueType.STRING:
            (length,) = self.unpack("Q")
            if length <= limits.KEPT_VALUE_BYTES:
                return self.text(length)
            self.skip(length)
            return None
        value: Scalar = self.unpack(self.format(type_id))[0]
        return value

    def format(self, type_id: int) -> str:
        if type_id not in _FORMATS:
            raise damaged(f"its header has a value of unknown type {type_id}")
        return _FORMATS[type_id]

    def skip_array(self, depth: int) -> None:
        check_limit(depth, limits.ARRAY_DEPTH, "levels of arrays within arrays")
        type_id, count = self.unpack("IQ")
        if type_id == GGUFValueType.STRING:
            self.strings += count
            check_limit(self.strings, limits.ARRAY_STRINGS, "strings in arrays")
            self.expect(8 * count)
            length_at, data, position = struct.Struct(self.order + "Q").unpack_from, self.data, self.position
            for _ in range(count):
                position += 8 + length_at(data, position)[0]
            self.skip(position - self.position)
        elif type_id == GGUFValueType.ARRAY:
            self.count_keys(count)
            self.expect(count * _LEAST_ARRAY_BYTES)
            for _ in range(count):
                self.skip_array(depth + 1)
        else:
            self.skip(count * struct.calcsize(self.order + self.format(type_id)))

    def entries(self, count: int) -> list[Entry]:
        tails = [struct.Struct(f"{self.order}{dimensions}QIQ") for dimensions in range(limits.DIMENSIONS + 1)]
        entries = []
        for _ in range(count):
            name = self.name()
            (dimensions,) = self.unpack("I")
            check_limit(dimensions, limits.DIMENSIONS, "dimensions in one tensor")
            values = tails[dimensions].unpack_from(self.data, self.position)
            self.position += tails[dimensions].size
            entries.append(Entry(name, values[:-2], values[-2], values[-1]))
        return entries
