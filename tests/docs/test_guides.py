"""Runs the README's and the guides' commands in one folder, as a reader would, and checks `--json` on what they leave.

They run in this process, which saves a second of imports for each.
"""

import contextlib
import dataclasses
import io
import json
import re
import subprocess
import typing

import pytest

from gguf_profile.analysis import Comparison, Summary
from gguf_profile.cli.common import StderrProgress
from gguf_profile.cli.group import commands
from tests.docs.manual import blocks
from tests.support import traces
from tests.support.commands import ROOT

GUIDES = [ROOT / "docs/getting-started.md", ROOT / "README.md", *sorted((ROOT / "docs/guides").glob("*.md"))]
GATE_STATUSES = (0, 3, 4)
OPEN_ENDED = {"config", "options", "evidence"}
"""Their keys are options, or a finding's own figures."""


def gguf_profile(*arguments):
    """What it printed."""
    with contextlib.redirect_stdout(io.StringIO()) as out:
        status = commands.main(arguments, standalone_mode=False, obj=StderrProgress()) or 0
    # Whether two runs differ is up to the machine.
    assert status in (GATE_STATUSES if "--max-slowdown" in arguments else (0,)), arguments
    return out.getvalue()


@pytest.fixture(scope="module")
def printed(disk):
    """By command. The tests go on in the same folder, with this machine's real GPUs hidden."""
    folder = disk / "guides"
    folder.mkdir()
    (folder / "load.log").write_text(traces.amd_log(traces.llama_session([1 << 20] * 20, steps=1)))
    runnable = [block for guide in GUIDES for block in blocks(guide) if block.runs_anywhere]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("GGUF_PROFILE_SYSROOT", str(folder / "sysroot"))
        patch.setenv("CUDA_VISIBLE_DEVICES", "-1")
        patch.setenv("HIP_VISIBLE_DEVICES", "-1")
        found = {}
        for words in dict.fromkeys(tuple(words) for block in runnable for words in block.commands):
            found[" ".join(words)] = (
                gguf_profile(*words[1:]) if words[0] == "gguf-profile" else subprocess.check_output(words, text=True)
            )
        yield found


def test_a_report_has_the_lines_that_getting_started_explains(printed):
    page = (ROOT / "docs/getting-started.md").read_text()
    report = printed["gguf-profile run model.gguf -o first.zarr"]
    for line in (
        r"The load into RAM takes",
        r"NO GPU WAS MEASURED",
        r"Load +Median \(range\) +File GB/s +Delivered GB/s +Of ceiling",
        r"Ceilings, GB/s: ",
        r"Where the cold .* went: ",
        r"Device +Loaded +Cold +GB/s +Warm +GB/s",
        r"All calls +Count +Min +Median +Mean +Max +Total +Share",
        r"Timed: from the common start",
    ):
        assert re.search(line, page), line
        assert re.search(line, report), line


def keys(value):
    if isinstance(value, list):
        return {key for item in value for key in keys(item)}
    if isinstance(value, dict):
        return set(value) | keys([item for name, item in value.items() if name not in OPEN_ENDED])
    return set()


def fields(kind):
    """With those of the types within it, which a given run may have no example of."""
    if dataclasses.is_dataclass(kind):
        return {field for name, inner in typing.get_type_hints(kind).items() for field in {name} | fields(inner)}
    return {field for inner in typing.get_args(kind) for field in fields(inner)}


def unlisted(names, *pages):
    text = "".join((ROOT / "docs" / page).read_text() for page in pages)
    return sorted(set(names) - set(re.findall(r"`(\w+)(?:\[\])?`", text)))


@pytest.mark.parametrize("kind", [Summary, Comparison])
def test_the_reference_lists_every_declared_field(kind):
    assert "gpu_measured" in fields(kind)
    assert unlisted(fields(kind), "json.md") == []


@pytest.mark.parametrize(
    ("command", "other_pages"),
    [
        ("report first.zarr", []),
        ("report first.zarr --by role", ["pages.md"]),
        ("inspect model.gguf", []),
        ("plan model.gguf --pattern llama.cpp", []),
        ("devices", []),
        ("import load.log --model model.gguf", []),
        ("export first.zarr -o first.csv", []),
        ("prefetch model.gguf", ["prefetch.md"]),
    ],
)
def test_the_reference_lists_every_printed_field(printed, command, other_pages):
    found = keys(json.loads(gguf_profile(*command.split(), "--json")))
    assert found
    assert unlisted(found, "json.md", *other_pages) == []
