"""The header of a made-up store."""

from gguf_profile.store.info import read_info


def info_of(attributes):
    """The method follows from `config`, as it does for a store that records none."""
    return read_info({"source": "run"} | attributes, ["hipMemcpyAsync"])
