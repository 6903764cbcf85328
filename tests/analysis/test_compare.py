import numpy as np
import pytest
from scipy import stats

import gguf_profile
from gguf_profile.analysis.compare import compare_times
from tests.support.commands import ROOT
from tests.support.simulated import simulate

TEN = ("cold",) * 10 + ("warm",) * 10
GATE = ("--max-slowdown", "10%")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return simulate(tmp_path_factory.mktemp("base") / "base.zarr", 1, caches=TEN)


def test_interval_is_welchs():
    before, after = np.random.default_rng(1).lognormal([[0], [0.1]], [[0.02], [0.1]], (2, 7))
    change = compare_times("warm", before, after[:5], None)
    expected = stats.ttest_ind(np.log(after[:5]), np.log(before), equal_var=False).confidence_interval()
    assert (change.low, change.high) == pytest.approx(np.expm1(expected))


def test_gate_passes_trips_and_admits_that_it_cannot_tell(cli, base, tmp_path):
    assert "Gate passed" in cli("compare", base, simulate(tmp_path / "same.zarr", 1, caches=TEN, seed=1), *GATE).out

    slower = simulate(
        tmp_path / "slower.zarr", 1, caches=TEN, slowdown=lambda _, r: 1.3 if r < 10 else 1, chunk_size="1M"
    )
    tripped = cli("compare", base, slower, *GATE, "--json", status=3).json
    assert [(change["cache"], change["gate"]) for change in tripped["changes"]] == [
        ("cold", "tripped"),
        ("warm", "passed"),
    ]
    assert tripped["differences"] == [{"area": "configuration", "name": "chunk_size", "base": 32 << 20, "new": 1 << 20}]
    assert "slower" in cli("compare", base, slower).out

    few = simulate(tmp_path / "few.zarr", 1, caches=("cold", "warm", "warm"), slowdown=lambda *_: 2)
    assert "too few" in cli("compare", base, few, *GATE, status=4).text
    assert "10%" in cli("compare", base, few, "--max-slowdown", "0.1", status=2).error


def test_noise_decides_nothing(base, tmp_path):
    noisy = simulate(tmp_path / "noisy.zarr", 1, caches=TEN, noise=0.6, slowdown=lambda *_: 1.15)
    assert gguf_profile.compare(base, noisy, "10%").gate == "undecided"


def test_ram_never_passes_a_gpus_gate(base, tmp_path):
    ram = simulate(tmp_path / "ram.zarr", 1, caches=TEN, attributes={"backend": "host", "gpu_measured": False})
    assert gguf_profile.compare(base, ram, "10%").gate == "undecided"


def test_samples_are_compared_by_rate(base, tmp_path):
    half = simulate(tmp_path / "half.zarr", 1, caches=TEN, sizes=lambda _: 0.5, attributes={"sample": True})
    assert [change.change for change in gguf_profile.compare(base, half).changes] == pytest.approx([0, 0], abs=0.02)


@pytest.mark.quiet
def test_gate_configuration_catches_a_planted_slowdown(cli, model, standin):
    for name, delay in (("base", 2000), ("new", 8000)):
        env = standin.env(1, faults=f"delay hipMemcpyWithStream 0 0 {delay}")
        cli("run", model.path, "--config", ROOT / "configs/gate.toml", "-o", f"{name}.zarr", env=env)
    assert "cold and warm load is more than 10% slower" in cli("compare", "base.zarr", "new.zarr", *GATE, status=3).text


def test_one_slow_device_shows_when_a_time_limit_gave_all_the_same_time(tmp_path):
    common = {"caches": TEN, "attributes": {"sample": True}}
    base = simulate(tmp_path / "base.zarr", **common)
    halved = {"sizes": lambda device: 0.5 if device == 1 else 1, "slowdown": lambda device, _: 2 if device == 1 else 1}
    assert gguf_profile.compare(base, simulate(tmp_path / "new.zarr", **common, **halved), "40%").gate == "tripped"
