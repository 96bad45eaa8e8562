"""Holds the stages before the queue to the client's own timeout, as the scheduler holds the queue to it."""

import asyncio
from collections.abc import Awaitable
from random import uniform
from time import monotonic
from typing import TypeVar

from kvgate.protocol.errors import GateError
from kvgate.server.context import RequestContext
from kvgate_policies.decisions import Reason
from kvgate_policies.tuning import CLIENT_TIMEOUT_SHARE

Result = TypeVar("Result")


def time_left_s(context: RequestContext, share: float) -> float | None:
    """Until that share of the client's timeout has passed, or None if it named none."""
    if context.client_timeout_s is None:
        return None
    return context.arrived_s + share * context.client_timeout_s - monotonic()


def in_time(context: RequestContext, stage: Awaitable[Result]) -> Awaitable[Result]:
    """The stage, ended by a refusal while the client is still there to hear it."""
    left_s = time_left_s(context, CLIENT_TIMEOUT_SHARE)
    return stage if left_s is None else _within(left_s, stage)


async def _within(left_s: float, stage: Awaitable[Result]) -> Result:
    try:
        async with asyncio.timeout(left_s):
            return await stage
    except TimeoutError:
        message = "The request could not be checked and counted within the client's timeout. Retry shortly."
        raise GateError(429, Reason.QUEUE_TIMEOUT, message, retry_after_s=uniform(1, 3)) from None
