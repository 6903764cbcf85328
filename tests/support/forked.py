"""Runs the command's real entry point in a process of its own, forked from one that has loaded the packages.

Loading them is nearly half of a short run.
"""

import multiprocessing
import os
import signal
import subprocess
import sys

_COMMANDS = {"run", "tune", "report", "compare", "plan", "inspect", "synth", "devices", "import", "export"}
_READ_AFTER_LOADING = ("GGUF_PROFILE_", "STANDIN_", "ROCM_PATH", "HIP_", "CUDA_", "GPU_", "HSA_", "HF_", "COLUMNS")
_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["tests.support.preloaded"])


def can_run(arguments, env):
    """Not with a variable that Python or a package may read as it loads."""
    return bool(_COMMANDS.intersection(arguments[:1])) and all(name.startswith(_READ_AFTER_LOADING) for name in env)


class Forked:
    """The part of `subprocess.Popen` that the tests use. The new process first calls `enter`, if there is one."""

    def __init__(self, arguments, folder, variables, out, err, enter):
        self._arguments = arguments
        self._process = _SERVER.Process(target=_main, args=(arguments, folder, variables, out, err, enter))
        self._process.start()
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self._arguments, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _main(arguments, folder, variables, out, err, enter):
    from gguf_profile.cli import main
    from tests.support import forked_launcher

    forked_launcher.install()
    if enter:
        enter()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    for number, path in enumerate((os.devnull, out, err)):
        opened = os.open(path, os.O_WRONLY if number else os.O_RDONLY)
        os.dup2(opened, number)
        os.close(opened)
    sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
    sys.stderr = open(2, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    sys.argv = ["gguf-profile", *arguments]
    main()
