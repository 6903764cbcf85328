"""From a GGUF file, or its shards, to a `Model`."""

import contextlib
import stat
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from gguf_profile.errors import ProfileError
from gguf_profile.model.gguf import limits
from gguf_profile.model.gguf.header import FIRST_READ_BYTES, Header, HeaderError, check_limit, damaged, scan_header
from gguf_profile.model.gguf.shards import shard_paths, shard_place
from gguf_profile.model.gguf.sniff import SNIFFED_BYTES, what_it_is
from gguf_profile.model.gguf.tensors import tensors_of
from gguf_profile.model.reading import naming, opened
from gguf_profile.model.table import Model, ModelFile, Tensor


def read_gguf(given: Path) -> Model:
    """Given any one shard."""
    with _blaming(given):
        scanned = _scan(given)
        paths = shard_paths(given, scanned[1].metadata)
    return join_shards(paths, {given: scanned}, None)


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        with naming(path):
            yield
    except HeaderError as error:
        raise ProfileError(f"{path} {error}") from None


def _scan(path: Path) -> tuple[ModelFile, Header]:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe or a device"
        raise HeaderError(f"is not a regular file, but {kind}. Name the .gguf file itself.")
    with opened(path) as file:
        start = file.read(0, min(status.st_size, SNIFFED_BYTES), min(status.st_size, FIRST_READ_BYTES))
        if not start.startswith(b"GGUF"):
            raise HeaderError(what_it_is(start[:SNIFFED_BYTES]))
        header = scan_header(file, status.st_size, start)
    return ModelFile(path, status.st_size, header.bytes), header


def join_shards(paths: list[Path], scanned: dict[Path, tuple[ModelFile, Header]], label: str | None) -> Model:
    files: list[ModelFile] = []
    tensors: list[Tensor] = []
    for number, path in enumerate(paths):
        with _blaming(path):
            file, header = scanned.get(path) or _scan(path)
            if number == 0:
                metadata = header.metadata
            if (place := shard_place(header.metadata)) != (number, len(paths)):
                raise HeaderError(
                    f"should be shard {number + 1} of {len(paths)}, and its header says {place[0] + 1} of "
                    f"{place[1]}. Download it again."
                )
            check_limit(len(tensors) + len(header.entries), limits.TENSORS, "tensors with the shards before it")
            tensors += tensors_of(header, file.bytes, number)
            files.append(file)
    with _blaming(paths[0]):
        if len(paths) > 1 and metadata.get("split.tensors.count", len(tensors)) != len(tensors):
            raise HeaderError(
                f"counts {metadata['split.tensors.count']} tensors, and its shards hold {len(tensors)}: they are of "
                "different models. Download them again."
            )
        if len(names := Counter(tensor.name for tensor in tensors)) < len(tensors):
            raise damaged(f"two tensors are named {names.most_common(1)[0][0]:.200}")
    return Model(tuple(files), tuple(tensors), metadata, label)
