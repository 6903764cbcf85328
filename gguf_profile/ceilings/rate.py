"""One measured rate."""

from typing import NamedTuple


class Rate(NamedTuple):
    bytes: int
    seconds: float
    method: str

    @property
    def gb_per_s(self) -> float:
        return self.bytes / self.seconds / 1e9


def fastest(*rates: Rate | None) -> Rate | None:
    return max((rate for rate in rates if rate and rate.bytes), key=lambda rate: rate.gb_per_s, default=None)
