"""The GGUF format: its headers, its shards and their limits."""
