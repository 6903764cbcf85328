"""Other tools' traces in and out, one file a format. docs/traces.md describes them."""
