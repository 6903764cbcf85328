"""What a report must say of a plan, so that nobody takes it for more than it is."""

from collections.abc import Iterator

from gguf_profile.model import Model
from gguf_profile.plan.flags import FITTING, NAMES_MODEL
from gguf_profile.plan.llama.roles import read_on_demand
from gguf_profile.plan.node import Node
from gguf_profile.plan.patterns import PATTERNS
from gguf_profile.plan.settings import Settings
from gguf_profile.units import format_size

FIT_REMEDY = "Take a sample with --max-bytes, or keep some of the model on the host with -ngl or --cpu-moe."
BY_PASS = "This is a pass with buffered reads. One with direct reads may cut its copies at other places."
SPLIT_INSTEAD = "Replicas of the model do not fit the devices, so it is split by layers (--split-mode layer)."


def plan_notes(model: Model, settings: Settings, node: Node, count: int, host_bytes: int) -> Iterator[str]:
    pattern, left_out = PATTERNS[settings.pattern], (settings.llama_args or "").split()
    if settings.pattern == "llama.cpp" or left_out:
        layers = ", and all layers are offloaded" if settings.gpu_layers in (None, -1) else ""
        yield f"llama.cpp's automatic fitting is not modelled: tensors are placed as with -fit off{layers}."
    if named := [flag for flag in left_out if flag in NAMES_MODEL]:
        yield f"{model.name} is loaded in place of the model that {' and '.join(named)} names."
    if idle := [flag for flag in left_out if flag not in NAMES_MODEL | FITTING]:
        yield f"These llama.cpp flags have no bearing on loading the weights: {' '.join(idle)}."
    if settings.pattern == "llama.cpp" and settings.split_mode == "row":
        yield "llama.cpp's HIP and CUDA back ends no longer split by rows. --pattern llama.cpp-2023 is a load that did."
    if settings.main_gpu and settings.split_mode == "layer":
        yield "--main-gpu has no effect on a split by layers."
    if host_bytes and not pattern.loads_host_tensors:
        yield f"The split leaves {format_size(host_bytes)} on the host, which this pattern does not read."
    if settings.split_mode != "replicate":
        for tensor in filter(read_on_demand, model.tensors):
            yield f"llama.cpp reads {tensor.name} ({format_size(tensor.bytes)}) on demand, so it is not loaded."
    if pattern.loads_host_tensors and settings.schedule != "serial" and count > 1:
        yield "Work done once for a node (populating the mapping, reading the host's tensors) is in its first device."
    if settings.load_mode == "dio":
        yield (
            "Direct reads bypass the page cache, so warm passes read storage too."
            if node.block_bytes
            else "The model's filesystem refuses direct reads, so it is read buffered, as llama.cpp too would read it."
        )
