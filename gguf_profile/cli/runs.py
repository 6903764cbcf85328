"""Commands that make and read stores: run, report and compare."""

import contextlib
import signal
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

import gguf_profile
from gguf_profile.api import tuning
from gguf_profile.api.profiling import IncompleteRun, Interrupted, profiling
from gguf_profile.cli.common import (
    F,
    StderrProgress,
    config_option,
    config_options,
    dashboard_option,
    json_option,
    show,
    width,
)
from gguf_profile.errors import ProfileError
from gguf_profile.marks import marks_in_passing
from gguf_profile.text import printable

if TYPE_CHECKING:
    from gguf_profile.api.stored_run import Run

_GATE_STATUS = {None: 0, "passed": 0, "tripped": 3, "undecided": 4}


def _show_run(stored: "Run", as_json: bool, everything: bool = False) -> None:
    from gguf_profile.report.terminal import render

    show(as_json, lambda: stored.summary, lambda: render(stored.summary, width(), everything))


def _job_options(command: F) -> F:
    for option in (
        dashboard_option,
        click.option("--scheduler", metavar="ADDRESS", help="Run on a Dask cluster that you already have."),
        click.option("--cluster", metavar="DIR", help="Run on the cluster that `cluster start DIR` began."),
        click.option("--overwrite", is_flag=True, help="Replace a store at -o, once this run has succeeded."),
        click.option("-o", "--output", metavar="RUN.zarr", help="The store. Default: a new name in this folder."),
    ):
        command = option(command)
    return command


@contextlib.contextmanager
def _showing_what_was_measured(as_json: bool) -> Iterator[None]:
    try:
        yield
    except (IncompleteRun, Interrupted) as stopped:
        if stopped.run:
            _show_run(stopped.run, as_json)
        raise ProfileError(str(stopped)) from None


def _say_done(stderr: StderrProgress, stored: "Run") -> None:
    stderr.progress.say(f"Done{marks_in_passing(stored.summary)}. Stored in {stored.path}")


@click.command()
@click.argument("model", required=False)
@click.option("--like", metavar="TRACE.zarr", help="Replay an imported trace: from MODEL, or else from generated data.")
@_job_options
@config_option
@config_options()
@click.option("--hold", is_flag=True, help="Keep the dashboard up after the run, until Ctrl-C.")
@json_option
@click.pass_obj
def run(stderr: StderrProgress, /, model: str | None, as_json: bool, hold: bool, **options: Any) -> None:
    """Replay a model's load, store the timings and report them."""
    with (
        _showing_what_was_measured(as_json),
        profiling(model, progress=stderr.progress, hold=hold, **options) as stored,
    ):
        _show_run(stored, as_json)
        if hold:
            with contextlib.suppress(KeyboardInterrupt):
                stderr.progress.say("The dashboard stays up until Ctrl-C.")
                while True:
                    signal.pause()
    _say_done(stderr, stored)


@click.command()
@click.argument("model")
@click.option("--budget", default="60s", show_default=True, metavar="TIME", help="The command ends within this time.")
@_job_options
@config_options(tuning.OPTIONS)
@json_option
@click.pass_obj
def tune(stderr: StderrProgress, /, model: str, as_json: bool, **options: Any) -> None:
    """Find the fastest way to load a model, and llama.cpp's best flags, by measuring.

    It writes RUN.cold.toml and RUN.warm.toml, for `run --config`, beside the store.
    """
    with _showing_what_was_measured(as_json):
        stored = tuning.tune(model, progress=stderr.progress, spent_seconds=time.process_time(), **options)
    _show_run(stored, as_json)
    _say_done(stderr, stored)


@click.command()
@click.argument("stores", metavar="RUN.zarr...", nargs=-1, required=True)
@click.option("--all", "everything", is_flag=True, help="Show every finding and kind of call, past one screen.")
@click.option("--by", metavar="layer|role|type", help="Show bytes and time by layer, tensor role or quantization type.")
@click.option("--html", metavar="FILE.html", help="Also write the report, with plots, as one file that works offline.")
@json_option
def report(stores: tuple[str, ...], everything: bool, by: str | None, html: str | None, as_json: bool) -> int:
    """Report a stored run, or several as one. Exits 1 if any is incomplete."""
    stored = gguf_profile.open_run(*stores)
    breakdowns = None if by is None else stored.breakdown(by)
    written = None if html is None else stored.write_html(html)
    if breakdowns is None:
        _show_run(stored, as_json, everything)
    else:
        from gguf_profile.report.breakdowns import as_object, render

        summary = stored.summary
        show(as_json, lambda: as_object(summary, breakdowns), lambda: render(summary, breakdowns, width()))
    if written:
        click.echo(f"Wrote {printable(written)}", err=True)
    return 0 if stored.complete else 1


@click.command()
@click.argument("base", metavar="BASE.zarr")
@click.argument("new", metavar="NEW.zarr")
@click.option(
    "--max-slowdown",
    metavar="10%",
    help="Exit 3 if NEW is slower by more, and 4 if it cannot tell or the loads differ.",
)
@json_option
def compare(base: str, new: str, max_slowdown: str | None, as_json: bool) -> int:
    """Show how two runs differ, with confidence intervals."""
    from gguf_profile.report.comparison import render

    comparison = gguf_profile.compare(base, new, max_slowdown)
    show(as_json, lambda: comparison, lambda: render(comparison, width()))
    for side in (comparison.base, comparison.new):
        if not side.complete:
            raise ProfileError(f"{side.store} is incomplete, so only its whole passes were compared. Run it again.")
    return _GATE_STATUS[comparison.gate]


COMMANDS = (run, tune, report, compare)
