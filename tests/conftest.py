import importlib.util
import os
import shutil
import tempfile
from pathlib import Path

import hypothesis
import pytest

import gguf_profile
from tests import standin as standin_module
from tests.commands import ROOT, Cli

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def disk():
    """A folder whose files can be evicted from the page cache, as those of a /tmp in RAM cannot."""
    (ROOT / "build").mkdir(exist_ok=True)
    folder = Path(tempfile.mkdtemp(dir=ROOT / "build"))
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def model(disk):
    """4 MiB in 21 tensors."""
    return gguf_profile.synthesize(disk / "small.gguf", "4MiB")


@pytest.fixture
def sysroot(tmp_path):
    """Empty, so that the machine seems to have no GPU, until a test adds some."""
    return tmp_path / "sysroot"


@pytest.fixture
def cli(tmp_path, sysroot):
    """Runs the command in `tmp_path`, with this machine's real GPUs hidden."""
    hidden = {"GGUF_PROFILE_SYSROOT": str(sysroot), "CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1"}
    runner = Cli(tmp_path, hidden | {"COLUMNS": "100"})
    yield runner
    runner.close()


@pytest.fixture(scope="session")
def standin_root(tmp_path_factory):
    if importlib.util.find_spec("hip") is None:
        pytest.skip("hip-python has no wheel for this platform")
    return standin_module.build(tmp_path_factory.mktemp("standin"))


@pytest.fixture
def standin(standin_root, tmp_path):
    """The stand-in HIP runtime. A test fails if the product broke one of its rules."""
    runtime = standin_module.StandIn(standin_root, tmp_path / "calls")
    yield runtime
    assert runtime.violations() == []


@pytest.fixture
def as_root():
    if os.geteuid() != 0:
        pytest.skip("needs root")
