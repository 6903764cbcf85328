"""`profile`, the API behind `gguf-profile run`. Dask and Zarr load only once a run needs them."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gguf_profile.config import Config, load_config
from gguf_profile.errors import ProfileError, UsageError
from gguf_profile.model import model_reference, read_model
from gguf_profile.output import Output
from gguf_profile.progress import Progress
from gguf_profile.signals import Interrupt, deferred_signals
from gguf_profile.tasks import connect
from gguf_profile.tasks.local import DASHBOARD

if TYPE_CHECKING:
    from distributed import Client

    from gguf_profile.run import Run

PathLike = str | os.PathLike[str]


class IncompleteRun(ProfileError):
    """A run that failed after it had begun. `run` holds what was measured."""

    def __init__(self, message: str, run: "Run") -> None:
        super().__init__(message)
        self.run = run


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM. `run` holds what was measured, if anything was."""

    def __init__(self, message: str, run: "Run | None") -> None:
        super().__init__(message)
        self.run = run


def profile(model: PathLike, devices: int | None = None, client: "Client | None" = None, **options: Any) -> "Run":
    """Replay the load of `model`, store the timings, and return the run. `profiling` lists the options."""
    with profiling(model, devices=devices, client=client, **options) as run:
        return run


@contextlib.contextmanager
def profiling(
    model: PathLike,
    *,
    output: PathLike | None = None,
    overwrite: bool = False,
    config: PathLike | None = None,
    client: "Client | None" = None,
    cluster: PathLike | None = None,
    scheduler: str | None = None,
    dashboard: str = DASHBOARD,
    progress: Progress | bool = False,
    **options: Any,
) -> Iterator["Run"]:
    """Like `profile`, but the cluster and its dashboard stay up until the block ends.

    `options` are those of `gguf-profile run`, with underscores, and override the TOML file `config`. With no
    `client`, `cluster` or `scheduler`, a local cluster is started.
    """
    settings = load_config(config, **options)
    if sum(way is not None for way in (client, cluster, scheduler)) > 1:
        raise UsageError("Name one cluster: --cluster, --scheduler or a client.")
    local = client is None and cluster is None and scheduler is None
    reference = model_reference(model)
    # On a cluster, only the nodes need the model.
    if local:
        read_model(reference)
    place = Output.choose(output, overwrite, Path(reference))
    teller = _teller(progress)
    with contextlib.ExitStack() as stack:
        with _interruptible() as interrupt:
            if client is None:
                client = stack.enter_context(_connected(settings, cluster, scheduler, dashboard, teller, interrupt))
            from gguf_profile.run import open_run
            from gguf_profile.tasks.job import run_job

            stored, error = run_job(client, reference, settings, place, teller, interrupt)
        run = open_run(stored)
        if error:
            message = f"{error} What was measured is in {stored}."
            raise Interrupted(message, run) if interrupt.name else IncompleteRun(message, run)
        if interrupt.name:
            raise Interrupted(f"Interrupted by {interrupt.name}. The run had finished, and is in {stored}.", run)
        yield run


@contextlib.contextmanager
def _interruptible() -> Iterator[Interrupt]:
    with deferred_signals() as interrupt:
        try:
            yield interrupt
        except ProfileError as error:
            if interrupt.name:
                raise Interrupted(str(error), None) from None
            raise


def _connected(
    config: Config,
    cluster: PathLike | None,
    scheduler: str | None,
    dashboard: str,
    progress: Progress,
    interrupt: Interrupt,
) -> contextlib.AbstractContextManager["Client"]:
    if cluster is not None:
        return connect.cluster_client(cluster, config, progress, interrupt)
    if scheduler is not None:
        return connect.scheduler_client(scheduler, config, progress)
    if config.nodes or config.exclude:
        raise UsageError("--nodes and --exclude choose among a cluster's nodes. Add --cluster or --scheduler.")
    return connect.local_client(config, dashboard, progress, interrupt)


def _teller(progress: Progress | bool) -> Progress:
    if progress is True:
        from gguf_profile.report.progress import stderr_progress

        return stderr_progress()
    return progress or Progress()
