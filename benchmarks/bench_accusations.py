"""How often a healthy run accuses a device or a node: simulated from 1 to 1,024 devices, and real."""

import itertools
import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np

import gguf_profile
from benchmarks.harness import COMMAND, check, output_of, synthetic_model
from tests.support import standin
from tests.support.simulated import simulate

SIMULATED = {1: 10, 2: 15, 3: 30, 4: 30, 8: 40, 16: 15, 24: 20, 64: 15, 256: 5, 1024: 5}
REAL = {1: 4, 2: 8, 4: 6, 8: 6}


def main():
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
