"""The process that forks a scheduler, workers or both, and outlives them.

Importing Dask once and forking is what makes eight workers start quickly. This process never calls a GPU
runtime and has one thread, so forking is safe. It reads a `Launch` as one line of JSON on standard input,
answers with one line, and ends everything when that pipe closes, however its owner died.
"""

import asyncio
import contextlib
import ctypes
import functools
import gc
import io
import json
import logging
import os
import select
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from typing import Any

import dask
from distributed import Scheduler, Security, Worker, WorkerPlugin
from distributed.versions import get_versions

from gguf_profile.agent import probes  # noqa: F401  (probes: loaded once here, not in every worker)
from gguf_profile.agent.messages import NODES_TOPIC
from gguf_profile.cluster import scheduler_side
from gguf_profile.cluster.launch import Keys, Launch, as_message, checked
from gguf_profile.cluster.worker_side import DISMISSED, NODE_VARIABLE, dismiss
from gguf_profile.dashboard import page
from gguf_profile.devices import open_backend
from gguf_profile.devices.choice import offered_devices
from gguf_profile.errors import ProfileError

_SETTINGS = {
    # Each of these wakes a thread that takes the GIL from the timed loop.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "5s",
    "distributed.admin.tick.cycle": "5s",
    "distributed.admin.system-monitor.interval": "5s",
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.diagnostics.nvml": False,
    "distributed.scheduler.allowed-failures": 0,
    "distributed.scheduler.work-stealing": False,
    "distributed.scheduler.active-memory-manager.start": False,
    "distributed.scheduler.idle-timeout": None,
    "distributed.worker.http.routes": [],
}
_PR_SET_PDEATHSIG = 1
_REAP_SECONDS = 5

Tell = Callable[[dict[str, Any]], None]


class _Family:
    def __init__(self) -> None:
        self.children: dict[int, Callable[[Tell], None]] = {}

    def fork(self, body: Callable[[Tell], None]) -> Callable[..., dict[str, Any]]:
        """Returns a function that waits for the child's one message."""
        reading, writing = os.pipe()
        parent = os.getpid()
        if pid := os.fork():
            self.children[pid] = body
            os.close(writing)
            return functools.partial(_listen, reading)

        def tell(message: dict[str, Any]) -> None:
            with contextlib.suppress(OSError):
                os.write(writing, json.dumps(message).encode() + b"\n")

        try:
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            if os.getppid() == parent:
                body(tell)
        except Exception as error:
            cause = error.__cause__ or error
            tell(as_message(error) if isinstance(error, ProfileError) else {"error": f"Dask did not start: {cause}"})
        finally:
            os._exit(0)

    def ended(self) -> list[tuple[Callable[[Tell], None], int]]:
        """The children that have ended since the last call, with their exit statuses."""
        waits = [os.waitpid(pid, os.WNOHANG) for pid in self.children]
        return [(self.children.pop(pid), os.waitstatus_to_exitcode(status)) for pid, status in waits if pid]

    def end(self, number: int = signal.SIGKILL) -> None:
        """SIGKILL by default: a copy that hangs may ignore SIGTERM, and a worker holds nothing worth saving."""
        for pid in self.children:
            os.kill(pid, number)
        deadline = time.monotonic() + _REAP_SECONDS
        while self.children and time.monotonic() < deadline:
            time.sleep(0.002)
            self.ended()


def _listen(descriptor: int, seconds: float | None = None) -> dict[str, Any]:
    with os.fdopen(descriptor) as pipe:
        readable = select.select([pipe, sys.stdin], [], [], seconds)[0]
        if sys.stdin in readable:
            raise SystemExit
        if not readable:
            raise ProfileError(
                f"The GPU runtime made no progress for {seconds:g} s as it started. Look in dmesg for a GPU fault, "
                "or raise --stall-timeout."
            )
        message: dict[str, Any] = json.loads(pipe.readline() or '{"error": "A process died while starting."}')
    return checked(message)


