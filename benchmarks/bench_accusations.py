"""How often a healthy run accuses a device or a node: simulated, and real. And that a slow GPU is named."""

import itertools
import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np

import gguf_profile
from benchmarks.harness import COMMAND, check, output_of, synthetic_model
from gguf_profile.analysis.tables.stragglers import FALSE_ALARMS, MIN_SLOWDOWN, outliers
from tests.support import standin
from tests.support.simulated import simulate

SIMULATED = {1: 10, 2: 15, 3: 30, 4: 30, 8: 40, 16: 15, 24: 20, 64: 15, 256: 5, 1024: 5}
REAL = {1: 4, 2: 8, 4: 6, 8: 6}
DRAWS = 4000
SLOW_RUNS = 12


def lasting_differences():
    """The test itself, on drawn rates, since a chance of 1% takes thousands of runs to measure."""
    random = np.random.default_rng(0)
    for devices, passes in itertools.product((2, 4, 8, 24, 64), (3, 10)):
        owner, least = np.arange(devices).repeat(passes), np.full(devices, MIN_SLOWDOWN)
        draws = (random.normal(0, 0.1, devices)[owner] + random.normal(0, 0.02, len(owner)) for _ in range(DRAWS))
        accusing = [any(outliers(owner, rates, [0] * devices, least, devices)) for rates in draws]
        name = f"% of {DRAWS} draws of {devices} devices that differ for good by 10%, in {passes} passes"
        check(name, 100 * np.mean(accusing), at_most=100 * FALSE_ALARMS)


def slow_gpu(folder, env):
    env = env | {"STANDIN_FAULTS": "rate hipMemcpyWithStream 3 0 300"}
    command = ("run", synthetic_model("128MiB"), "--backend", "hip", "--no-ceilings", "--json")
    runs = (json.loads(output_of(*COMMAND, *command, cwd=folder, env=env)) for _ in range(SLOW_RUNS))
    named = [[one["devices"] for one in run["stragglers"]] == [[3]] for run in runs]
    check(f"% of {SLOW_RUNS} runs that name the one slow GPU of 8, and no other", 100 * np.mean(named), at_least=100)


def main():
    lasting_differences()
    with tempfile.TemporaryDirectory() as scratch:
        folder, accusing = Path(scratch), []
        for seed, devices in enumerate(itertools.chain(*([count] * runs for count, runs in SIMULATED.items()))):
            # Each device and node differs a little for good, and one pass in 50 meets a hiccup.
            random = np.random.default_rng(seed)
            lasting = (
                random.lognormal(0, 0.02, devices) * random.lognormal(0, 0.02, devices // 8 + 1).repeat(8)[:devices]
            )
            factors = lasting[:, None] * np.where(random.random((devices, 4)) < 0.02, 1.5, 1)
            noise = (0.02, 0.05, 0.1)[seed % 3]
            path = simulate(folder / "a.zarr", devices, noise=noise, seed=seed, slowdown=lambda *at, f=factors: f[at])
            accusing.append(any(one.devices for one in gguf_profile.open_run(path).summary.findings))
            shutil.rmtree(path)
        check(f"% of {len(accusing)} simulated runs", 100 * np.mean(accusing), at_most=5)

        env, accusing = os.environ | {"ROCM_PATH": str(standin.build(folder)), "STANDIN_DEVICES": "8"}, []
        for devices, runs in REAL.items():
            for backend in itertools.islice(itertools.cycle(("host", "hip")), runs):
                command = ("run", synthetic_model("128MiB"), "--devices", devices, "--backend", backend, "--json")
                findings = json.loads(output_of(*COMMAND, *command, cwd=folder, env=env))["findings"]
                accusing.append(any(one["devices"] for one in findings))
                for one in (one for one in findings if one["devices"]):
                    print(f"       {devices} on {backend}: {one['message']}")
        check(f"% of {len(accusing)} real runs, on host and the stand-in", 100 * np.mean(accusing), at_most=5)
        slow_gpu(folder, env)
