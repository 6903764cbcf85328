"""Pass times while a real browser follows the live page, against those while its tab is hidden and asks for nothing.

The sides alternate within one run, since whole runs differ from each other by more than the target.
"""

import os
import re
import tempfile
from pathlib import Path

import numpy as np
import psutil

import gguf_profile
from benchmarks.harness import Estimate, check, ratio, synthetic_model
from gguf_profile.progress import Progress
from tests.support.browser import chromium

ROUNDS = int(os.environ.get("BENCH_ROUNDS", 30))
DEVICES = [int(count) for count in os.environ.get("BENCH_DEVICES", "1,2").split(",")]
WATCHED = np.array([True, True, False, False, False, False, True, True])
"""The passes of a round. Each side is their mean, since a median would pass over those that a refresh fell in."""
_HIDE = "Object.defineProperty(document, 'hidden', {value: arguments[0], configurable: true})"
_REFRESHES = "return performance.getEntriesByType('resource').filter(entry => entry.name.endsWith('-now')).length"


class Watcher(Progress):
    def __init__(self, browser):
        self.browser, self.cpu_seconds = browser, []

    def say(self, message):
        if link := re.match(r"Dashboard: (\S+)", message):
            self.browser.driver.get(link[1])
            self.processes = psutil.Process(self.browser.driver.service.process.pid).children(recursive=True)

    def begin_pass(self, number, total, label, total_bytes):
        self.browser.run(_HIDE, not WATCHED[(number - 1) % len(WATCHED)] or number == total)
        self.cpu_seconds.append(sum(sum(one.cpu_times()[:2]) for one in self.processes if one.is_running()))


def main():
    model = synthetic_model("2GiB")
    options = {"backend": "host", "cache": "warm", "repeats": ROUNDS * len(WATCHED) + 1, "ceilings": False}
    for devices in DEVICES:
        with tempfile.TemporaryDirectory() as folder, chromium(logs=False) as browser:
            watcher = Watcher(browser)
            run = gguf_profile.profile(model, devices, output=Path(folder, "a.zarr"), progress=watcher, **options)
            times = np.reshape([one.seconds for one in run.summary.passes[:-1]], (ROUNDS, -1))
            refreshes = browser.run(_REFRESHES)
        cpu = np.diff(watcher.cpu_seconds).reshape(ROUNDS, -1)
        watched, hidden = times[:, WATCHED].mean(axis=1), times[:, ~WATCHED].mean(axis=1)
        where = f"{devices} of {len(os.sched_getaffinity(0))} cores loading"
        check(f"{where}, seconds a pass", Estimate.of(hidden))
        check(f"{where}, refreshes", refreshes, at_least=ROUNDS / 2)
        check(f"{where}, browser CPU ms a refresh", 1e3 * (cpu[:, WATCHED].sum() - cpu[:, ~WATCHED].sum()) / refreshes)
        check(f"{where}, watched over hidden", ratio(watched, hidden), at_least=0.98, at_most=1.02)
