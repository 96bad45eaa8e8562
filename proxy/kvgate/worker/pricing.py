"""Gets a request's cost from the estimator and the backends, and keeps its record up to date with it."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from kvgate.coordinator.desk import Desk
from kvgate.protocol.errors import GateError
from kvgate.tokenize.estimator import Estimator
from kvgate.worker.connections import Connections
from kvgate.worker.context import RequestContext
from kvgate_policies.cost import Cost

LateCount = Callable[[], Awaitable[Cost]]

_RECOUNTS_AT_ONCE = 8
_RECOUNT_ATTEMPTS = 3


class Pricer:
    def __init__(self, estimator: Estimator, connections: Connections, desk: Desk) -> None:
        self._estimator = estimator
        self._connections = connections
        self._desk = desk
        self._recounts = asyncio.Semaphore(_RECOUNTS_AT_ONCE)

    def estimate(self, context: RequestContext) -> Cost | None:
        """The exact cost if that takes no time, else an upper bound, or None if none holds."""
        cost = self._estimator.estimate(context.parsed, context.model)
        _note(context, cost or self._estimator.bound(context.parsed, context.model))
        return cost

    async def count(self, context: RequestContext) -> Cost:
        return (await self._count(context))[0]

    async def count_or_defer(self, context: RequestContext) -> tuple[Cost, LateCount | None]:
        """If no backend answered, as in an outage, there is also the means to count once one is back."""
        cost, was_answered = await self._count(context)
        if was_answered or cost.exact or len(cost.prompts) > 1:  # A list must stay free to be split.
            return cost, None
        return cost, partial(self._count_once_back, context, cost)

    async def _count_once_back(self, context: RequestContext, cost: Cost) -> Cost:
        for _ in range(_RECOUNT_ATTEMPTS):
            await self._desk.until_seen_up(context.model.name)
            with suppress(GateError):
                async with self._recounts:
                    # The first count dropped the text, so that the queue holds only the body.
                    context.parsed = await self._estimator.read(context.route, context.body)
                    cost, was_answered = await self._count(context)
                if was_answered:
                    break
        return cost

    async def _count(self, context: RequestContext) -> tuple[Cost, bool]:
        was_answered = True

        async def tokenize(body: bytes) -> tuple[int, bytes]:
            nonlocal was_answered
            was_answered = False
            answer = await self._connections.tokenize(context, body)
            was_answered = True
            return answer

        cost = await self._estimator.count(context.parsed, context.model, tokenize)
        _note(context, cost)
        return cost, was_answered


def _note(context: RequestContext, cost: Cost | None) -> None:
    context.record.cost, context.record.excess_tokens = cost, context.parsed.excess_tokens
