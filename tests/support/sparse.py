"""Models of any size that take no disk."""

import os

import numpy as np
from gguf import GGUFWriter


def write_sparse(path, size, tensors=512):
    writer = GGUFWriter(path, "llama")
    writer.add_block_count(tensors)
    each = size // tensors // 4096 * 4096
    for index in range(tensors):
        writer.add_tensor_info(f"blk.{index}.ffn_up.weight", (each // 4096, 1024), np.dtype(np.float32), each)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, path.stat().st_size + 32 + each * tensors)
    return path
