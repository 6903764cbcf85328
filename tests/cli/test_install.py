"""The package as users install it, run away from the checkout. Its dependencies are this environment's."""

import shutil
import subprocess
import sys

import pytest

from tests.support.commands import ROOT


def run(*command):
    subprocess.run(list(map(str, command)), check=True, capture_output=True)


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_installed_package_runs_the_main_job(way, cli, model, tmp_path):
    if way == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path / "dist", ROOT)
        (source,) = (tmp_path / "dist").iterdir()
    elif shutil.which("git") and (ROOT / ".git").exists():
        source = f"git+file://{ROOT}"
    else:
        pytest.skip("not a git checkout")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", source)
    env = {"PYTHONPATH": str(tmp_path / "site")}
    where = cli("-c", "import gguf_profile; print(gguf_profile.__file__)", command=[sys.executable], env=env).out
    assert where.startswith(str(tmp_path / "site"))
    command = [tmp_path / "site/bin/gguf-profile"]
    assert cli("run", model.path, "--devices", 2, "--verify", "--json", command=command, env=env).json["complete"]
