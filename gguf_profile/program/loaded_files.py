"""What a command will load, as its words and its environment say. Unknown flags are passed over."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from gguf_profile.errors import ProfileError
from gguf_profile.model import ollama
from gguf_profile.program import hf_cache

# Each setting's flags and variables, in llama.cpp's builds so far.
_MODEL = ("-m", "--model", "LLAMA_ARG_MODEL")
_REPOSITORY = ("-hf", "-hfr", "--hf-repo", "LLAMA_ARG_HF_REPO")
_REPOSITORY_FILE = ("-hff", "--hf-file", "LLAMA_ARG_HF_FILE")
_PROJECTOR = ("-mm", "--mmproj", "LLAMA_ARG_MMPROJ")
_DRAFT = ("-md", "--model-draft", "--spec-draft-model", "LLAMA_ARG_MODEL_DRAFT", "LLAMA_ARG_SPEC_DRAFT_MODEL")
_DRAFT_REPOSITORY = (
    *("-hfd", "-hfrd", "--hf-repo-draft", "--spec-draft-hf"),
    *("LLAMA_ARG_HFD_REPO", "LLAMA_ARG_SPEC_DRAFT_HF_REPO"),
)
_LOAD_MODE = ("-lm", "--load-mode", "LLAMA_ARG_LOAD_MODE")
_SWITCHED_ON = {
    "LLAMA_ARG_DIO": ("-dio", "--direct-io"),
    "LLAMA_ARG_MMPROJ_AUTO": ("--mmproj-auto",),
}  # fmt: skip
_SWITCHED_OFF = {
    "LLAMA_ARG_DIO": ("-ndio", "--no-direct-io"),
    "LLAMA_ARG_MMPROJ_AUTO": ("--no-mmproj", "--no-mmproj-auto"),
}
_ON = ("1", "true", "on", "enabled")
_WRITES = ("-o", "--output", "--output-file", "--outfile")
_FOLDER_FLAGS = ("--model", "--model-path", "--model-id", "--model-dir", "serve")
_SHELLS = ("sh", "ash", "bash", "dash", "zsh")
_SUFFIXES = (".gguf", ".safetensors")


class Command:
    def __init__(self, words: Sequence[str], variables: Mapping[str, str]) -> None:
        self._words = list(_split(words, variables))
        assigned = dict(word.split("=", 1) for word in self._words if re.match(r"[A-Z][A-Z0-9_]*=", word))
        self._variables = {**variables, **assigned}
        # Each word with the one before it. Variables come first, as flags win over them.
        self._pairs = [*self._variables.items(), *_pairs(self._words)]

    @property
    def uses_direct_io(self) -> bool:
        """`llama-bench` may try several modes, of which any other gains."""
        mode = self._last(_LOAD_MODE)
        return mode == "dio" if mode else bool(self._switch("LLAMA_ARG_DIO"))

    def models(self) -> list[str]:
        """References for `weight_files`, in the order in which llama.cpp loads them."""
        model, projector = self._last(_MODEL), self._last(_PROJECTOR)
        if repository := self._last(_REPOSITORY):
            path, folder = self._cached(repository, self._last(_REPOSITORY_FILE))
            model = str(path)
            if not projector and self._switch("LLAMA_ARG_MMPROJ_AUTO") is not False:
                projector = str(hf_cache.projector_for(path, folder) or "")
        draft = self._last(_DRAFT)
        if repository := self._last(_DRAFT_REPOSITORY):
            draft = str(self._cached(repository, draft)[0])
        # To other programs, such as Python, -m names no file.
        named = [name for name in (model, draft, projector) if name.endswith(_SUFFIXES) or os.path.isfile(name)]  # noqa: PTH113
        return list(dict.fromkeys([*named, *self._others()]))

    def _others(self) -> Iterator[str]:
        """Adapters, and the models of other programs."""
        for before, word in _pairs(self._words):
            if before == "run" and any(Path(earlier).name == "ollama" for earlier in self._words):
                yield from [ollama.PREFIX + word] if word and not word.startswith("-") else []
            elif folder := self._safetensors_folder(word, may_be_repository=before in _FOLDER_FLAGS):
                yield str(folder)
            elif before not in (*_WRITES, *_MODEL, *_PROJECTOR, *_DRAFT, *_REPOSITORY_FILE):
                names = [re.sub(r":[\d.-]+$", "", name) for name in word.split(",")]
                yield from (name for name in names if name.endswith(_SUFFIXES) and os.path.isfile(name))  # noqa: PTH113

    def _safetensors_folder(self, word: str, may_be_repository: bool) -> Path | None:
        folder = Path(word) if os.path.isdir(word) else None  # noqa: PTH112 (Path's raises on a long word)
        if not folder and may_be_repository:
            folder = hf_cache.snapshot(word, self._variables)
        return folder if folder and any(folder.glob("*.safetensors")) else None

    def _cached(self, repository: str, file: str) -> tuple[Path, Path]:
        name, _, tag = repository.partition(":")
        if folder := hf_cache.snapshot(name, self._variables):
            path = folder / file if file else hf_cache.model_in(folder, tag)
            if path and path.exists():
                return path, folder
        raise ProfileError(f"{repository} is not in the Hugging Face cache yet.")

    def _last(self, names: Sequence[str]) -> str:
        return next((value for name, value in reversed(self._pairs) if name in names), "")

    def _switch(self, variable: str) -> bool | None:
        state = None
        for name, value in self._pairs:
            if name == variable:
                state = value.lower() in _ON
            elif name in _SWITCHED_ON[variable]:
                state = value != "0"
            elif name in (*_SWITCHED_OFF[variable], variable.replace("_ARG_", "_ARG_NO_")):
                state = False
        return state


def _split(words: Sequence[str], variables: Mapping[str, str]) -> Iterator[str]:
    """With a shell's script as words, and its variables filled in. Nothing in it is run."""
    in_shell = False
    for before, word in zip(["", *words], words, strict=False):
        if in_shell and re.fullmatch(r"-[a-z]*c", before):
            script = shlex.shlex(word.replace("\\\n", " "), posix=True, punctuation_chars=True)
            script.whitespace_split = True
            try:
                for part in script:
                    yield os.path.expanduser(re.sub(r"\$\{?(\w+)\}?", lambda m: variables.get(m[1], m[0]), part))  # noqa: PTH111
            except ValueError:
                continue
        else:
            in_shell |= Path(word).name in _SHELLS
            yield word


def _pairs(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """`--flag=value` counts as two words, and llama.cpp takes _ in a flag for -."""
    before = ""
    for word in [*words, ""]:
        for part in word.split("=", 1) if re.match(r"--[\w-]+=|[a-z_]+=", word) else [word]:
            yield before, part
            before = part.replace("_", "-") if part.startswith("--") else part
