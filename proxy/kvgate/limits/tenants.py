"""Lets a request in under its tenant's limits, and tells the client where it stands, in OpenAI's headers.

A ticket is any name that the caller gives a request. A caller that has begun `enter_request` must `leave`,
whatever came of it. A tenant without limits needs no call, and one without `tokens_per_minute` needs no
`enter_tokens`.
"""

import math
from collections.abc import Hashable
from time import monotonic
from typing import NamedTuple

from kvgate.telemetry.record import RequestRecord
from kvgate_policies.cost import Cost
from kvgate_policies.decisions import Refusal
from kvgate_policies.queue.limits import Limiter, Limiters, Used
from kvgate_policies.request import Tenant


class Verdict(NamedTuple):
    refusal: Refusal | None
    """When observing, the request has entered all the same."""
    headers: dict[str, str]


class TenantLimits:
    def __init__(self) -> None:
        self._limiters = Limiters()
        self._tickets: dict[Hashable, Limiter] = {}

    async def enter_request(self, ticket: Hashable, tenant: Tenant, *, observing: bool) -> Verdict:
        """Under the limits on requests at once and in a minute."""
        limiter = self._tickets[ticket] = self._limiters.of(tenant)
        refusal = limiter.enter_request(ticket, monotonic(), observing=observing)
        return Verdict(refusal, {} if observing else _headers(limiter))

    async def enter_tokens(self, ticket: Hashable, cost: Cost, *, observing: bool) -> Verdict:
        """Under the limit on tokens, once `enter_request` has let it in."""
        if (limiter := self._tickets.get(ticket)) is None:
            return Verdict(None, {})
        refusal = limiter.enter_tokens(ticket, limiter.estimate(cost), monotonic(), observing=observing)
        return Verdict(refusal, {} if observing else _headers(limiter))

    def leave(self, ticket: Hashable, record: RequestRecord | None) -> None:
        """Harmless to repeat. Without a record, the request's estimate stands."""
        if (limiter := self._tickets.pop(ticket, None)) is not None:
            limiter.leave(ticket, None if record is None else _used(record), monotonic())


def _used(record: RequestRecord) -> Used:
    """Unlike a bill, it counts a prefill that was abandoned."""
    if not record.was_served:
        return Used()
    hit_is_told = record.counted_cached_tokens is not None and not record.slices
    return Used(record.prompt_tokens, record.cached_tokens, record.answer_tokens, hit_is_told)


def _headers(limiter: Limiter) -> dict[str, str]:
    headers, now_s = {}, monotonic()
    for unit, bucket in (("requests", limiter.requests), ("tokens", limiter.tokens)):
        if bucket.per_minute is not None:
            headers[f"x-ratelimit-limit-{unit}"] = str(bucket.per_minute)
            headers[f"x-ratelimit-remaining-{unit}"] = str(max(int(bucket.remaining(now_s)), 0))
            headers[f"x-ratelimit-reset-{unit}"] = (
                f"{math.ceil(bucket.wait_s(math.inf, now_s) * 1e3) / 1e3:.10g}s"
            )
    return headers
