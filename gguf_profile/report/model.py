"""What `inspect` and `plan` print."""

from collections.abc import Mapping
from typing import Any

from gguf_profile.model import Model
from gguf_profile.plan import Preview
from gguf_profile.report.layout import sections, table
from gguf_profile.text import counted, printable
from gguf_profile.units import format_size


def model_json(model: Model) -> dict[str, Any]:
    return {
        "files": [str(file.path) for file in model.files],
        "architecture": model.architecture,
        "tensor_bytes": model.tensor_bytes,
        "tensors": [tensor._asdict() | {"file": str(model.files[tensor.file].path)} for tensor in model.tensors],
    }


def model_line(model: Model) -> str:
    return printable(
        f"{model.name}: {format_size(model.tensor_bytes)} in {counted(len(model.tensors), 'tensor')}, "
        f"architecture {model.architecture or 'unknown'}"
    )


def model_text(model: Model) -> str:
    rows = [
        [tensor.name, tensor.type, "×".join(map(str, tensor.shape)), format_size(tensor.bytes), tensor.offset]
        for tensor in model.tensors
    ]
    return sections(table("<<<>>", [["Tensor", "Type", "Shape", "Size", "Offset"], *rows]), [model_line(model)])


def describe_settings(config: Mapping[str, Any]) -> str:
    """The load in a phrase, from a configuration as a store holds it."""
    chunks = f" in {format_size(config['chunk_size'])} chunks" if config.get("chunk_size") else ""
    return f"pattern {config.get('pattern')}{chunks}, {config.get('schedule')}"


def plan_json(preview: Preview) -> dict[str, Any]:
    names = [tensor.name for tensor in preview.model.tensors]
    return {
        "pattern": preview.settings.pattern,
        "sample": preview.sample,
        "devices": [
            {
                "device": device.device,
                "allocs": device.allocations["bytes"].tolist(),
                "memsets": device.memsets,
                "copies": [
                    {"tensor": names[tensor], "offset_in_tensor": offset, "bytes": size}
                    for tensor, offset, size in device.copies[["tensor", "offset_in_tensor", "bytes"]].tolist()
                ],
            }
            for device in preview.devices
        ],
    }


def plan_text(preview: Preview) -> str:
    heading = [model_line(preview.model), f"Planned, not timed: {describe_settings(vars(preview.settings))}."]
    if preview.sample:
        heading.append("SAMPLE: only part of the model is loaded.")
    rows = [
        [
            device.device,
            f"{len(device.allocations):,}",
            format_size(device.allocated_bytes),
            f"{len(device.copies):,}",
            format_size(device.copied_bytes),
        ]
        for device in preview.devices
    ]
    return sections(heading, table("<>>>>", [["Device", "Allocations", "Memory", "Copies", "Copied"], *rows]))
