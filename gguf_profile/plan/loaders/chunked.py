"""The plainest load: map the file, allocate each tensor, and copy it in chunks."""

from gguf_profile.ops.table import Call
from gguf_profile.plan import steps
from gguf_profile.plan.planned import Plan
from gguf_profile.plan.spec import Loader, LoadRequest
from gguf_profile.units import MIB


def plan(request: LoadRequest) -> Plan:
    placement = steps.place(request).without_host()
    draft = steps.Draft(request, placement, steps.file_order(request, placement.parts))
    steps.open_model(draft)
    steps.allocate_each(draft)
    steps.copy_parts(draft, Call.COPY)
    return draft.finish()


LOADER = Loader("chunked", plan, chunk_bytes=32 * MIB)
