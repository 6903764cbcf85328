"""The header of a made-up store."""

from gguf_profile.config import load_config
from gguf_profile.plan import in_effect, resolve
from gguf_profile.store.info import read_info

MODEL = {"name": "made-up.gguf", "fingerprint": "0" * 64, "tensor_bytes": 256 << 20}


def config_of(**options):
    """As a run records it, with the defaults filled in."""
    given = load_config(**options)
    return in_effect(given, resolve(given))


def info_of(attributes):
    """The method follows from `config`, as it does for a store that records none."""
    if model := attributes.get("model"):
        attributes = attributes | {"model": MODEL | model}
    return read_info({"source": "run"} | attributes, ["hipMemcpyAsync"])
