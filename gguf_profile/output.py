"""Where a store goes, and the promise that nothing already there is lost."""

import errno
import json
import os
import re
import secrets
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

from gguf_profile.errors import ProfileError
from gguf_profile.paths import local_path

FORMAT = "gguf-profile"
"""The `format` attribute that marks a store as ours."""

_OWN_FILE = re.compile(r"(zarr\.json|c(\.\d+)+|(zarr|c[.\d]*)\.[0-9a-f]{32}\.partial)")


@dataclass(frozen=True)
class Output:
    """`path` is the store's final place. Where it replaces another, it is written at `draft` first."""

    path: Path
    draft: Path

    @classmethod
    def choose(cls, path: str | os.PathLike[str] | None, overwrite: bool, source: Path) -> "Output":
        """Check the place before any work is done. With no `path`, name the store after `source`."""
        token = secrets.token_hex(3)
        if path is None:
            stem = source.name.removesuffix(".gguf").replace(":", "-")[:48]
            path = f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}-{token}.zarr"
        place = Path(os.path.realpath(local_path(path)))
        try:
            exists = place.exists()
            parent = next(folder for folder in place.parents if folder.exists()) if place.parents else place
        except OSError as error:
            raise write_error(place, error) from None
        if exists:
            _check_replaceable(place, overwrite)
        if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
            raise ProfileError(f"Cannot write {place}: {parent} is no folder that you may write. Choose another -o.")
        return cls(place, place.with_name(f"{place.stem}-unfinished-{token}.zarr") if exists else place)

    def publish(self) -> None:
        """Put a draft that succeeded in the old store's place."""
        if self.draft == self.path:
            return
        old = self.draft.with_suffix(".replaced")
        try:
            if self.path.exists():
                _check_replaceable(self.path, overwrite=True)
                self.path.rename(old)
            self.draft.rename(self.path)
        except (OSError, ProfileError) as error:
            raise ProfileError(f"The new run stays in {self.draft}: {error}") from None
        shutil.rmtree(old, ignore_errors=True)


def _check_replaceable(path: Path, overwrite: bool) -> None:
    try:
        root = json.loads((path / "zarr.json").read_bytes())
        members = root["consolidated_metadata"]["metadata"] if root["attributes"]["format"] == FORMAT else None
        entries = list(path.rglob("*")) if members else []
    except (OSError, ValueError, KeyError, TypeError):
        members = None
    if members is None:
        raise ProfileError(f"{path} exists and is not a gguf-profile store, so it is kept. Choose another -o.")
    if not overwrite:
        raise ProfileError(f"{path} exists. Choose another -o, or pass --overwrite.")
    names = (str(entry.relative_to(path)) for entry in entries if not _OWN_FILE.fullmatch(entry.name))
    if foreign := [name for name in names if name not in members]:
        raise ProfileError(f"{path} holds {foreign[0]}, which is no part of the store. Move it out first.")


def write_error(path: Path, error: OSError) -> ProfileError:
    full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    remedy = "Free some space, or choose another -o" if full else "Choose another -o"
    return ProfileError(f"Cannot write {path}: {error.strerror}. {remedy}.")
