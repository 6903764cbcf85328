"""The API behind `gguf-profile import` and `export`."""
