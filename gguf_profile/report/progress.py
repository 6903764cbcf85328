"""Progress on standard error: a bar on a terminal, timestamped lines in a log."""

import contextlib
import sys
import time
from datetime import datetime
from typing import TYPE_CHECKING

from gguf_profile.progress import Progress
from gguf_profile.text import printable
from gguf_profile.units import format_size, three_digits

if TYPE_CHECKING:
    from rich.console import Console

_LOG_EVERY_SECONDS = 10


def stderr_progress() -> Progress:
    if not sys.stderr or not sys.stderr.isatty():
        return _Log()
    # Loading rich would take a twentieth of a second from `prefetch`, so a log does without it.
    from rich.console import Console

    console = Console(stderr=True)
    return _Bar(console) if console.is_interactive else _Log()


def progress_for(progress: Progress | bool) -> Progress:
    return stderr_progress() if progress is True else progress or Progress()


class _Log(Progress):
    def say(self, message: str) -> None:
        now = datetime.now().astimezone().isoformat(timespec="seconds")
        # A log that is closed or full is no reason to lose the measurement.
        with contextlib.suppress(OSError):
            print(f"{now} {printable(message)}", file=sys.stderr, flush=True)

    def begin_pass(self, number: int, total: int, label: str, total_bytes: int) -> None:
        self._name = f"[{number}/{total}] {label}"
        self._total_bytes = total_bytes
        self._begun = self._told = self._moved = time.monotonic()
        self._done_bytes = 0
        self._running = True

    _running = False

    def advance(self, done_bytes: int) -> None:
        if self._running:
            if done_bytes != self._done_bytes:
                self._done_bytes, self._moved = done_bytes, time.monotonic()
            self._show()

    def _show(self) -> None:
        if time.monotonic() - self._told >= _LOG_EVERY_SECONDS:
            self._told = time.monotonic()
            self.say(f"{self._name}: {self._state()}")

    def _state(self) -> str:
        amount = f"{format_size(self._done_bytes)} of {format_size(self._total_bytes)}"
        if not self._done_bytes:
            return amount
        rate = self._done_bytes / (self._moved - self._begun)
        return f"{amount}, {three_digits(rate / 1e9)} GB/s, {(self._total_bytes - self._done_bytes) / rate:.0f} s left"

    def end_pass(self, outcome: str) -> None:
        self._running = False
        self.say(f"{self._name}: {outcome}")


class _Bar(_Log):
    def __init__(self, console: "Console") -> None:
        from rich.live import Live

        self._live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False)

    def say(self, message: str) -> None:
        self._live.stop()
        print(printable(message), file=sys.stderr, flush=True)

    def begin_pass(self, number: int, total: int, label: str, total_bytes: int) -> None:
        super().begin_pass(number, total, label, total_bytes)
        self._show()

    def _show(self) -> None:
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        line = Table.grid(padding=(0, 1))
        line.add_row(Text(self._name), ProgressBar(self._total_bytes, self._done_bytes, 20), Text(self._state()))
        self._live.update(line)
        self._live.start()
        self._live.refresh()
