"""From a path, or an Ollama name, to a `Model`."""

import contextlib
import hashlib
import mmap
import os
import stat
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from gguf_profile.errors import ProfileError
from gguf_profile.model import ollama
from gguf_profile.model.gguf import limits
from gguf_profile.model.gguf.header import Header, HeaderError, check_limit, damaged, scan_header
from gguf_profile.model.gguf.shards import shard_paths, shard_place
from gguf_profile.model.gguf.sniff import SNIFFED_BYTES, what_it_is
from gguf_profile.model.gguf.tensors import tensors_of
from gguf_profile.model.table import Model, ModelFile, Tensor
from gguf_profile.paths import is_url, local_path

_SAMPLES, _SAMPLE_BYTES = 16, 4096


def model_reference(name: str | os.PathLike[str]) -> str:
    """A name for the model that means the same in any process, whatever its working directory."""
    if isinstance(name, str) and name.startswith(ollama.PREFIX):
        return name
    if is_url(name):
        raise ProfileError(f"{name} is an address, and only local files are read. Download the model first.")
    return os.fspath(local_path(name).absolute())


def read_model(path: str | os.PathLike[str]) -> Model:
    """Read the headers alone, given any one shard or `ollama:NAME:TAG`. Files are opened read-only."""
    reference = model_reference(path)
    if reference.startswith(ollama.PREFIX):
        return _join(ollama.ollama_files(reference), {}, reference)
    given = Path(reference)
    with _blaming(given):
        scanned = _scan(given)
        paths = shard_paths(given, scanned[1].metadata)
    return _join(paths, {given: scanned}, None)


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ProfileError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from None
    except HeaderError as error:
        raise ProfileError(f"{path} {error}") from None


def _scan(path: Path) -> tuple[ModelFile, Header]:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe or a device"
        raise HeaderError(f"is not a regular file, but {kind}. Name the .gguf file itself.")
    with path.open("rb") as file:
        if not (start := file.read(SNIFFED_BYTES)).startswith(b"GGUF"):
            raise HeaderError(what_it_is(start))
        with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            header = scan_header(data)
    return ModelFile(path, status.st_size, header.bytes), header


def _join(paths: list[Path], scanned: dict[Path, tuple[ModelFile, Header]], label: str | None) -> Model:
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


def fingerprint(model: Model) -> str:
    """A SHA-256 of each file's size, header and 16 evenly spaced blocks: quick, and blind to other bytes."""
    digest = hashlib.sha256()
    for path, size, header_bytes in model.files:
        with path.open("rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
            digest.update(size.to_bytes(8, "little") + file.read(header_bytes))
            for sample in range(1, _SAMPLES + 1):
                offset = max(0, size * sample // _SAMPLES - _SAMPLE_BYTES)
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
    return digest.hexdigest()
