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
from tests.sparse import write_sparse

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


@pytest.fixture
def stranger():
    """A command prefix under which root has no more right to others' files than any user has."""
    return ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else []


@pytest.fixture
def small_cgroup(as_root):
    """Gives a command prefix that runs it under a real memory limit, in a cgroup below this process's own."""
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    folder = Path(f"/sys/fs/cgroup/memory{own['memory']}" if "memory" in own else f"/sys/fs/cgroup{own['']}")
    folder /= f"gguf-profile-test-{os.getpid()}"

    def limited(size):
        try:
            folder.mkdir()
            (folder / ("memory.limit_in_bytes" if "memory" in own else "memory.max")).write_text(str(size))
        except OSError as error:
            pytest.skip(f"cannot make a memory cgroup: {error}")
        return ["sh", "-c", f'echo $$ > {folder}/cgroup.procs && exec "$@"', "sh"]

    yield limited
    if folder.exists():
        folder.rmdir()


@pytest.fixture
def sparse_model(tmp_path):
    return lambda size: write_sparse(tmp_path / "sparse.gguf", size)
