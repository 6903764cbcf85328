"""What reports call a run's devices. A device is one process on one GPU, and several may share a GPU."""

from collections import Counter
from collections.abc import Sequence

from gguf_profile.analysis.stats import int_or_none
from gguf_profile.analysis.tables.pass_table import PassTable
from gguf_profile.text import device_name, listed

Gpu = tuple[str, str, int | None]
"""Its node, its PCI address and its ordinal."""


def device_gpus(cells: PassTable) -> list[Gpu]:
    hosts, bus_ids, ordinals = (cells.of_devices(name).tolist() for name in ("host", "pci_bus_id", "ordinal"))
    return list(zip(hosts, bus_ids, map(int_or_none, ordinals), strict=True))


def device_labels(cells: PassTable) -> list[str]:
    """Such as "GPU 3", or "GPU 0 process 2". No two of a node are alike."""
    gpus = device_gpus(cells)
    processes, seen = Counter(gpus), Counter[Gpu]()
    namesakes = Counter((host, ordinal) for host, _, ordinal in processes)
    labels = []
    for device, gpu in enumerate(gpus):
        host, bus_id, ordinal = gpu
        seen[gpu] += 1
        label = device_name(device, ordinal)
        # Workers that each see one GPU all call it 0.
        if ordinal is not None and namesakes[host, ordinal] > 1:
            label = f"GPU {bus_id}"
        if ordinal is not None and processes[gpu] > 1:
            label += f" process {seen[gpu]}"
        labels.append(label)
    return labels


def name_devices(cells: PassTable, devices: Sequence[int]) -> str:
    """In a sentence: one with its node and address, or several."""
    labels, hosts = device_labels(cells), cells.of_devices("host").tolist()
    if len(devices) > 1:
        several = len(cells.hosts) > 1
        return listed([f"{labels[one]} of {hosts[one]}" if several else labels[one] for one in devices], 4)
    where = ", ".join(filter(None, [hosts[devices[0]], cells.of_devices("pci_bus_id")[devices[0]]]))
    return f"{labels[devices[0]]} ({where})" if where else labels[devices[0]]
