"""Made-up traces, imported."""

from gguf_profile.api.tracing import import_trace
from tests.support import traces

SIZES = [4096 * (index + 100) for index in range(20)]
CALLS = traces.llama_session(SIZES, steps=2)


def imported(folder, *contents, **options):
    paths = [folder / f"trace{index}" for index in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return import_trace(*paths, output=folder / "run.zarr", overwrite=True, **options)


def functions(run):
    return {(row.phase, row.function, row.kind): row for row in run.summary.functions}


def uploads(run, phase="load"):
    (row,) = (row for row in run.summary.functions if (row.phase, row.kind) == (phase, "copy"))
    return row
