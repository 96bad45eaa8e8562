"""A request's stay with the scheduler, as a `with` block in which its handler awaits each decision.

A decision is left here until it is asked for. So one that is immediate costs no future, and a grant that
reaches a handler just as it is cancelled is still given back when the block ends.
"""

import asyncio
from collections.abc import Callable
from typing import NamedTuple, Self

from kvgate.backends.backend import Backend
from kvgate_policies.decisions import Decision, Refuse, Start
from kvgate_policies.driver import Driver
from kvgate_policies.request import Outcome, Request, Usage


class Objection(NamedTuple):
    """A dry run has shown that this backend would reject the request."""

    backend: Backend


class Submission:
    __slots__ = (
        "_decided",
        "_decision",
        "_driver",
        "_is_turned_away",
        "_on_end",
        "_on_start",
        "_outlives",
        "body",
        "chunked_tokens",
        "is_started",
        "outcome",
        "request",
        "usage",
        "was_admitted",
    )

    def __init__(
        self,
        driver: Driver,
        request: Request,
        body: bytes,
        on_end: Callable[["Submission"], None],
        on_start: Callable[[], None] | None = None,
    ) -> None:
        self.request = request
        self.body = body
        self.outcome = Outcome.CANCELLED
        """What the scheduler is told at the end, with `usage`."""
        self.usage: Usage | None = None
        self.was_admitted = False
        self.is_started = False
        self.chunked_tokens = 0
        """What its own chunks have put in the prefix cache."""
        self._driver = driver
        self._on_start, self._on_end = on_start, on_end
        self._is_turned_away = False
        self._decision: Decision | Objection | None = None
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

    def promise(self) -> bool:
        """Whether its stream may be opened. If not, its next decision is a refusal or an objection."""
        if not (self.is_started or self.request.is_promised or self._is_turned_away):
            self._driver.promise(self.request)
        return not self._is_turned_away

    def withdraw(self, objection: Objection) -> None:
        self._driver.finish(self.request, Outcome.CANCELLED, None)
        self._receive(objection)

    def retry(self, *, is_opened: bool) -> bool:
        """Queue it again, as no engine has begun it. False if it has been tried too often."""
        if is_opened:  # Promised now, since one that is back in the queue could be refused instead.
            self._driver.promise(self.request)
        self.is_started = False
        return self._driver.retry(self.request)

    async def next_decision(self) -> Decision | Objection:
        while self._decision is None:
            self._decided = asyncio.get_running_loop().create_future()
            await self._decided
        decision, self._decision = self._decision, None
        return decision

    def _receive(self, decision: Decision | Objection) -> None:
        self._decision = decision
        self._is_turned_away = isinstance(decision, Refuse | Objection)
        self.was_admitted |= not self._is_turned_away
        self.is_started = isinstance(decision, Start)
        if self._on_start is not None and self.is_started:
            self._on_start()
        if self._decided is not None and not self._decided.done():
            self._decided.set_result(None)

    def _finish(self) -> None:
        self._driver.finish(self.request, self.outcome, self.usage)
        self._on_end(self)
