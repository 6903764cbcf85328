"""`report --html` at 1,024 devices × 4 passes × 8,000 operations: its size, and the time to write and to open it."""

import shutil

import numpy as np

from benchmarks.harness import COMMAND, SCRATCH, Estimate, check, output_of, peak_mib, seconds
from gguf_profile.ops import Kind
from tests.support.browser import chromium
from tests.support.scripted import in_turn, scripted

OPERATIONS = 8000


def main():
    """Sizes and times are random, with many stalls, so that every bar is used and little compresses."""
    random = np.random.default_rng(0)
    tensors = {f"blk.{index // 16}.role_{index % 16}.weight": "Q4_K" for index in range(OPERATIONS // 4)}
    kinds = np.resize([Kind.ALLOC, Kind.READ, Kind.COPY, Kind.COPY], OPERATIONS)

    def ops(*_):
        sizes = np.rint(2 ** random.uniform(10, 25, OPERATIONS))
        times = np.rint((5000 + sizes / 20) * random.lognormal(0, 1, OPERATIONS))
        return in_turn(times, 500, kind=kinds, bytes=sizes, tensor=np.arange(OPERATIONS) // 4)

    store, page = SCRATCH / "rough.zarr", SCRATCH / "rough.html"
    shutil.rmtree(store, ignore_errors=True)
    scripted(store, ops, 1024, ("cold", "warm", "warm", "warm"), tensors)
    command = [*COMMAND, "report", store, "--html", page]
    check("MiB of memory to write", peak_mib(*command))
    check("seconds to write", Estimate.of(seconds(lambda: output_of(*command)) for _ in range(3)))
    check("MB", page.stat().st_size / 1e6, at_most=5)
    with chromium(logs=False) as browser:

        def look():
            browser.driver.get(page.as_uri())
            browser.wait_for_plots()

        check("seconds until every plot is drawn", Estimate.of(seconds(look) for _ in range(3)))
    shutil.rmtree(store)
