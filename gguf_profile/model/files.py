"""Finds a model's files by their names alone, so that they can be asked for before any header has arrived."""

import errno
import json
import os
import re
import stat
from pathlib import Path

from gguf_profile.errors import ProfileError
from gguf_profile.model import ollama
from gguf_profile.model.reading import naming
from gguf_profile.paths import is_url, local_path

SHARD_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})((?:\.\w+)*)", re.DOTALL)


def model_reference(name: str | os.PathLike[str]) -> str:
    """A name for the model that means the same in any process, whatever its working directory."""
    if isinstance(name, str) and name.startswith(ollama.PREFIX):
        return name
    if is_url(name):
        raise ProfileError(f"{name} is an address, and only local files are read. Download the model first.")
    return os.fspath(local_path(name).absolute())


def sibling_shards(path: Path, count: int) -> list[Path]:
    """Empty where its name is no shard's."""
    name = SHARD_NAME.fullmatch(path.name)
    return [path.with_name(f"{name[1]}-{n:05}-of-{count:05}{name[4]}") for n in range(1, count + 1)] if name else []


def weight_files(reference: str) -> list[Path]:
    """A file with its other shards, a folder's safetensors, or all that Ollama loads for `ollama:NAME`."""
    paths = _named(reference)
    for path in paths:
        with naming(path):
            if not stat.S_ISREG(path.stat().st_mode):
                raise ProfileError(f"{path} is not a regular file. Name the model's file itself.")
            # Not by opening it, which on some filesystems empties its cache.
            if not os.access(path, os.R_OK):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    return paths


def _named(reference: str) -> list[Path]:
    if reference.startswith(ollama.PREFIX):
        return ollama.ollama_files(reference, companions=True)
    path = Path(reference)
    with naming(path):
        if path.is_dir():
            return _safetensors(path)
    name = SHARD_NAME.fullmatch(path.name)
    shards = sibling_shards(path, int(name[3])) if name else []
    return shards if path in shards else [path]


def _safetensors(folder: Path) -> list[Path]:
    """Those that its index names, since some folders hold the same weights a second time."""
    index = folder / "model.safetensors.index.json"
    if index.exists():
        try:
            return sorted({folder / name for name in json.loads(index.read_bytes())["weight_map"].values()})
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise ProfileError(f"{index} is not a valid index of safetensors files. Download it again.") from None
    if files := sorted(path for path in folder.iterdir() if path.suffix == ".safetensors"):
        return files
    raise ProfileError(f"{folder} holds no safetensors file. For a GGUF model, name the file, or any one shard.")
