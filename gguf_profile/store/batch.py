"""Work on all of a store's arrays at once."""

import asyncio
import os
from collections.abc import Awaitable
from pathlib import Path
from typing import Any

import zarr
from zarr.core.sync import sync


def together(*operations: Awaitable[Any]) -> list[Any]:
    """In one trip to Zarr's event loop. Every operation has ended before a failure is raised."""

    async def gather() -> list[Any]:
        return list(await asyncio.gather(*operations, return_exceptions=True))

    outcomes = sync(gather())
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return outcomes


def arrays_of(group: zarr.Group) -> dict[str, zarr.Array[Any]]:
    return {name: member for name, member in group.members(None) if isinstance(member, zarr.Array)}


def count_chunks(root: Path) -> int:
    return sum(name.startswith("c.") for _, _, names in os.walk(root) for name in names)
