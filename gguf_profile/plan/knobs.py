"""What `pipelined` picks where the settings leave it a choice. docs/pipelined.md has the measurements."""

from gguf_profile.plan.node import Node
from gguf_profile.plan.pipeline import Shape
from gguf_profile.plan.settings import Settings
from gguf_profile.units import KIB, MIB

_DIRECT_CHUNK, _DIRECT_LANES = 2 * MIB, 8
_MOST_LANES = 16
# A CPU copies fastest from slots that its own cache still holds, and a GPU where calls are few.
_CPU_CHUNK, _GPU_CHUNK = 512 * KIB, 4 * MIB
_DIRECT_BELOW = 2 / 3
"""Direct reads take cached bytes from storage too, at about three times the rate of buffered ones."""
_NETWORK_FILESYSTEMS = {"9p", "beegfs", "ceph", "cifs", "fuse", "gpfs", "lustre", "nfs", "nfs4", "smb3", "virtiofs"}


def prefers_direct(resident_fraction: float | None, filesystem: str | None) -> bool:
    """A network filesystem's read-ahead keeps more requests in flight than a few direct readers do."""
    remote = (filesystem or "").partition(".")[0] in _NETWORK_FILESYSTEMS
    return not remote and resident_fraction is not None and resident_fraction < _DIRECT_BELOW


def pipeline_shape(settings: Settings, node: Node, block: int, rank: int, team: int) -> Shape:
    """Direct reads wait for storage, so their lanes set the depth of its queue. The others keep a CPU busy each."""
    chunk, lanes = _CPU_CHUNK if node.cpu_copies else _GPU_CHUNK, min(node.cpus, _MOST_LANES)
    if block > 1:
        chunk, lanes = max(chunk, _DIRECT_CHUNK), max(lanes, _DIRECT_LANES // team, 2)
    chunk = settings.chunk_size or chunk
    return Shape(chunk + -chunk % block, block, settings.threads or lanes, rank, team)
