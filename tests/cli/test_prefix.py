"""`prefetch -- COMMAND` is safe before any command."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

import gguf_profile
from gguf_profile.units import MIB
from tests.support import slowfs
from tests.support.commands import COMMAND, ROOT, wait_until

PREFETCH = [*COMMAND, "prefetch"]
SELF_PORTRAIT = r"""
while read -r line; do case $line in SigBlk* | SigIgn*) echo "$line" ;; esac; done < /proc/$$/status
ls /proc/$$/fd; tr '\0' ' ' < /proc/$$/environ; cat; exit 7
"""


def run(*words, **more):
    return subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=60, check=False, **more)


def readers(path):
    """Of a model, which only `path` names."""
    found = psutil.process_iter(["cmdline"])
    return [one for one in found if (words := one.info["cmdline"] or [])[:4] == PREFETCH and str(path) in words]


@pytest.mark.parametrize("setup", ["true", "trap '' INT TERM HUP; exec 5</dev/null 2>&-"])
def test_the_command_is_as_it_would_be_without(model, setup):
    """In the C locale, Python changes its own environment."""
    shell, env = ["sh", "-c", f'{setup}; exec "$@"', "sh"], {"PATH": os.environ["PATH"], "PYTHONPATH": str(ROOT)}
    plain, prefixed = (
        run(*shell, *prefix, "sh", "-c", SELF_PORTRAIT, env=env, input="typed")
        for prefix in ([], [*PREFETCH, model.path, "--"])
    )
    assert (prefixed.returncode, prefixed.stdout, prefixed.stderr) == (7, plain.stdout, "")
    assert plain.stdout.endswith("typed")


def test_it_keeps_the_process_and_nothing_outlives_it_though_storage_hangs(model, slow_storage):
    path = slow_storage(model.path, hang_from=MIB)
    command = [*PREFETCH, path, "--", "sh", "-c", "echo $$; exec sleep 60 >&-"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            # This ends only if the reader has let go of the pipe too.
            assert int(process.stdout.read()) == process.pid
            wait_until(lambda: slowfs.served(path.parent)[1] >= MIB // 2)
            assert len(readers(path)) == 1
            assert psutil.Process(process.pid).children() == []
        finally:
            process.terminate()
        assert process.wait() == -signal.SIGTERM
    wait_until(lambda: not readers(path), 10)


def test_the_command_starts_before_anything_heavy_is_loaded(model):
    script = f"""
import os, sys
sys.addaudithook(lambda event, _: event == "os.exec" and print(*sys.modules, flush=True))
sys.argv = ["gguf-profile", "prefetch", {str(model.path)!r}, "--", "true"]
import gguf_profile.__main__
"""
    loaded = set(run(sys.executable, "-c", script).stdout.split())
    assert "gguf_profile.cli" in loaded
    assert loaded.isdisjoint({"click", "numpy", "psutil", "dask"})


def test_the_model_is_read_once_with_its_shards(disk, slow_storage):
    for number in (1, 2):
        gguf_profile.synthesize(disk / f"prefix-0000{number}-of-00002.gguf", "6MiB")
    path = slow_storage(disk / "prefix-00001-of-00002.gguf")
    size = 2 * path.stat().st_size
    script = f"until [ $(cut -d' ' -f2 {path.parent}/.served) -ge {size} ]; do sleep 0.02; done"
    done = run(*PREFETCH, "--", "sh", "-c", script, "server", "-m", path)
    assert (done.returncode, done.stderr) == (0, "")
    assert slowfs.served(path.parent)[1] <= 1.02 * size


@pytest.mark.parametrize(
    ("before", "flags", "words"),
    [(["gone.gguf"], [], "gone.gguf: No such file"), ([], [], "no model was found"), ([], ["-dio"], "direct I/O")],
)
def test_the_command_runs_after_one_line_that_says_why_nothing_is_read(before, flags, words):
    done = run(*PREFETCH, *before, "--", "sh", "-c", "echo started >&2", *flags)
    reason, started = done.stderr.splitlines()
    assert (done.returncode, started) == (0, "started")
    assert reason.startswith("gguf-profile prefetch: not reading ahead: ")
    assert words in reason


@pytest.mark.parametrize(
    ("fault", "words"), [({"fail_from": MIB}, "Input/output error"), ({"direct_io": 1}, "bypasses the page cache")]
)
def test_a_fault_of_storage_costs_one_line(model, slow_storage, tmp_path, fault, words):
    with (log := tmp_path / "log").open("w") as stderr:
        script = f"until [ -s {log} ]; do sleep 0.02; done; sleep 0.1"
        subprocess.run(
            [*PREFETCH, slow_storage(model.path, **fault), "--", "sh", "-c", script], stderr=stderr, check=True
        )
    (line,) = log.read_text().splitlines()
    assert words in line


@pytest.mark.parametrize(("program", "status"), [("no-such-program", 127), (os.devnull, 126)])
def test_a_command_that_cannot_run_ends_as_in_a_shell(model, program, status):
    done = run(*PREFETCH, model.path, "--", program)
    assert done.returncode == status
    assert done.stderr.startswith(f"gguf-profile prefetch: cannot run '{program}': ")


@pytest.mark.parametrize("words", [[], ["--"], ["--json", "--", "true"], ["a.gguf", "--nodes", "gpu1"]])
def test_wrong_usage(cli, words):
    assert cli("prefetch", *words, status=2).error


def test_a_script_with_no_interpreter_line_runs_as_under_env(model, tmp_path):
    (script := tmp_path / "start").write_text('echo "$1"')
    script.chmod(0o755)
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert run(*PREFETCH, model.path, "--", "start", "up", env=env).stdout == "up\n"


def test_alone_it_loads_no_numpy(model):
    done = run(sys.executable, "-X", "importtime", *PREFETCH[1:], model.path, "--json")
    assert json.loads(done.stdout)["complete"]
    assert "gguf_profile.storage" in done.stderr
    assert "numpy" not in done.stderr
