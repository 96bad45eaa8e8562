"""The tenants' limits: on requests at once, and on requests and tokens a minute.

A request enters in two steps, since only the limit on tokens has to wait for its prompt to be counted.
Its tokens are estimated then, and settled as it leaves. Only what the tenant has itself sent before is
taken for cached, or its balance would tell what others have sent.
"""

import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from kvgate_policies import tuning
from kvgate_policies.cache.prefix_cache import Holder, PrefixCache
from kvgate_policies.cost import Cost
from kvgate_policies.decisions import Reason, Refusal
from kvgate_policies.request import Limits, Tenant

_MINUTE_S = 60.0
_MAX_HASHES = 1 << 18
_LIMITS = {
    Reason.CONCURRENCY_LIMIT: ("max_concurrent", "requests at once"),
    Reason.REQUEST_RATE_LIMIT: ("requests_per_minute", "requests a minute"),
    Reason.TOKEN_RATE_LIMIT: ("tokens_per_minute", "tokens a minute"),
}


class TokenBucket:
    """Holds a minute's allowance, and fills evenly. It can be overdrawn."""

    def __init__(self) -> None:
        self.per_minute: int | None = None
        self.was_full_s = -math.inf
        self.unreported = 0.0
        """Taken since the gates that share it were last told."""
        self._used = self._at_s = 0.0

    def used(self, now_s: float) -> float:
        if self.per_minute is None:
            return 0.0
        self._used = max(self._used - (now_s - self._at_s) * self.per_minute / _MINUTE_S, 0.0)
        self._at_s = now_s
        if not self._used:
            self.was_full_s = now_s
        return self._used

    def ceiling(self, amount: float) -> float:
        """The most that may be used for `amount` to pass. What is bigger than the bucket needs it full."""
        return math.inf if self.per_minute is None else max(self.per_minute - amount, 0)

    def wait_s(self, amount: float, now_s: float) -> float:
        if self.per_minute is None:
            return 0.0
        return max(self.used(now_s) - self.ceiling(amount), 0.0) * _MINUTE_S / self.per_minute

    def take(self, amount: float, now_s: float) -> None:
        if self.per_minute is not None:
            self._used = max(self.used(now_s) + amount, 0.0)
            self.unreported += amount

    def adopt(self, used: float, now_s: float) -> None:
        """What all the gates that share it have reported."""
        self._used, self._at_s = max(used + self.unreported, 0.0), now_s


class Charge(NamedTuple):
    """What a request's tokens are expected to come to."""

    cost: Cost
    tokens: float
    seen_tokens: int
    """How much of its prompts the tenant has sent before."""