async def _schedule(launch: Launch, security: Security, tell: Tell) -> None:
    async with Scheduler(
        host=launch.host,
        port=launch.port,
        protocol="tls",
        security=security,
        dashboard=False,
        dashboard_address=launch.dashboard,
    ) as scheduler:
        page.serve(scheduler)
        host, port = scheduler.http_server.address, scheduler.http_server.port
        host = f"[{host}]" if ":" in host else host
        stopping = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, stopping.set)
        tell({"address": scheduler.address, "dashboard": f"http://{host}:{port}/{page.PAGE}"})
        await asyncio.wait(
            map(asyncio.create_task, (stopping.wait(), scheduler.finished())), return_when="FIRST_COMPLETED"
        )
        await scheduler_side.call_all(list(scheduler.workers), dismiss, (), scheduler)
        os._exit(0)


class _ExitOnClose(WorkerPlugin):
    """A worker that has lost its scheduler would otherwise wait for its task, which may never end."""

    def teardown(self, worker: Worker) -> None:
        os._exit(0)


async def _work(launch: Launch, address: str, security: Security, count: int, tell: Tell) -> None:
    try:
        worker = await Worker(
            address,
            host=launch.host,
            protocol="tls",
            security=security,
            name=f"{launch.node}-{os.getpid()}",
            nthreads=1,
            # Mapped pages of the model would count against a limit.
            memory_limit=0,
            dashboard_address="127.0.0.1:0",
            death_timeout=launch.connect_seconds,
        )
    except (TimeoutError, RuntimeError) as error:
        cause = f"no answer for {launch.connect_seconds:g} s" if isinstance(error, TimeoutError) else error.__cause__
        raise ProfileError(
            f"Cannot join the scheduler at {address} from {launch.host}: {cause}. "
            "Check that it is running, and that this node has its folder."
        ) from None
    await worker.plugin_add(_ExitOnClose())
    worker.log_event(NODES_TOPIC, [launch.node, count])
    tell({})
    await worker.finished()


def _serve(launch: Launch, family: _Family, answer: Tell) -> None:
    temporary = Security.temporary() if launch.keys is None else None
    keys = Keys(temporary.tls_ca_file, temporary.tls_worker_key) if temporary else Keys(*launch.keys or ())
    security = keys.security()
    where: dict[str, Any] = {"address": launch.scheduler}

    def schedule(tell: Tell) -> None:
        asyncio.run(_schedule(launch, security, tell))

    def probe(tell: Tell) -> None:
        backend = open_backend(launch.backend)
        offered = offered_devices(backend.name, backend.devices(), launch.devices, launch.device_ids)
        tell({"backend": backend.name, "workers": len(offered)})

    def work(tell: Tell) -> None:
        asyncio.run(_work(launch, where["address"], security, where["workers"], tell))

    get_versions()
    # It was off while the packages loaded. Frozen, their objects stay in pages that the children share.
    gc.freeze()
    gc.enable()
    scheduled = None if launch.scheduler else family.fork(schedule)
    if launch.node:
        where |= family.fork(probe)(launch.stall_seconds)
    if scheduled:
        where |= scheduled()
    for started in [family.fork(work) for _ in range(where.get("workers", 0))]:
        started()
    answer(where | {"keys": keys})

    while not select.select([sys.stdin], [], [], 0.5)[0]:
        for body, status in family.ended():
            if body is schedule:
                return
            if status == DISMISSED:
                answer({})
                return
            if body is work and launch.scheduler:
                # A standing node replaces a worker that it loses, for as long as the scheduler can be found.
                family.fork(work)()
    if not launch.node:
        family.end(signal.SIGUSR1)


def main() -> None:
    pipe = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def answer(message: dict[str, Any]) -> None:
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(message), file=pipe, flush=True)

    # Unbuffered, or the word to stop could be read along with it and never seen.
    launch = Launch(**json.loads(io.FileIO(0, closefd=False).readline()))
    os.environ[NODE_VARIABLE] = launch.node or ""
    if not os.environ.get("GGUF_PROFILE_DEBUG"):
        logging.disable()
        warnings.simplefilter("ignore")
    # The owner decides when to stop, even where a batch system signals every process of the job.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    family = _Family()
    try:
        with contextlib.ExitStack() as stack:
            tempfile.tempdir = stack.enter_context(tempfile.TemporaryDirectory(prefix="gguf-profile-"))
            stack.callback(family.end)
            dask.config.set(_SETTINGS | {"temporary-directory": tempfile.tempdir})
            _serve(launch, family, answer)
    except ProfileError as error:
        answer(as_message(error))
    except OSError as error:
        answer({"error": f"Dask did not start: {error}. Check TMPDIR's free space, and the process limits."})
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)
