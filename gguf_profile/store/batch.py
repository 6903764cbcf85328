"""Many small Zarr operations at once. One by one, each would pay for a trip to Zarr's event loop."""

import asyncio
from collections.abc import Awaitable
from typing import Any

import zarr
from zarr.core.sync import sync


def together(*operations: Awaitable[Any]) -> list[Any]:
    """Every operation has ended before a failure is raised."""

    async def gather() -> list[Any]:
        return list(await asyncio.gather(*operations, return_exceptions=True))

    outcomes = sync(gather())
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return outcomes


def arrays_of(group: zarr.Group) -> dict[str, zarr.Array[Any]]:
    return {name: member for name, member in group.members(None) if isinstance(member, zarr.Array)}
