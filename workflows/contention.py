"""Do a node's devices slow each other down? Loads a model on each alone, then on all at once.

python workflows/contention.py MODEL.gguf [--devices 8]
"""

import argparse

import gguf_profile

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("model")
parser.add_argument("--devices", type=int, help="default: every GPU")
arguments = parser.parse_args()

try:
    solo, together = (
        gguf_profile.profile(arguments.model, arguments.devices, schedule=schedule, cache="warm", progress=True)
        for schedule in ("solo", "together")
    )
except gguf_profile.ProfileError as error:
    raise SystemExit(f"Error: {error}") from None

if not together.summary.gpu_measured:
    print("No GPU was measured.")
for alone, crowded in zip(solo.summary.devices, together.summary.devices, strict=True):
    before, after = (row.loads[row.cache].gb_per_s for row in (alone, crowded))
    print(f"device {alone.device}: {before:.3g} GB/s alone, {after:.3g} GB/s together ({after / before - 1:+.0%})")
print(f"Stores: {solo.path} {together.path}")
