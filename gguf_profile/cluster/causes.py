"""Why a worker died or hangs, as far as its node can tell. Each cause completes "device 0: …"."""

import contextlib
import os
import re
import signal
import tempfile
from pathlib import Path
from typing import NamedTuple

from gguf_profile.errors import ProfileError
from gguf_profile.model import fingerprint, read_model

TOPIC = "gguf-profile-causes"
"""The event topic on which a launcher gives a worker's (address, died, cause). A cause of None is soon followed."""
REPEAT_SECONDS = 5
"""How often it says again that a read still hangs."""
_RECHECK_SECONDS = 3

# The kernel functions in which a thread sleeps until a file's page, or a filesystem's server, arrives.
_STORAGE_WAITS = re.compile(
    r"folio|page_bit|lock_page|filemap|io_schedule|blk_|bio_wait|_dio_|fuse|request_wait_answer|nfs|rpc_wait"
    r"|ceph|cifs|ptlrpc|cl_sync_io"
)


class StorageWait(NamedTuple):
    thread: str
    sleeps: str
    """How often the thread has slept. While this stays the same, it is the same wait."""
    function: str
    file: str | None
    """Known for a read call, and not for a page fault."""


def storage_waits(pid: int) -> set[StorageWait]:
    """Reads nothing that needs the process's memory map, whose lock a fault that hangs may hold."""
    found = set()
    with contextlib.suppress(OSError):
        for task in Path(f"/proc/{pid}/task").iterdir():
            with contextlib.suppress(OSError):
                if _STORAGE_WAITS.search(function := (task / "wchan").read_text()):
                    sleeps = (task / "status").read_text().partition("\nvoluntary_ctxt_switches:")[2].split()[:1]
                    found.add(StorageWait(task.name, "".join(sleeps), function, _file_of_call(task)))
    return found


def _file_of_call(task: Path) -> str | None:
    with contextlib.suppress(OSError, ValueError):
        number, first_argument = (task / "syscall").read_text().split()[:2]
        # A fault is call -1, and the first argument of mmap is an address, usually 0.
        if number != "-1" and (descriptor := int(first_argument, 16)) > 2:
            return str((task / "fd" / str(descriptor)).readlink())
    return None


def hung_read(waits: set[StorageWait], model: str | None) -> str:
    wait = min(waits, key=lambda wait: wait.file is None)
    return (
        f"a read of {wait.file or model or 'a file'} hangs, in the kernel's {wait.function}. Check its storage, or "
        "raise --stall-timeout"
    )


def note_model(model: str | None) -> None:
    """In one of our own workers, for its launcher, whose temporary folder it shares."""
    with contextlib.suppress(OSError):
        _note(os.getpid()).write_bytes(os.fsencode(model or ""))


def noted_model(pid: int) -> str | None:
    try:
        return os.fsdecode(_note(pid).read_bytes()) or None
    except OSError:
        return None


def _note(pid: int) -> Path:
    return Path(tempfile.gettempdir(), f"{pid}.model")


def death(status: int, model: str | None) -> str:
    """`status` is negative for a signal."""
    if status == 0:
        return "its worker lost its connection to the scheduler, and ended. Check the node's network"
    if status > 0:
        return f"its worker died, with exit status {status}. Set GGUF_PROFILE_DEBUG=1 there to see why"
    if status == -signal.SIGKILL:
        return "its worker died of SIGKILL, as from the OOM killer. Look in dmesg there"
    if status == -signal.SIGBUS and model:
        return f"its worker died of SIGBUS, which is how a mapped file fails. {_what_is_wrong(model)}"
    return f"its worker died of signal {-status} ({signal.strsignal(-status)}). Look in dmesg there for a fault"


def _what_is_wrong(model: str) -> str:
    """The signal carries no reason, so the files are read again with calls that give one."""
    try:
        fingerprint(read_model(model, stall_seconds=_RECHECK_SECONDS), stall_seconds=_RECHECK_SECONDS)
    except ProfileError as error:
        return str(error)
    return (
        f"Part of {model} could not be read, or the file was rewritten during the run. Look in dmesg there; "
        "--source buffered names the byte and the error"
    )


def lost(model: str | None) -> str:
    """For a worker of which its node has said nothing."""
    mapped = f", or SIGBUS from a failed read of {model}" if model else ""
    return f"its worker died or lost its connection. Look in its log and dmesg there for an OOM kill, a fault{mapped}"
