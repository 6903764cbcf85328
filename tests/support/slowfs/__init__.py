"""Builds and mounts slowfs.c, a model of storage whose speed is known. That file lists its settings."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.support.commands import wait_until


class Profile(NamedTuple):
    latency_us: int
    mb_per_s: int
    seek_us: int = 0


PROFILES = {"nas": Profile(1000, 1100), "bucket": Profile(20_000, 1100), "disk": Profile(100, 200, 8000)}
"""A file server on 10 Gb Ethernet, mounted object storage, and one spinning disk."""


def unavailable():
    """Why it cannot be mounted here, or None."""
    if not shutil.which("pkg-config") or subprocess.run(["pkg-config", "--exists", "fuse3"], check=False).returncode:
        return "needs pkg-config and libfuse3-dev"
    if not shutil.which("fusermount3") or not os.access("/dev/fuse", os.R_OK | os.W_OK):
        return "needs fuse3 and /dev/fuse"
    return None


def build(folder):
    flags = subprocess.check_output(["pkg-config", "--cflags", "--libs", "fuse3"], text=True).split()
    source, program = Path(__file__).with_name("slowfs.c"), folder / "slowfs"
    subprocess.run([os.environ.get("CC", "cc"), "-O2", source, *flags, "-o", program], check=True)
    return program


@contextlib.contextmanager
def mounted(program, source, profile, **settings):
    """Gives the folder at which `source` shows. `profile` is a name or a `Profile`."""
    numbers = map(str, PROFILES.get(profile, profile))
    env = os.environ | {f"SLOWFS_{name.upper()}": str(value) for name, value in settings.items()}
    mount = Path(tempfile.mkdtemp(prefix="slowfs-"))
    with subprocess.Popen([program, source, mount, *numbers], env=env) as server:
        try:
            wait_until(lambda: mount.is_mount() or server.poll() is not None, 10)
            assert mount.is_mount(), "slowfs did not mount"
            yield mount
        finally:
            # Killed, since it would wait for a read that hangs.
            server.kill()
            server.wait()
            subprocess.run(["fusermount3", "-uzq", mount], check=False)
            mount.rmdir()


def served(mount):
    """The requests and bytes that it has served so far."""
    requests, size = map(int, (mount / ".served").read_text().split())
    return requests, size
