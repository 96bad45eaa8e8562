"""A request's stay with the scheduler, as a `with` block in which its handler awaits each decision.

A decision is left here until it is asked for. So one that is immediate costs no future, and a grant that
reaches a handler just as it is cancelled is still given back when the block ends.
"""

import asyncio
from collections.abc import Callable
from typing import Self

from kvgate_policies.decisions import Decision, Refuse, Start
from kvgate_policies.driver import Driver
from kvgate_policies.request import Outcome, Request, Usage


class Submission:
    __slots__ = (
        "_decided",
        "_decision",
        "_driver",
        "_on_end",
        "_on_start",
        "_outlives",
        "chunked_tokens",
        "outcome",
        "request",
        "usage",
        "was_admitted",
    )

    def __init__(
        self,
        driver: Driver,
        request: Request,
        on_end: Callable[["Submission"], None],
        on_start: Callable[[], None] | None = None,
    ) -> None:
        self.request = request
        self.outcome = Outcome.CANCELLED
        """What the scheduler is told at the end, with `usage`."""
        self.usage: Usage | None = None
        self.was_admitted = False
        self.chunked_tokens = 0
        """What its own chunks have put in the prefix cache."""
        self._driver = driver
        self._on_start, self._on_end = on_start, on_end
        self._decision: Decision | None = None
        self._decided: asyncio.Future[None] | None = None
        self._outlives: asyncio.Future[None] | None = None

    def __enter__(self) -> Self:
        self._driver.submit(self.request, self._receive)
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._outlives is None:
            self._finish()
        else:
            self._outlives.add_done_callback(lambda _: self._finish())

    def hold_until(self, done: asyncio.Future[None]) -> None:
        """Outlast the `with` block, for work that the engine goes on with after its reply."""
        self._outlives = done

    async def next_decision(self) -> Decision:
        while self._decision is None:
            self._decided = asyncio.get_running_loop().create_future()
            await self._decided
        decision, self._decision = self._decision, None
        return decision

    def _receive(self, decision: Decision) -> None:
        self._decision = decision
        self.was_admitted |= not isinstance(decision, Refuse)
        if self._on_start is not None and isinstance(decision, Start):
            self._on_start()
        if self._decided is not None and not self._decided.done():
            self._decided.set_result(None)

    def _finish(self) -> None:
        self._driver.finish(self.request, self.outcome, self.usage)
        self._on_end(self)
