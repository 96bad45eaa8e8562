"""Keeps this gate's limiters in step with those of other gates, through a store.

The store only keeps totals. Every request is judged by this gate's own limiter, just after that has
adopted them, so the same code judges when the store is down or there is none. In the exchange that
fetches the totals, the store sets aside what each waiting request claims, if it fits. Wherever the limiter
then takes more or less than that, the next report makes up the difference.

One exchange is under way at a time, and carries all that has come up since the last.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from kvgate.limits.messages import PLACES, REQUESTS, TOKENS, BucketReport, Report, StoreError, Totals, Want
from kvgate_policies.queue.limits import Limiter, Limiters, TokenBucket

if TYPE_CHECKING:
    from kvgate.limits.store import Store

logger = logging.getLogger(__name__)

_HEARTBEAT_S = 1.0
"""How often places are renewed, and a store that is down is tried."""
_T = TypeVar("_T")


class _Claim(NamedTuple):
    amounts: dict[str, float]
    decide: Callable[[float], Any]
    decision: asyncio.Future[Any]


class Sharing:
    def __init__(self, store: "Store", limiters: Limiters) -> None:
        self.is_up = False
        self.tried = asyncio.Event()
        self._store = store
        self._limiters = limiters
        self._due: defaultdict[str, list[_Claim]] = defaultdict(list)
        """The tenants of the next exchange, with their claims."""
        self._leased: dict[str, int] = {}
        """The places that the store has this gate down for."""
        self._wake = asyncio.Event()
        self._is_closing = False
        self._task = asyncio.create_task(self._run())

    async def claim(self, tenant: str, amounts: dict[str, float], decide: Callable[[float], _T]) -> _T:
        """Calls `decide` with the time, once the tenant's limiter knows all that it can."""
        if not self.is_up:
            return decide(monotonic())
        decision: asyncio.Future[_T] = asyncio.get_running_loop().create_future()
        self._due[tenant].append(_Claim(amounts, decide, decision))
        self._wake.set()
        return await decision

    def report(self, tenant: str) -> None:
        """Has the store told soon, if its totals for the tenant are no longer true."""
        limiter = self._limiters[tenant]
        has_taken = any(round(bucket.unreported, 3) for bucket in _buckets(limiter).values())
        if self.is_up and (has_taken or _places(limiter) != self._leased.get(tenant, 0)):
            self._due.setdefault(tenant, [])
            self._wake.set()

    async def close(self) -> None:
        """A store that is up is told the rest first."""
        self._is_closing = True
        self._wake.set()
        if not self.is_up:
            self._task.cancel()
        await asyncio.wait([self._task])
        await self._store.aclose()

    async def _run(self) -> None:
        while not self._is_closing:
            try:
                await self._store.connect()
                await self._exchange(self._limiters, is_joining=True)
                logger.info("The tenants' limits are shared through %s.", self._store.name)
                self.is_up = True
                self.tried.set()
                await self._keep_in_step()
            except StoreError as error:
                if self.is_up or not self.tried.is_set():
                    logger.warning(
                        "The limit store %s is down: %s. Meanwhile this gate keeps to the limits alone.",
                        self._store.name,
                        error,
                    )
            finally:
                self._go_alone()
            if not self._is_closing:
                await asyncio.sleep(_HEARTBEAT_S)

    async def _keep_in_step(self) -> None:
        for tenant in self._limiters:  # Requests came and went while it joined.
            self.report(tenant)
        renew_s = monotonic() + _HEARTBEAT_S
        while not self._is_closing:
            with suppress(TimeoutError):
                async with asyncio.timeout(renew_s - monotonic()):
                    await self._wake.wait()
            self._wake.clear()
            renewed = []
            if monotonic() >= renew_s:
                renewed, renew_s = [*self._leased], monotonic() + _HEARTBEAT_S
            await self._exchange(renewed)
        if self._due:
            await self._exchange(())

    async def _exchange(self, also: Iterable[str], *, is_joining: bool = False) -> None:
        batch: dict[str, list[_Claim]] = {tenant: [] for tenant in also} | self._due
        self._due.clear()
        reports = {tenant: _report(self._limiters[tenant], batch[tenant], is_joining) for tenant in batch}
        try:
            replies = await self._store.exchange(reports)
        except StoreError:
            for tenant, claims in batch.items():
                self._due[tenant][:0] = claims
            raise
        for (tenant, claims), totals in zip(batch.items(), replies, strict=True):
            self._adopt(tenant, reports[tenant], totals, now_s := monotonic())
            _decide(claims, now_s)
            self.report(tenant)

    def _adopt(self, tenant: str, report: Report, totals: Totals, now_s: float) -> None:
        limiter = self._limiters[tenant]
        limiter.places_elsewhere = int(totals.before[PLACES])
        for name, bucket in _buckets(limiter).items():
            if name in report.buckets:  # A reload may have added it since.
                bucket.adopt(totals.before[name], now_s)
                bucket.unreported -= totals.taken[name]
        self._leased[tenant] = report.places + int(totals.taken[PLACES])
        if not self._leased[tenant]:
            del self._leased[tenant]

    def _go_alone(self) -> None:
        self.is_up = False
        self.tried.set()
        for limiter in self._limiters.values():
            limiter.places_elsewhere = 0  # Nobody would say when they come free.
        while self._due:
            _decide(self._due.popitem()[1], monotonic())


def _decide(claims: list[_Claim], now_s: float) -> None:
    for claim in claims:
        if not claim.decision.cancelled():
            claim.decision.set_result(claim.decide(now_s))


def _buckets(limiter: Limiter) -> dict[str, TokenBucket]:
    return {REQUESTS: limiter.requests, TOKENS: limiter.tokens}


def _places(limiter: Limiter) -> int:
    return len(limiter.entries) if limiter.limits.max_concurrent else 0


def _report(limiter: Limiter, claims: list[_Claim], is_joining: bool) -> Report:
    report = Report(_places(limiter), is_joining=is_joining)
    for name, bucket in _buckets(limiter).items():
        if bucket.per_minute is not None:
            report.buckets[name] = BucketReport(
                bucket.per_minute, bucket.unreported, bucket.used(monotonic())
            )
        bucket.unreported = 0.0
    report.claims = [_wants(limiter, claim.amounts) for claim in claims]
    return report


def _wants(limiter: Limiter, amounts: dict[str, float]) -> dict[str, Want]:
    """Of whatever has a limit."""
    wants = {
        name: Want(amounts[name], bucket.ceiling(amounts[name]))
        for name, bucket in _buckets(limiter).items()
        if name in amounts and bucket.per_minute is not None
    }
    if PLACES in amounts and (places := limiter.limits.max_concurrent):
        wants[PLACES] = Want(amounts[PLACES], places - amounts[PLACES])
    return wants
