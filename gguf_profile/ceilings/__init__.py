"""How fast a node's storage, page cache and links can go at best, each found within a time budget."""

from gguf_profile.ceilings.cache import cache_ceiling, cache_rates
from gguf_profile.ceilings.links import link_ceilings
from gguf_profile.ceilings.rate import Rate
from gguf_profile.ceilings.storage import storage_ceiling

__all__ = ["Rate", "cache_ceiling", "cache_rates", "link_ceilings", "storage_ceiling"]
