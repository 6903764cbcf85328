"""A plan from a table of allocations and copies that was made elsewhere."""

from collections.abc import Sequence

import numpy as np

from gguf_profile.ops.table import NONE, Call, Ops, joined, taken
from gguf_profile.plan.planner import Plan
from gguf_profile.plan.steps.lanes import selecting
from gguf_profile.plan.steps.opening import open_files


def plan_table(table: Ops, devices: Sequence[int]) -> Plan:
    """The thread that feeds `devices` maps the files, and then does their rows in order."""
    ops = taken(table, np.isin(table["device"], devices))
    if len(devices) > 1:
        ops = selecting(ops, NONE)
    files = np.unique(ops["file"][ops["file"] != NONE]).tolist()
    return Plan(tuple(devices), joined(open_files(files, devices[0], Call.OPEN, Call.MAP), ops), sample=False)
