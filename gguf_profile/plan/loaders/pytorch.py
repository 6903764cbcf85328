"""PyTorch's `.to(device)`: each tensor is read into the heap, and copied into the caching allocator's memory."""

from gguf_profile.ops.table import Call
from gguf_profile.plan import steps
from gguf_profile.plan.planned import Plan
from gguf_profile.plan.spec import Loader, LoadRequest


def plan(request: LoadRequest) -> Plan:
    placement = steps.place(request).without_host()
    draft = steps.Draft(request, placement, steps.file_order(request, placement.parts))
    steps.open_model(draft)
    steps.allocate_cached(draft)
    steps.copy_parts(draft, Call.COPY)
    return draft.finish()


LOADER = Loader("pytorch", plan, source="buffered", staging="heap")
