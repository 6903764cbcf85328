"""Checks a cluster before it takes work: loads a model on every GPU, and names the nodes and GPUs to look at.

python workflows/fleet_health.py MODEL.gguf CLUSTER_DIR [--devices 128] [--max-bytes 8GiB]

Exits 0 if all is well, 1 if the run failed or lost a device, and 3 if something is slower than its peers.
"""

import argparse

import gguf_profile

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("model")
parser.add_argument("cluster", help="the folder of `gguf-profile cluster start`")
parser.add_argument("--devices", type=int, help="how many GPUs there should be")
parser.add_argument("--max-bytes", default="8GiB", help="how much to load onto each")
arguments = parser.parse_args()

try:
    run = gguf_profile.profile(**vars(arguments), repeats=5, progress=True)
except gguf_profile.ProfileError as error:
    raise SystemExit(f"Unhealthy: {error}") from None

print(run.report())
if suspects := sorted({straggler.host for straggler in run.summary.stragglers}):
    print(f"\nLook at: {','.join(suspects)}. The timings are in {run.path}")
    raise SystemExit(3)
print(f"\nNo node or GPU is slower than its peers. The timings are in {run.path}")
