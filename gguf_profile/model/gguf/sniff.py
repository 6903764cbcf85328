"""Says what a file is, where it is not GGUF."""

import re

SNIFFED_BYTES = 512
_CONVERT = "Convert it with llama.cpp's convert_hf_to_gguf.py, or download a GGUF of the model"
_KINDS = (
    (rb"\Z", "is empty", "Download it again"),
    (rb"G(GU?)?\Z", "is truncated within its first four bytes", "Download it again"),
    (
        rb"lmgg|fmgg|tjgg|algg|ggml|ggmf|ggjt|ggla",
        "is in one of the GGML formats that came before GGUF",
        "Convert it with llama.cpp's convert_llama_ggml_to_gguf.py, or download a GGUF of the model",
    ),
    (rb"version https://\S*(git-lfs|hawser)", "is a Git LFS pointer, not the model", "Run `git lfs pull`"),
    (rb"\S*annex/objects/", "is a git-annex pointer, not the model", "Run `git annex get` on it"),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*(<[!?].*)?<(!doctype\s+html|html|head|body|meta|title|script)",
        "is an HTML page, not the model",
        "Download the file itself: on Hugging Face, its address has /resolve/ where the page's has /blob/",
    ),
    (rb".{4}\0{4}\{\s*\"", "is a safetensors file", _CONVERT),
    (rb"PK\x03\x04", "is a ZIP archive, as PyTorch checkpoints are", f"Unpack it if it holds a GGUF. Else: {_CONVERT}"),
    (rb"\x80[\x02-\x05]", "is a Python pickle, as old PyTorch checkpoints are", _CONVERT),
    (rb"\x1f\x8b|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d|7z\xbc\xaf|.{257}ustar", "is compressed or archived", "Unpack it"),
    (rb"MZqFpD|jartsr|APEDBG", "is a llamafile, a program with a model zipped into it", "Take the GGUF out with unzip"),
    (rb"\0{16}", "begins with zeros, as an unfinished download does", "Let the download end, or start it again"),
    (rb".*application/vnd\.(docker|ollama)", "is an Ollama manifest", "Name the model as ollama:NAME:TAG"),
    (
        rb"[^\x00-\x08\x0e-\x1f]+\Z",
        "is text, such as the message that a server sends in place of a download",
        "Read it, then download the model again",
    ),
)


def what_it_is(start: bytes) -> str:
    """Completes the sentence "FILE …", given the file's first bytes."""
    for pattern, kind, remedy in _KINDS:
        if re.match(pattern, start, re.DOTALL):
            return f"is not a GGUF file: it {kind}. {remedy}."
    return "is not a GGUF file: it does not begin with 'GGUF'. Name a .gguf model; join any .partNofM files with cat."
