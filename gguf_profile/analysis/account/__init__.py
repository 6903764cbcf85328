"""The account of the time: a load's median pass, divided among its causes. docs/findings.md gives the rules."""

from gguf_profile.analysis.account.causes import Account, Cause, Part
from gguf_profile.analysis.account.divide import account_for

__all__ = ["Account", "Cause", "Part", "account_for"]
