"""Run:ai Model Streamer, with the same destination as a `host` device. It is in the `bench` extra."""

import contextlib
import importlib.util
import os
import time
from unittest import mock

from gguf_profile.devices.host import HostDevice

STRATEGIES = {"direct": {}, "buffered": {"RUNAI_STREAMER_FS_STRATEGY": "sync_buffered"}}


def absent() -> str | None:
    return None if importlib.util.find_spec("runai_model_streamer") else "the bench extra is not installed"


def load_seconds(model, strategy: str) -> float:
    """From starting the streamer to the last byte in place. It reuses its buffers, so each tensor is copied out."""
    from runai_model_streamer import FileChunks, FileStreamer

    offsets, sizes = [tensor.offset for tensor in model.tensors], [tensor.bytes for tensor in model.tensors]
    with contextlib.closing(HostDevice()) as device, mock.patch.dict(os.environ, STRATEGIES[strategy]):
        device.reserve([model.files[0].bytes], keep_all=False)
        begun, copied = time.perf_counter(), 0
        with FileStreamer() as streamer:
            streamer.stream_files([FileChunks(0, str(model.path), offsets, sizes)])
            for _, index, chunk in streamer.get_chunks():
                device.copy(offsets[index], chunk.data_ptr(), sizes[index])
                copied += chunk.numel()
            seconds = time.perf_counter() - begun
    assert copied == model.tensor_bytes
    return seconds
