"""Asks an engine whether it would reject a request, before that request waits or has chunks prefilled.

No engine has a route that only validates. But each checks a request before it queues it, so a copy with
one more fault, of the kind that is checked last, costs no GPU work and tells whether there is an earlier
one. The copy's reply is never shown: the request itself is then sent, and gets the engine's own error.
"""

import asyncio
import logging
from collections.abc import Awaitable, Hashable
from dataclasses import dataclass, field
from time import monotonic

from cachetools import LRUCache, TTLCache

from kvgate.backends.adapter import DRY_RUN_MARK, DryRun
from kvgate.protocol.errors import GateError
from kvgate.routes.loose import with_fields
from kvgate.routes.usage import says_queue_is_full
from kvgate.transport.errors import UpstreamError
from kvgate.worker.connections import Connections
from kvgate.worker.context import RequestContext
from kvgate.worker.fleet import WorkerBackend, WorkerFleet
from kvgate_policies.request import Outcome

logger = logging.getLogger(__name__)

DRY_RUN_TIMEOUT_S = 2.0
_REST_S = 60.0
_MAX_KINDS = 4096
_MAX_BACKENDS = 4096
_REJECTIONS = (400, 404, 422)
# In a stream, the error would come after a 200, and with a traceback in the engine's log.
_PLAIN_REPLY = {"stream": False, "stream_options": None, "store": False}


@dataclass(slots=True)
class _Kind:
    """Requests with the same options. Once the engine has found no fault in one, no other is tried
    until its stream is about to be opened.
    """

    is_valid: bool = False
    asking: asyncio.Lock = field(default_factory=asyncio.Lock)


class DryRuns:
    def __init__(self, fleet: WorkerFleet, connections: Connections) -> None:
        self._fleet = fleet
        self._connections = connections
        self._kinds: LRUCache[Hashable, _Kind] = LRUCache(_MAX_KINDS)
        self._resting: TTLCache[str, None] = TTLCache(_MAX_BACKENDS, _REST_S, monotonic)

    async def objector(
        self, context: RequestContext, body: bytes, *, trusts_its_kind: bool
    ) -> WorkerBackend | None:
        """The backend that would reject this body, if there is a sign of one. A request is tried once."""
        # One that is misjudged passes every check, so none that could crash an engine is judged.
        if context.parsed.options_digest is None or context.parsed.prompt_logprobs is not None:
            return None
        if (kind := self._kinds.get(key := _kind_of(context))) is None:
            kind = self._kinds[key] = _Kind()
        if kind.is_valid and trusts_its_kind:
            return None  # Without waiting for the lock, which streams that are about to open may hold.
        async with kind.asking:
            is_judged = context.had_dry_run or (kind.is_valid and trusts_its_kind)
            if is_judged or (judge := self._judge(context)) is None:
                return None
            context.had_dry_run = True
            is_valid = await self._try(context, body, *judge)
            kind.is_valid = bool(is_valid)
        return judge[0] if is_valid is False else None

    async def confirm(self, backend: WorkerBackend, relaying: Awaitable[Outcome]) -> None:
        """Follow the request itself, sent past the queue so that the client gets the engine's own words."""
        why = "it rejected a copy of a request, and not the request"
        # An error comes soon. Without this, misjudged requests would pass the queue until one had ended.
        doubt = asyncio.get_running_loop().call_later(DRY_RUN_TIMEOUT_S, self._rest, backend, why)
        try:
            if await relaying is Outcome.COMPLETED:
                self._rest(backend, why)
        finally:
            doubt.cancel()

    def _judge(self, context: RequestContext) -> tuple[WorkerBackend, DryRun] | None:
        """Of those that might get the request, the one with the longest context."""
        for backend in self._fleet.serving(context.model.name):
            adapter, info = backend.adapter, backend.facts
            if not (backend.up and adapter and info) or backend.name in self._resting:
                continue
            is_longest = any(
                pool.max_model_len == context.model.max_model_len for pool in info.pools.values()
            )
            is_judge = backend.name == context.pinned_to if context.pinned_to else is_longest
            if is_judge and (dry_run := adapter.dry_run(info)):
                return backend, dry_run
        return None

    async def _try(
        self, context: RequestContext, body: bytes, backend: WorkerBackend, dry_run: DryRun
    ) -> bool | None:
        """Whether the added fault was the first that the engine found. None if that cannot be told."""
        body = with_fields(body, _PLAIN_REPLY | dict(dry_run.fields))
        try:
            async with asyncio.timeout(DRY_RUN_TIMEOUT_S):
                sending = self._connections.send(context, backend, dry_run.rank, "POST", context.target, body)
                with await sending as reply:
                    error = await reply.read(len(body) * 16 + (1 << 20))  # An error may quote the request.
        except (TimeoutError, UpstreamError, GateError):
            self._rest(backend, "it gave no reply in time")
            return None
        if reply.status not in _REJECTIONS:
            if not says_queue_is_full(error):
                self._rest(backend, f"it answered {reply.status}")
            return None
        return b"%d" % DRY_RUN_MARK in error

    def _rest(self, backend: WorkerBackend, why: str) -> None:
        logger.debug("%s gets no dry runs for %g s: %s", backend.name, _REST_S, why)
        self._resting[backend.name] = None


def _kind_of(context: RequestContext) -> Hashable:
    """Lengths count only by whether they pass the context. What follows is for the engine to say."""
    cost, limit = context.record.cost, context.model.max_model_len
    assert cost is not None
    prompt, answer = cost.longest_prompt_tokens, context.parsed.max_tokens or 0
    too_long = prompt >= limit, answer > limit, prompt + answer > limit
    return context.model, context.route.path, context.parsed.options_digest, cost.exact, too_long
