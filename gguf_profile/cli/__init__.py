"""The commands: each parses, calls the Python API and prints."""

import signal
import sys


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        # Loading takes long enough for a Ctrl-C to land in it.
        from gguf_profile.cli.group import exit_status
    except KeyboardInterrupt:
        sys.exit("Error: Interrupted.")
    sys.exit(exit_status())
