"""Runs set side by side: what differs, whether they may be joined, and the gate."""
