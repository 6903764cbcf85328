"""Replays and verifies a model with every pattern, split and load mode, from one thread and from one a device.

It is a program of its own because a process loads the HIP runtime once. It prints the bytes that each load verified.
"""

import itertools
import sys

from gguf_profile import read_model
from gguf_profile.devices import open_backend
from gguf_profile.plan import LOADERS, Node, Settings, plan_load, resolve
from gguf_profile.replay import Replay, direct_block_bytes

model, backend = read_model(sys.argv[1]), open_backend("hip")
devices = {info.ordinal: backend.open(info.ordinal) for info in backend.devices()}
node = Node(block_bytes=direct_block_bytes(model))
for pattern, split, mode, serial in itertools.product(
    LOADERS, ("replicate", "layer", "row", "none"), ("mmap", "none", "dio"), (True, False)
):
    settings, verified = Settings(pattern=pattern, split_mode=split, load_mode=mode, schedule="solo"), 0
    for numbers in [list(devices)] if serial else [[number] for number in devices]:
        plan = plan_load(model, resolve(settings), [None] * len(devices), numbers, node)
        replay = Replay(model, plan.ops, {number: devices[number] for number in numbers})
        replay.run()
        replay.verify()
        replay.release()
        verified += replay.verified_bytes
    print(pattern, split, mode, serial, verified)
for device in devices.values():
    device.select()
    device.close()
