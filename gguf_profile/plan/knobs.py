"""What `pipelined` picks where the settings leave it a choice. docs/pipelined.md has the measurements."""

from gguf_profile.plan.node import Node
from gguf_profile.plan.settings import Settings
from gguf_profile.plan.steps.pipeline import Shape
from gguf_profile.units import GIB, MIB

_DIRECT_LANES, _MOST_LANES = 8, 16
_LARGE_LOAD = 4 * GIB
"""From this size, a deeper queue of direct reads repays the time to set up its larger ring."""
# A CPU copies fastest from slots that its own cache still holds, and a GPU where calls are few.
_SMALL_CHUNK, _LARGE_CHUNK = 2 * MIB, 4 * MIB
_DIRECT_BELOW = 2 / 3
"""Direct reads take cached bytes from storage too, at about three times the rate of buffered ones."""
_NETWORK_FILESYSTEMS = {"9p", "beegfs", "ceph", "cifs", "fuse", "gpfs", "lustre", "nfs", "nfs4", "smb3", "virtiofs"}


def prefers_direct(resident_fraction: float | None, filesystem: str | None) -> bool:
    """A network filesystem's read-ahead keeps more requests in flight than a few direct readers do."""
    remote = (filesystem or "").partition(".")[0] in _NETWORK_FILESYSTEMS
    return not remote and resident_fraction is not None and resident_fraction < _DIRECT_BELOW


def pipeline_shape(settings: Settings, node: Node, block: int, rank: int, team: int, load_bytes: int) -> Shape:
    """Direct reads wait for storage, so their lanes set the depth of its queue. The others keep a CPU busy each."""
    # Each worker of a team pins all the others' slots, and for GPUs the node needs no more readers than one does.
    most = _MOST_LANES if node.cpu_copies else max(_MOST_LANES // team, 2)
    chunk, lanes = _SMALL_CHUNK if node.cpu_copies else _LARGE_CHUNK, min(node.cpus, most)
    if block > 1:
        chunk, depth = (_LARGE_CHUNK, _MOST_LANES) if load_bytes >= _LARGE_LOAD else (chunk, _DIRECT_LANES)
        lanes = max(lanes, depth // team, 2)
    chunk = settings.chunk_size or chunk
    return Shape(chunk + -chunk % block, block, settings.threads or lanes, rank, team)
