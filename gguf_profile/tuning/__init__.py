"""The search behind `tune`. It knows nothing of how a trial is run."""

from gguf_profile.tuning.search import Bench, Knobs, search

__all__ = ["Bench", "Knobs", "search"]
