"""One GPU's memory, from whichever source."""

from typing import NamedTuple, Protocol


class GpuError(Exception):
    """The memory is unknown, for the reason given. That is not the same as none being free."""


class GpuMemory(NamedTuple):
    uuid: str
    name: str
    total_bytes: int
    free_bytes: int


class GpuProcess(NamedTuple):
    pid: int
    """In a container this may be the host's number."""
    name: str
    used_bytes: int | None


class GpuSource(Protocol):
    name: str
    interval_s: float
    lag_s: float
    """How long a change may take to show."""

    async def read(self) -> list[GpuMemory]:
        """Every GPU of the engine, or a `GpuError`: the one left out might be the tightest."""
