"""Lets a request in under its tenant's limits, and tells the client where it stands, in OpenAI's headers.

A ticket is any name that the caller gives a request. A caller that has begun `enter_request` must `leave`,
whatever came of it. A tenant without limits needs no call, and one without `tokens_per_minute` needs no
`enter_tokens`.
"""

import math
import os
from collections.abc import Callable, Hashable
from functools import partial
from time import monotonic
from typing import NamedTuple

from kvgate.limits.messages import PLACES, REQUESTS, TOKENS
from kvgate.limits.settings import LimitSettings
from kvgate.limits.sharing import Sharing
from kvgate.telemetry.record import RequestRecord
from kvgate_policies.cost import Cost
from kvgate_policies.decisions import Refusal
from kvgate_policies.queue.limits import Limiter, Limiters, Used
from kvgate_policies.request import Tenant


class LimitCheck(NamedTuple):
    refusal: Refusal | None
    """When observing, the request has entered all the same."""
    headers: dict[str, str]


class TenantLimits:
    def __init__(self) -> None:
        self._name = os.urandom(8).hex()
        """It outlasts a reload, since a new URL may be that of the same store."""
        self._limiters = Limiters()
        self._tickets: dict[Hashable, str] = {}
        """Each one's tenant."""
        self._settings = LimitSettings()
        self._sharing: Sharing | None = None

    async def configure(self, settings: LimitSettings) -> None:
        """Tries a new store once, so that a gate which has just started knows what its tenants have used."""
        if settings == self._settings:
            return
        if (old := self._sharing) is not None:
            self._sharing = None
            await old.close()
        self._settings = settings
        if settings.store is not None:
            from kvgate.limits.store import Store  # Its client is slow to import, and few gates need it.

            self._sharing = Sharing(Store(settings, self._name), self._limiters)
            await self._sharing.tried.wait()

    async def close(self) -> None:
        await self.configure(LimitSettings())

    async def enter_request(self, ticket: Hashable, tenant: Tenant, *, observing: bool) -> LimitCheck:
        """Under the limits on requests at once and in a minute."""
        limiter = self._limiters.of(tenant)
        self._tickets[ticket] = tenant.name
        enter = partial(limiter.enter_request, ticket, observing=observing)
        return await self._decide(ticket, {PLACES: 1, REQUESTS: 1}, enter, observing=observing)

    async def enter_tokens(self, ticket: Hashable, cost: Cost, *, observing: bool) -> LimitCheck:
        """Under the limit on tokens, once `enter_request` has let it in."""
        if ticket not in self._tickets:
            return LimitCheck(None, {})
        limiter = self._limiters[self._tickets[ticket]]
        charge = limiter.estimate(cost)
        enter = partial(limiter.enter_tokens, ticket, charge, observing=observing)
        return await self._decide(ticket, {TOKENS: charge.tokens}, enter, observing=observing)

    def leave(self, ticket: Hashable, record: RequestRecord | None) -> None:
        """Harmless to repeat. Without a record, the request's estimate stands."""
        if (tenant := self._tickets.pop(ticket, None)) is not None:
            self._limiters[tenant].leave(ticket, None if record is None else _used(record), monotonic())
            if self._sharing is not None:
                self._sharing.report(tenant)

    def store_is_up(self) -> bool | None:
        """None if there is no store."""
        return None if self._sharing is None else self._sharing.is_up

    async def _decide(
        self,
        ticket: Hashable,
        amounts: dict[str, float],
        enter: Callable[[float], Refusal | None],
        *,
        observing: bool,
    ) -> LimitCheck:
        tenant = self._tickets[ticket]

        def decide(now_s: float) -> LimitCheck:
            refusal = enter(now_s) if ticket in self._tickets else None  # It may have left meanwhile.
            return LimitCheck(refusal, {} if observing else _headers(self._limiters[tenant], now_s))

        if self._sharing is None:
            return decide(monotonic())
        return await self._sharing.claim(tenant, amounts, decide)


def _used(record: RequestRecord) -> Used:
    """Unlike a bill, it counts a prefill that was abandoned."""
    if not record.was_served:
        return Used()
    hit_is_told = record.counted_cached_tokens is not None and not record.sliced_tokens
    return Used(record.prompt_tokens, record.cached_tokens, record.answer_tokens, hit_is_told)


def _headers(limiter: Limiter, now_s: float) -> dict[str, str]:
    headers = {}
    for unit, bucket in (("requests", limiter.requests), ("tokens", limiter.tokens)):
        if bucket.per_minute is not None:
            headers[f"x-ratelimit-limit-{unit}"] = str(bucket.per_minute)
            headers[f"x-ratelimit-remaining-{unit}"] = str(
                max(int(bucket.per_minute - bucket.used(now_s)), 0)
            )
            headers[f"x-ratelimit-reset-{unit}"] = (
                f"{math.ceil(bucket.wait_s(math.inf, now_s) * 1e3) / 1e3:.10g}s"
            )
    return headers
