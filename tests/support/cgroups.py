"""A cgroup below this process's own, in either version. It takes root."""

import contextlib
import os
from pathlib import Path

from tests.support.commands import wait_until


@contextlib.contextmanager
def limited(controller, version_1, version_2):
    """Gives a command prefix that runs it in the cgroup. Each version's setting is a name and a value."""
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    parent = f"/sys/fs/cgroup/{controller}{own[controller]}" if controller in own else f"/sys/fs/cgroup{own['']}"
    folder = Path(parent, f"gguf-profile-test-{os.getpid()}")
    name, value = version_1 if controller in own else version_2
    folder.mkdir()
    try:
        (folder / name).write_text(str(value))
        yield ["sh", "-c", f'echo $$ > {folder}/cgroup.procs && exec "$@"', "sh"]
    finally:
        wait_until(lambda: not (folder / "cgroup.procs").read_text(), 10)
        folder.rmdir()


def memory_limited(size):
    return limited("memory", ("memory.limit_in_bytes", size), ("memory.max", size))
