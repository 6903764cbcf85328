"""Finds a repository's files in the Hugging Face cache, choosing as llama.cpp's `-hf` does. Nothing is downloaded."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from gguf_profile.model.files import SHARD_NAME

_CACHES = (
    ("LLAMA_CACHE", ""),
    ("HF_HUB_CACHE", ""),
    ("HUGGINGFACE_HUB_CACHE", ""),
    ("HF_HOME", "hub"),
    ("XDG_CACHE_HOME", "huggingface/hub"),
    ("HOME", ".cache/huggingface/hub"),
)
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_NOT_A_MODEL = re.compile(r"imatrix|mmproj|mtp-|dflash-|eagle3-|dspark-")
_DEFAULT_TAGS = ("Q4_K_M", "Q8_0")


def snapshot(repository: str, variables: Mapping[str, str]) -> Path | None:
    """The folder of its main branch, or else of any."""
    if not _REPOSITORY.fullmatch(repository):
        return None
    caches = [Path(variables[name], below) for name, below in _CACHES if variables.get(name)]
    cache = caches[0] if caches else Path(os.path.expanduser("~"), _CACHES[-1][1])  # noqa: PTH111 (Path's may raise)
    folder = cache / f"models--{repository.replace('/', '--')}"
    for branch in sorted(folder.glob("refs/*"), key=lambda ref: ref.name != "main"):
        if branch.is_file() and re.fullmatch(r"[0-9a-fA-F]{40}", commit := branch.read_text("latin-1").strip()):
            return folder / "snapshots" / commit
    return None


def model_in(folder: Path, tag: str) -> Path | None:
    models = [path for path in sorted(folder.rglob("*.gguf")) if not _NOT_A_MODEL.search(path.name)]
    for wanted in [tag] if tag else _DEFAULT_TAGS:
        for path in models:
            if re.search(rf"(^|[-./]){re.escape(wanted)}[.-]", str(path.relative_to(folder)), re.IGNORECASE):
                return path
    return models[0] if models and not tag else None


def projector_for(model: Path, folder: Path) -> Path | None:
    """The nearest above it or beside it, and of those the nearest in bits."""
    found = [path for path in sorted(folder.rglob("*mmproj*.gguf")) if model.is_relative_to(path.parent)]
    return min(found, key=lambda path: (-len(path.parts), abs(_bits(path) - _bits(model))), default=None)


def _bits(path: Path) -> int:
    shard = SHARD_NAME.fullmatch(path.name)
    tag = re.search(r"[-.][A-Za-z_]*(\d+)\w*$", shard[1] if shard else path.stem)
    return int(tag[1]) if tag else 0
