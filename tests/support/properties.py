"""What the property tests share: any small model's tensors, and a device that copies as late as it may."""

import threading

from hypothesis import strategies as st

from gguf_profile.devices.host import HostDevice
from tests.support.loads import F16, F32, Q8

SHAPES = st.tuples(st.sampled_from([32, 96, 512]), st.integers(0, 300)) | st.tuples(st.sampled_from([32, 64]))
NAMES = st.builds("blk.{}.{}.weight".format, st.integers(0, 4), st.sampled_from(["attn_q", "ffn_up_exps", "norm"]))
TENSORS = st.dictionaries(
    NAMES | st.sampled_from(["output.weight", "rope_freqs.weight", "cls.bias"]),
    st.tuples(SHAPES, st.sampled_from([F32, F16, Q8])),
    max_size=10,
).map(lambda tensors: tensors | {"token_embd.weight": ((64, 200), Q8)})


class LateDevice(HostDevice):
    """Carries out a queued copy only when it is waited for, and reads its source then."""

    def __init__(self):
        super().__init__()
        self.queued, self.done, self.waiting = [], 0, threading.Lock()

    def copy_async(self, *arguments):
        self.queued.append(arguments)

    def create_event(self):
        return [0]

    def record_event(self, event):
        event[0] = len(self.queued)

    def wait_event(self, event):
        with self.waiting:
            for arguments in self.queued[self.done : event[0]]:
                self.copy(*arguments)
            self.done = max(self.done, event[0])

    def synchronize(self):
        self.wait_event([len(self.queued)])

    def unpin(self, address):
        assert not any(0 <= source - address < len(self._pinned[address]) for _, source, _ in self.queued[self.done :])
        super().unpin(address)