class Used(NamedTuple):
    """What an engine worked on, which is nothing if the request never ran."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    hit_is_told: bool = False
    """The reply shows `cached_tokens`. Others may have caused a hit, so the balance must show no more."""


@dataclass(slots=True)
class _Entry:
    entered_s: float
    charge: Charge | None = None


class Limiter:
    """One tenant's. A ticket is any name for a request. Unless `observing`, a refused step takes nothing."""

    def __init__(self) -> None:
        self.requests, self.tokens = TokenBucket(), TokenBucket()
        self.limits = Limits()
        self.entries: dict[Hashable, _Entry] = {}
        self.places_elsewhere = 0
        """The tenant's requests at other gates."""
        self._sent = PrefixCache()
        self._answered = 0
        self._mean_output_tokens = float(tuning.USUAL_OUTPUT_TOKENS)
        self._mean_duration_s = 0.0

    def configure(self, limits: Limits) -> None:
        """What has been used stays used."""
        self.limits = limits
        self.requests.per_minute = limits.requests_per_minute
        self.tokens.per_minute = limits.tokens_per_minute

    def enter_request(self, ticket: Hashable, now_s: float, *, observing: bool = False) -> Refusal | None:
        """Refuses by the limit that will hold it longest, so that a retry at the time given is let in."""
        places, place_s = self.limits.max_concurrent, 0.0
        if places is not None and len(self.entries) + self.places_elsewhere >= places:
            place_s = min(max(self._mean_duration_s / places, 1.0), _MINUTE_S)
        refusal = self._refusal(
            *max(
                (place_s, Reason.CONCURRENCY_LIMIT),
                (self.requests.wait_s(1, now_s), Reason.REQUEST_RATE_LIMIT),
            )
        )
        if observing or not refusal:
            self.entries[ticket] = _Entry(now_s)
            self.requests.take(1, now_s)
        return refusal

    def estimate(self, cost: Cost) -> Charge:
        seen_hashes = sum(self._sent.lookup(prompt.block_hashes).gpu for prompt in cost.prompts)
        seen_tokens = seen_hashes * cost.hash_block_tokens * cost.reads_cache
        most = math.inf if cost.max_tokens is None else cost.max_tokens
        output_tokens = min(max(self._mean_output_tokens, cost.min_tokens), most) * cost.sequences
        return Charge(cost, cost.prompt_tokens - seen_tokens + output_tokens, seen_tokens)

    def enter_tokens(
        self, ticket: Hashable, charge: Charge, now_s: float, *, observing: bool = False
    ) -> Refusal | None:
        refusal = self._refusal(self.tokens.wait_s(charge.tokens, now_s), Reason.TOKEN_RATE_LIMIT)
        if observing or not refusal:
            self.entries[ticket] = _Entry(now_s, charge)
            self.tokens.take(charge.tokens, now_s)
        elif self.entries.pop(ticket, None):  # Only a request that passes every limit counts as one.
            self.requests.take(-1, now_s)
        return refusal

    def leave(self, ticket: Hashable, used: Used | None, now_s: float) -> None:
        """Harmless to repeat. If nobody knows what it `used`, its estimate stands."""
        if (entry := self.entries.pop(ticket, None)) is None or used is None:
            return
        if entry.charge is not None:
            self._settle(entry.charge, entry.entered_s, used, now_s)
        if not (used.prompt_tokens or used.output_tokens):
            return
        self._answered = min(self._answered + 1, tuning.MEMORY_REQUESTS)
        self._mean_duration_s += (now_s - entry.entered_s - self._mean_duration_s) / self._answered
        if entry.charge is not None:
            per_output = used.output_tokens / (entry.charge.cost.sequences or 1)
            self._mean_output_tokens += (per_output - self._mean_output_tokens) / self._answered
            self._remember(entry.charge.cost)

    def _refusal(self, wait_s: float, reason: Reason) -> Refusal | None:
        if not wait_s:
            return None
        key, unit = _LIMITS[reason]
        limit = getattr(self.limits, key)
        message = f"Your tenant is at its limit of {limit:,} {unit}. Retry in {math.ceil(wait_s)} s."
        return Refusal(reason, message, {key: limit}, wait_s)

    def _settle(self, charge: Charge, charged_s: float, used: Used, now_s: float) -> None:
        cached_tokens = (
            used.cached_tokens if used.hit_is_told else min(used.cached_tokens, charge.seen_tokens)
        )
        owed_tokens = used.prompt_tokens - cached_tokens + used.output_tokens - charge.tokens
        # If the bucket has filled since, a refund would come out of what other requests have used.
        if owed_tokens > 0 or self.tokens.was_full_s <= charged_s:
            self.tokens.take(owed_tokens, now_s)

    def _remember(self, cost: Cost) -> None:
        holder = Holder([prompt.block_hashes for prompt in cost.prompts])
        self._sent.hold(holder)
        self._sent.send(holder.prompts)
        self._sent.confirm(holder.prompts)
        self._sent.release(holder)
        self._sent.evict(_MAX_HASHES)


class Limiters(defaultdict[str, Limiter]):
    """For each tenant that has had limits. They outlast a reload, so that it forgives nothing."""

    def __init__(self) -> None:
        super().__init__(Limiter)

    def of(self, tenant: Tenant) -> Limiter:
        limiter = self[tenant.name]
        limiter.configure(tenant.limits)
        return limiter
