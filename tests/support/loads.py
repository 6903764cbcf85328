"""Made-up models, and plans in the shape that llama.cpp's recorded loads have."""

import json
import math
import os
import shutil
from collections import Counter

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFWriter

from tests.support.commands import SHARED

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="../shared is absent")
F32, F16, Q8 = GGMLQuantizationType.F32, GGMLQuantizationType.F16, GGMLQuantizationType.Q8_0


def tensor_bytes(shape, kind):
    elements, size = GGML_QUANT_SIZES[kind]
    return math.prod(shape) // elements * size


def write_model(path, tensors, architecture="llama", *, random=False, alignment=32, **metadata):
    """`tensors` maps names to (shape, type), row length first. The data is random, or else a hole."""
    writer = GGUFWriter(path, architecture)
    writer.data_alignment = alignment
    writer.add_uint32("general.alignment", alignment)
    for key, value in metadata.items():
        writer.add_uint32(key.replace("_", ".") if key.startswith("split") else f"{architecture}.{key}", value)
    for name, (shape, kind) in tensors.items():
        writer.add_tensor_info(name, shape[::-1], np.dtype(np.float32), tensor_bytes(shape, kind), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    header = path.stat().st_size
    size = -header % alignment + sum(writer.ggml_pad(tensor_bytes(*tensor), alignment) for tensor in tensors.values())
    if random:
        with path.open("ab") as file:
            file.write(np.random.default_rng(size).bytes(size))
    else:
        os.truncate(path, header + size)
    return path


def write_shards(stem, tensors, count, **keywords):
    names = list(tensors)
    return [
        write_model(
            stem.with_name(f"{stem.name}-{number + 1:05}-of-{count:05}.gguf"),
            {name: tensors[name] for name in names[len(names) * number // count : len(names) * (number + 1) // count]},
            **keywords | {"split_no": number, "split_count": count, "split_tensors_count": len(names)},
        )
        for number in range(count)
    ]


def decoder(blocks, width=512, *, tied=False, experts=0, vocabulary=1024):
    """A small language model, in the order of the alphabet as converters write it."""
    norm, matrix = ((width,), F32), ((width, width), Q8)
    block = {"attn_norm": norm, "attn_q": matrix, "attn_output": matrix, "ffn_norm": norm}
    if experts:
        block |= {"ffn_gate_inp": ((width, experts), F32), "ffn_up_exps": ((width, width, experts), Q8)}
    else:
        block |= {"ffn_down": ((2 * width, width), Q8), "ffn_up": ((width, 2 * width), Q8)}
    tensors = {"token_embd": ((width, vocabulary), Q8), "rope_freqs": ((32,), F32)}
    tensors |= {f"blk.{number}.{role}": block[role] for number in range(blocks) for role in sorted(block)}
    tensors |= {"output_norm": norm} | ({} if tied else {"output": ((width, vocabulary), Q8)})
    return {f"{name}.weight": tensor for name, tensor in tensors.items()}


def restore_shared_models(folder):
    """The shared headers as sparse files of full size."""
    for name, size in json.loads((SHARED / "models/sizes.json").read_text()).items():
        os.truncate(shutil.copyfile(SHARED / f"models/{name}.head", folder / name), size)
    return folder


def counted_calls(allocs, memsets, copies):
    return {"allocs": allocs, "memsets": memsets, "copies": sorted(map(list, Counter(copies).items()))}


def planned_calls(preview):
    return {
        str(plan.device): counted_calls(plan.allocations["bytes"].tolist(), plan.memsets, plan.copies["bytes"].tolist())
        for plan in preview.devices
        if len(plan.allocations)
    }
