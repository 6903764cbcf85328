"""Finds `ollama:NAME:TAG` in the local Ollama store. Nothing is downloaded."""

import json
import os
import re
from pathlib import Path

from gguf_profile.errors import ProfileError
from gguf_profile.text import listed
from gguf_profile.units import MIB

PREFIX = "ollama:"
_DEFAULT_PLACE = ("registry.ollama.ai", "library")
_WEIGHTS = "application/vnd.ollama.image.model"
_COMPANIONS = ("application/vnd.ollama.image.projector", "application/vnd.ollama.image.adapter")
# A user's own server, then the service that Ollama's installer sets up.
_STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")


def ollama_files(reference: str, companions: bool = False) -> list[Path]:
    """`companions` adds its projector and adapters."""
    wanted = reference.removeprefix(PREFIX).strip().removeprefix("//")
    *place, last = wanted.split("/")
    name, _, tag = last.partition(":")
    parts = (*_DEFAULT_PLACE[: max(0, 2 - len(place))], *place, name, tag or "latest")
    chosen = os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'")
    stores = [Path(store).expanduser().absolute() for store in ([chosen] if chosen else _STORES)]
    present, shut = [], []
    for store in stores:
        try:
            os.scandir(store / "manifests").close()
        except OSError as error:
            shut.append(f"{store}: {error.strerror}")
            continue
        for manifest in sorted(store.glob("manifests/*/*/*/*")):
            # Ollama's names ignore case.
            if [part.lower() for part in manifest.parts[-4:]] == [part.lower() for part in parts]:
                return _blobs(store, manifest, wanted, (_WEIGHTS, *(_COMPANIONS if companions else ())))
            present.append(_short_name(manifest.parts[-4:]))
    if len(shut) == len(stores):
        raise ProfileError(
            f"No Ollama store can be read for {reference} ({'; '.join(shut)}). Set OLLAMA_MODELS to the folder "
            "that holds manifests and blobs, or get read access to it."
        )
    tags = [other for other in present if other.lower().startswith(f"{wanted.partition(':')[0].lower()}:")]
    hint = f"It holds {listed(tags or present, 12) or 'no model'}."
    raise ProfileError(
        f"{_short_name(parts)} is not in the Ollama store ({listed(stores)}). {hint} "
        f"Fetch it with `ollama pull {wanted or 'NAME'}`, or set OLLAMA_MODELS."
    )


def _short_name(parts: tuple[str, ...]) -> str:
    *path, tag = parts
    for default in _DEFAULT_PLACE:
        if path[0] != default:
            break
        del path[0]
    return f"{'/'.join(path)}:{tag}"


def _blobs(store: Path, manifest: Path, wanted: str, kinds: tuple[str, ...]) -> list[Path]:
    try:
        with manifest.open("rb") as file:
            layers = json.loads(file.read(4 * MIB))["layers"] or []
        digests = [layer["digest"] for kind in kinds for layer in layers if layer["mediaType"] == kind]
        if not all(re.fullmatch(r"sha256[:-][0-9a-fA-F]+", digest) for digest in digests):
            raise ValueError
    except OSError as error:
        raise ProfileError(f"Cannot read {manifest}: {error.strerror}. Check its permissions.") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        raise ProfileError(f"{manifest} is not a valid Ollama manifest. Run `ollama pull {wanted}` again.") from None
    if not digests:
        raise ProfileError(f"{wanted} has no GGUF layer: it is a cloud model, or in another format. Name a GGUF model.")
    blobs = [store / "blobs" / digest.replace(":", "-") for digest in digests]
    if missing := [blob for blob in blobs if not os.path.lexists(blob)]:
        raise ProfileError(f"The weights of {wanted} are missing: {missing[0]}. Run `ollama pull {wanted}` again.")
    return blobs
