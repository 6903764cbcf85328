"""The untimed read-back."""

import contextlib
from collections.abc import Iterator

import numpy as np

from gguf_profile.errors import ProfileError
from gguf_profile.ops import COPIES, NONE, Ops
from gguf_profile.replay.holdings import Holdings
from gguf_profile.storage.reading import opened, read_into
from gguf_profile.units import MIB

_PIECE_BYTES = 4 * MIB
_POISON = 0xA5


def verify_copies(holdings: Holdings, ops: Ops) -> Iterator[int]:
    """Yields the size of each piece that matches.

    The file is read afresh, at the offsets that its header gives and not at those of the plan.
    """
    model = holdings.model
    buffer, expected = np.empty((2, _PIECE_BYTES), np.uint8)
    columns = ["tensor", "offset_in_tensor", "allocation", "device_offset", "bytes", "file", "file_offset"]
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(opened(file)) for file in model.files]
        for number, device in holdings.devices.items():
            device.select()
            copies = ops[COPIES[ops["call"]] & (ops["device"] == number)][columns].tolist()
            for index, within, allocation, offset, size, file, start in copies:
                address, name = holdings.addresses[number][allocation] + offset, "a copy"
                if index != NONE:
                    tensor = model.tensors[index]
                    file, start, name = tensor.file, tensor.offset + within, f"tensor {tensor.name}"
                for done in range(0, size, _PIECE_BYTES):
                    found = buffer[: min(_PIECE_BYTES, size - done)]
                    device.read_back(int(found.ctypes.data), address + done, len(found))
                    read_into(model.files[file], files[file], start + done, int(expected.ctypes.data), len(found))
                    if len(wrong := np.flatnonzero(found != expected[: len(found)])):
                        raise ProfileError(
                            f"the read-back differs from the file at byte {max(within, 0) + done + wrong[0]:,} "
                            f"of {name}"
                        )
                    yield len(found)
            # The next pass gets the same memory, and must not pass on this one's bytes.
            for _, _, allocation, offset, size, *_ in copies:
                device.fill_async(holdings.addresses[number][allocation] + offset, _POISON, size)
            device.synchronize()
