"""From a path to a `Model`."""

import hashlib
import math
import mmap
import os
from pathlib import Path

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType

from gguf_profile.errors import ProfileError
from gguf_profile.model.header import Header, HeaderError, scan_header
from gguf_profile.model.table import Model, ModelFile, Tensor

_SAMPLES, _SAMPLE_BYTES = 16, 4096


def model_reference(name: str | os.PathLike[str]) -> str:
    """A name for the model that means the same in any process, whatever its working directory."""
    return os.fspath(Path(name).expanduser().absolute())


def read_model(path: str | os.PathLike[str]) -> Model:
    """Read the header alone. The file is opened read-only."""
    path = Path(model_reference(path))
    try:
        size = path.stat().st_size
        if not path.is_file():
            raise HeaderError("is not a regular file. Name the .gguf file itself.")
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise HeaderError("is not a GGUF file: it does not begin with 'GGUF'. Name a .gguf model.")
            with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
                header = scan_header(data)
        return Model((ModelFile(path, size, header.bytes),), _tensors(header, size), header.metadata)
    except OSError as error:
        raise ProfileError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from None
    except HeaderError as error:
        raise ProfileError(f"{path} {error}") from None


def _tensors(header: Header, file_bytes: int) -> tuple[Tensor, ...]:
    alignment = int(header.metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT))
    data_start = header.bytes + -header.bytes % alignment
    tensors = []
    for entry in header.entries:
        if entry.type_id not in GGML_QUANT_SIZES:
            raise HeaderError(f"has a tensor of unknown type {entry.type_id}. Upgrade the gguf package.")
        kind = GGMLQuantizationType(entry.type_id)
        block_elements, block_bytes = GGML_QUANT_SIZES[kind]
        size = math.prod(entry.shape) // block_elements * block_bytes
        if data_start + entry.data_offset + size > file_bytes:
            raise HeaderError(f"is truncated: it ends before tensor {entry.name} does. Download it again.")
        tensors.append(Tensor(entry.name, kind.name, entry.shape, size, data_start + entry.data_offset, 0))
    return tuple(tensors)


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
