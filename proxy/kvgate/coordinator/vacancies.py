"""Where a request waits after an engine has turned it away for a limit on its own queue."""

import asyncio
from contextlib import suppress
from random import uniform
from time import monotonic

from kvgate_policies.request import Request, Wait

_FIRST_PAUSE_S = 1.0


class Vacancies:
    """A request keeps its reservation meanwhile, so the scheduler sends no other in its place."""

    def __init__(self) -> None:
        self._waiting: dict[asyncio.Event, str] = {}

    async def wait(self, backend: str, request: Request) -> bool:
        """Until a request ends there. False if this one's time to wait runs out first.

        The gate does not see every ending, so it also tries again after a pause that doubles.
        """
        request.waits.reason = Wait.RETRY  # even if it is never tried again
        pause_s = _FIRST_PAUSE_S * 2**request.attempts * uniform(0.5, 1)
        self._waiting[vacancy := asyncio.Event()] = backend
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(vacancy.wait(), min(pause_s, request.estimate.expires_s - monotonic()))
        finally:
            self._waiting.pop(vacancy, None)
        return monotonic() < request.estimate.expires_s

    def note(self, backend: str) -> None:
        """A request has left this backend, so the one that has waited longest for it may try."""
        for vacancy, awaited in self._waiting.items():
            if awaited == backend:
                del self._waiting[vacancy]
                vacancy.set()
                return
