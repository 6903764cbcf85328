"""A worker's private memory beyond its buffers, sampled through a run."""

import contextlib
import json
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

import gguf_profile
from benchmarks.harness import COMMAND, check, synthetic_model
from gguf_profile.devices.host import WINDOW_BYTES
from tests.support.sparse import write_sparse


def main():
    with tempfile.TemporaryDirectory() as folder:
        sparse = write_sparse(Path(folder, "sparse.gguf"), 100 * 10**9)
        for name, model in (("1 GB", synthetic_model("1GiB")), ("100 GB sparse", sparse)):
            check(f"MiB beyond the buffers, {name}", (_peak(model, folder) - WINDOW_BYTES) / (1 << 20), at_most=100)


def _peak(model, folder):
    """Anonymous memory, counting what the worker still shares with the launcher that forked it."""
    peaks = {}
    command = [*COMMAND, "run", model, "--backend", "host", "--repeats", "1", "--json"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as run:
        while run.poll() is None:
            with contextlib.suppress(psutil.Error):
                for process in psutil.Process(run.pid).children(recursive=True):
                    memory = process.memory_info()
                    peaks[process.pid] = max(peaks.get(process.pid, 0), memory.rss - memory.shared)
            time.sleep(0.02)
        (store,) = json.load(run.stdout)["stores"]
    return peaks[int(gguf_profile.open_run(store).dataset().pid[0])]
