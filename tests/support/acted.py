"""The trace that a plan would leave."""

import gguf_profile
from tests.support.traces import HOST, Script


def acted(model, mapped_at=HOST, **options):
    """The calls of a program that follows a plan, and its tensors. Without `mapped_at` it stages its copies."""
    script, tensors = Script(), []
    plans = gguf_profile.plan_model(model.path, **options).devices
    for plan in plans:
        script.select(plan.device)
        bases = [script.malloc(size) for size in plan.allocations["bytes"].tolist()]
        for index, copy in enumerate(plan.copies.tolist()):
            copy = dict(zip(plan.copies.dtype.names, copy, strict=True))
            in_file = model.tensors[copy["tensor"]].offset + copy["offset_in_tensor"]
            source = mapped_at + in_file if mapped_at else HOST + (index % 4 << 20)
            script.upload(bases[copy["allocation"]] + copy["device_offset"], copy["bytes"], source=source)
            tensors.append((copy["tensor"], copy["offset_in_tensor"]))
    return script.calls, tensors
