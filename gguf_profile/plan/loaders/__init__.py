"""One file for each loader. To add one, write its file and list it here."""

from gguf_profile.plan.advice import Advice
from gguf_profile.plan.loaders import chunked, llama_cpp, llama_cpp_2023, pipelined, pytorch, trace

LOADERS = {module.LOADER.name: module.LOADER for module in (chunked, llama_cpp, llama_cpp_2023, pytorch, pipelined)}
"""By --pattern. A trace's loader is made from the trace."""


def advice_for(name: str | None) -> Advice:
    """By the name in a store. None is the unknown loader of an imported trace."""
    if name is None:
        return trace.IMPORTED_ADVICE
    return LOADERS[name].advice if name in LOADERS else Advice()
