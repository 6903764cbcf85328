"""What a thread does to the model's files before its first allocation."""

import numpy as np

from gguf_profile.model import Model
from gguf_profile.ops.ranges import file_ranges, in_files
from gguf_profile.ops.table import Call, Ops, joined, rows


def open_files(files: list[int], device: int, *calls: Call) -> Ops:
    return joined(*(rows(call, len(files), device=device, file=files) for call in calls))


def populate_files(model: Model, device: int) -> Ops:
    sizes = [file.bytes for file in model.files]
    return rows(Call.POPULATE, len(sizes), device=device, file=np.arange(len(sizes)), file_offset=0, bytes=sizes)


def populate_parts(model: Model, parts: Ops, device: int) -> Ops:
    begins, ends = file_ranges(model, parts).T
    files, offsets = in_files(model, begins)
    return rows(Call.POPULATE, len(files), device=device, file=files, file_offset=offsets, bytes=ends - begins)
