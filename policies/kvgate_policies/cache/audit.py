"""Holds the hits that the gate expects against those that the engine counts.

Chunks that miss multiply the work, and leases that miss make others wait for nothing. So either stops for a
while, for the tenant whose prompts missed and for no other.
"""

import math
from typing import Literal, NamedTuple

from kvgate_policies import tuning
from kvgate_policies.cache.host_tier import HostTier
from kvgate_policies.request import Request

Use = Literal["chunks", "leases"]


class Expected(NamedTuple):
    """Of one prefill."""

    tenant: str
    hit_tokens: int
    use: Use | None = None
    promised_tokens: int = 0
    """What its chunks or its lease should have kept for it."""
    prompt_tokens: int = 0
    host_depth_blocks: int = 0
    """Set if it tests the size of a tier."""


class HitAudit:
    def __init__(self, tier: HostTier) -> None:
        self.lease_hit_rate: float | None = None
        self._tier = tier
        self._sent: dict[Request, Expected] = {}
        self._ended: list[Expected] = []
        self._due: list[Expected] = []
        """Those that had ended by the last scrape, so that the next must have their hits."""
        self._unclaimed_tokens = 0.0
        self._misses: dict[tuple[Use, str], float] = {}
        self._resume_s: dict[tuple[Use, str], float] = {}

    def allows(self, use: Use, tenant: str, now_s: float) -> bool:
        return now_s >= self._resume_s.get((use, tenant), -math.inf)

    def stopped(self, use: Use, now_s: float) -> list[str]:
        """The tenants for which it is."""
        return [
            tenant for each, tenant in self._resume_s if each == use and not self.allows(use, tenant, now_s)
        ]

    def expect(self, request: Request, expected: Expected) -> None:
        self._sent[request] = expected

    def confirm(self, request: Request, now_s: float, told_tokens: int | None = None) -> None:
        """Its prefill has ended, and its reply may have told its hit."""
        if (expected := self._sent.pop(request, None)) is None:
            return
        if told_tokens is not None:
            self._judge(expected, told_tokens, now_s)
            expected = Expected(expected.tenant, told_tokens)
        if len(self._ended) < tuning.MEMORY_REQUESTS:  # scrapes may have stopped
            self._ended.append(expected)

    def forget(self, request: Request) -> None:
        """One that was never prefilled says nothing of the cache."""
        self._sent.pop(request, None)

    def count(self, hit_tokens: int | None, now_s: float) -> None:
        """Take the hits since the last scrape, in every tier. One is counted as its prefill begins."""
        due, self._due, self._ended = self._due, self._ended, []
        owed = sum(each.hit_tokens for each in due)
        seen = owed if hit_tokens is None else hit_tokens + self._unclaimed_tokens
        for each in due:
            self._judge(each, each.hit_tokens * min(seen / (owed or 1), 1.0), now_s)
        to_come = sum(each.hit_tokens for each in (*self._due, *self._sent.values()))
        self._unclaimed_tokens = min(max(seen - owed, 0), to_come)
        self._tier.grow(max(seen - owed - to_come, 0))

    def note(self, use: Use, tenant: str, now_s: float, *, hit: bool) -> None:
        # Chunks must nearly always hit to pay, and leases only more often than not.
        most, credit = tuning.TRUSTED_SAMPLES, tuning.CHUNK_HIT_CREDIT
        if use == "leases":
            most, credit = tuning.SETTLED_SAMPLES, 1.0
        misses = self._misses.pop((use, tenant), 0.0) + (-credit if hit else 1)
        if misses >= most:
            self._resume_s = {key: at_s for key, at_s in self._resume_s.items() if at_s > now_s}
            self._resume_s[use, tenant] = now_s + tuning.AUDIT_COOLDOWN_S
        elif misses > 0:
            self._misses[use, tenant] = misses

    def _judge(self, expected: Expected, hit_tokens: float, now_s: float) -> None:
        if expected.host_depth_blocks:
            self._tier.judge(
                expected.host_depth_blocks, hit=hit_tokens >= tuning.LEASE_FILL * expected.hit_tokens
            )
        elif expected.use:
            self.note(expected.use, expected.tenant, now_s, hit=hit_tokens >= expected.promised_tokens / 2)
        if expected.use == "leases":
            rate = hit_tokens / expected.prompt_tokens
            mean = rate if self.lease_hit_rate is None else self.lease_hit_rate
            self.lease_hit_rate = mean + (rate - mean) / tuning.MEMORY_SAMPLES
