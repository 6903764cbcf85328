"""What the planner is told of a node, beyond its devices' free memory."""

from collections.abc import Sequence
from dataclasses import dataclass

from gguf_profile.errors import UsageError
from gguf_profile.plan.values import gpu_number
from gguf_profile.text import listed


@dataclass(frozen=True)
class Node:
    ordinals: Sequence[int] = ()
    """The runtime's number for each device."""
    total_bytes: Sequence[int | None] = ()
    block_bytes: int | None = 4096
    """What direct reads of the model are aligned to. None: its filesystem refuses them."""
    cpus: int = 1
    """Those that each worker has to itself during a pass."""
    cpu_copies: bool = False
    """Whether the devices are RAM, so that a CPU makes each copy."""

    def numbers(self, count: int) -> list[int]:
        """The N of each device's name, ROCmN or CUDAN: its ordinal, or its place where those do not tell them apart."""
        return list(self.ordinals if len(set(self.ordinals)) == count else range(count))

    def find(self, name: str, count: int, flag: str) -> int:
        numbers = self.numbers(count)
        if (number := gpu_number(name)) not in numbers or number is None:
            raise UsageError(
                f"{flag} names {name}, and the node's devices in this run are numbered {listed(numbers, 16)}. "
                "Name one of those, or take more with --devices or --device-ids."
            )
        return numbers.index(number)
