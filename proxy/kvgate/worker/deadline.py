"""Limits outside the scheduler: a client's timeout before the queue, and a prefill node's lease."""

import asyncio
from collections.abc import Awaitable
from random import uniform
from time import monotonic
from typing import TypeVar

from kvgate.protocol.errors import GateError
from kvgate.worker.context import RequestContext
from kvgate_policies.decisions import Reason
from kvgate_policies.tuning import CLIENT_TIMEOUT_SHARE

Result = TypeVar("Result")

# vLLM's lease is 30 s. It began before the request came, and only the decode engine can renew it.
_REMOTE_PREFILL_WAIT_S = 25.0
_NOT_COUNTED = "The request could not be checked and counted within the client's timeout. Retry shortly."
_LEASE_ENDS = (
    "There was no room before the prefill node would have freed this request's blocks. Prefill it again."
)


def time_left_s(context: RequestContext, share: float) -> float | None:
    """Until that share of the client's timeout has passed, or None if it named none."""
    if context.client_timeout_s is None:
        return None
    return context.arrived_s + share * context.client_timeout_s - monotonic()


def in_time(context: RequestContext, stage: Awaitable[Result]) -> Awaitable[Result]:
    """The stage, ended by a refusal while the client is still there to hear it."""
    left_s = time_left_s(context, CLIENT_TIMEOUT_SHARE)
    return stage if left_s is None else _within(left_s, stage, _NOT_COUNTED)


def within_lease(context: RequestContext, wait: Awaitable[Result]) -> Awaitable[Result]:
    if not context.parsed.has_remote_prefill:
        return wait
    return _within(context.arrived_s + _REMOTE_PREFILL_WAIT_S - monotonic(), wait, _LEASE_ENDS)


async def _within(left_s: float, stage: Awaitable[Result], message: str) -> Result:
    try:
        async with asyncio.timeout(left_s):
            return await stage
    except TimeoutError:
        raise GateError(429, Reason.QUEUE_TIMEOUT, message, retry_after_s=uniform(1, 3)) from None
