"""What `nsenter --net` and `unshare --uts` do, for a process that is already running."""

import ctypes
import socket
from pathlib import Path

_NETWORK, _HOST_NAME = 0x4000_0000, 0x0400_0000


def enter(namespace, host_name):
    libc = ctypes.CDLL(None, use_errno=True)
    with Path("/run/netns", namespace).open() as network:
        if libc.setns(network.fileno(), _NETWORK) or libc.unshare(_HOST_NAME):
            raise OSError(ctypes.get_errno(), f"cannot enter {namespace}")
    socket.sethostname(host_name)
