"""One client request as it moves through the gate, and what the client is told about it."""

import asyncio
import math
import os
from collections.abc import Callable, Iterable
from itertools import count
from time import monotonic

from aiohttp import web
from multidict import CIMultiDict

from kvgate.backends.adapter import STEERING_HEADERS
from kvgate.protocol.dialect import Dialect
from kvgate.protocol.refusals import unknown_model
from kvgate.routes.loose import with_fields
from kvgate.routes.parsed import ParsedRequest
from kvgate.routes.session_ids import SESSION_HEADERS
from kvgate.routes.table import Route
from kvgate.telemetry.record import RequestRecord, public_id
from kvgate.tokenize.cost_model import Model
from kvgate.transport.headers import for_engine
from kvgate.transport.progress import Progress
from kvgate.transport.relay import Relay
from kvgate.worker.fleet import WorkerBackend
from kvgate.worker.keys import Account
from kvgate.worker.parts import MergedRelay
from kvgate_policies.cost import Cost, Prompt
from kvgate_policies.request import Names, Request, Usage, Wait

_ADAPTER_HEADER = "X-Amzn-SageMaker-Adapter-Identifier"
_MAX_REQUEST_ID_CHARS = 200
_FINGERPRINT_BYTES = 1 << 20
_tickets = count()


class RequestContext:
    """The annotated attributes are filled in as the handler learns them."""

    __slots__ = (
        "account",
        "arrived_s",
        "body",
        "client_timeout_s",
        "cors_headers",
        "had_dry_run",
        "http",
        "key_is_ours",
        "limit_headers",
        "merged",
        "model",
        "outlived_by",
        "parsed",
        "pinned_to",
        "record",
        "relay",
        "route",
        "ticket",
    )
    account: Account
    parsed: ParsedRequest
    model: Model

    def __init__(self, http: web.BaseRequest, route: Route, relay: Relay, *, key_is_ours: bool) -> None:
        self.ticket = next(_tickets)
        """By which the coordinator knows it."""
        self.http = http
        self.route = route
        self.relay = relay
        self.merged: MergedRelay | None = None
        """Stands before `relay` if the request is split."""
        self.key_is_ours = key_is_ours
        """The client's key is the gate's to check, and must not reach an engine."""
        self.arrived_s = monotonic()
        self.client_timeout_s = _seconds(
            http.headers.get("x-stainless-read-timeout") or http.headers.get("x-stainless-timeout")
        )
        """Python's SDKs send the first, and JavaScript's the second."""
        self.limit_headers: dict[str, str] = {}
        self.cors_headers: dict[str, str] = {}
        self.had_dry_run = False
        self.body = b""
        self.outlived_by: asyncio.Future[None] | None = None
        self.pinned_to: str | None = None
        self.record = RequestRecord(
            _request_id(http), route.name, traceparent=http.headers.get("traceparent")
        )

    @property
    def target(self) -> str:
        return self.http.rel_url.raw_path_qs

    @property
    def authorization(self) -> str | None:
        return self.http.headers.get("Authorization")

    @property
    def fingerprint(self) -> tuple[int, int, int]:
        """Equal for a retry of the same request. Hashing all of a huge body would stall the loop."""
        return len(self.body), hash(self.body[:_FINGERPRINT_BYTES]), hash(self.body[-_FINGERPRINT_BYTES:])

    @property
    def session_ids(self) -> list[str]:
        ids = *map(self.http.headers.get, SESSION_HEADERS), *self.parsed.session_ids
        return list(dict.fromkeys(filter(None, ids)))

    def require_allowed(self, names: Iterable[str | None]) -> None:
        """A tenant's list of models also holds for the adapters that are named in other ways."""
        if self.account.models is not None:
            for name in (*names, *self.http.headers.getall(_ADAPTER_HEADER, ())):
                if name and not self.account.may_use(name):
                    raise unknown_model(name)

    def effective_cost(self, cost: Cost) -> Cost:
        """What the scheduler is asked for: next to nothing, if the engine is sure to reject the request."""
        if self.parsed.will_be_rejected:
            return Cost([Prompt(1)], max_tokens=0, hash_block_tokens=cost.hash_block_tokens)
        return cost

    def scheduler_request(self, cost: Cost, body: bytes, *, committed: bool = False) -> Request:
        """For the scheduler. `body` is the whole request's, or that of one of its parts."""
        record = self.record
        return Request(
            self.model.name,
            self.route.name,
            self.effective_cost(cost),
            monotonic() if committed else self.arrived_s,
            streamed=self.parsed.streamed,
            tenant=self.account.tenant,
            priority=record.priority,
            body_bytes=len(body),
            client_timeout_s=self.client_timeout_s,
            backend=self.pinned_to,
            session_ids=tuple(map(hash, self.session_ids)),
            has_answers=self.parsed.has_answers,
            has_tool_results=self.parsed.has_tool_results,
            committed=committed,
            names=Names(record.request_id, record.key_id, record.session_id),
        )

    def zero_body_priority(self) -> None:
        """Some routes obey the body's `priority` despite the header."""
        if self.parsed.priority:
            self.body = with_fields(self.body, {"priority": 0})

    def authorization_for(self, backend: WorkerBackend) -> str | None:
        return backend.view.settings.authorization if self.key_is_ours else self.authorization

    def headers_for(self, backend: WorkerBackend, rank: int | None = None) -> CIMultiDict[str]:
        """The client's headers, steered to one of the backend's engines if `rank` is given."""
        headers = for_engine(self.http.headers)
        if self.record.span is not None:
            headers["traceparent"] = self.record.span.traceparent
        if self.key_is_ours:
            headers.popall("Authorization", None)
            headers.popall("x-api-key", None)
            if authorization := backend.view.settings.authorization:
                headers["Authorization"] = authorization
        claimed_priority = headers.get("x-vllm-priority")
        for name in STEERING_HEADERS:
            headers.popall(name, None)
        if rank is None:
            return headers
        headers.update(backend.headers(rank, self.record.priority))
        if self.merged is not None:
            self.merged.name_part(headers)
        # A client that speaks to the engine in its own terms, with the engine's key, is obeyed as before.
        if not self.key_is_ours and "x-priority" not in headers:
            if claimed_priority is not None:
                headers["x-vllm-priority"] = claimed_priority
            elif self.parsed.priority is not None:
                headers.popall("x-vllm-priority", None)
        return headers

    def explanation(self) -> dict[str, str]:
        """Reply headers. Cache hits and chunks stay out: they would tell what others have sent."""
        record = self.record
        headers = {"x-request-id": record.request_id, **self.limit_headers}
        if self.route.dialect is Dialect.ANTHROPIC:
            headers["request-id"] = record.request_id
        if (cost := record.cost) is not None:
            limit = "" if cost.max_tokens is None else f", answer_limit={cost.max_tokens}"
            prompt = "prompt_tokens" if cost.exact else "prompt_tokens_estimate"
            headers["x-kvgate-price"] = f"{prompt}={cost.prompt_tokens}{limit}, sequences={cost.sequences}"
            headers["x-kvgate-wait-ms"] = str(round(record.wait_s * 1000))
            reason = Wait.PREFILL if record.waited_for is Wait.SLICES else record.waited_for
            headers["x-kvgate-reason"] = record.refusal_code or reason.value
        if record.would is not None:
            headers["x-kvgate-would"] = record.would.value
        return headers

    def own_headers(self) -> dict[str, str]:
        """For a reply whose head is the gate's, and not an engine's."""
        return self.explanation() | self.cors_headers

    def note_session(self) -> None:
        if ids := self.session_ids:
            self.record.session_id = public_id(ids[0])

    def note_stream(self, progress: Progress) -> None:
        record = self.record
        record.stall_s = max(record.stall_s, progress.worst_gap_s)
        if record.first_token_s is None and progress.first_token_s is not None:
            record.first_token_s = progress.first_token_s - self.arrived_s

    def when_over(self, callback: Callable[[], None]) -> None:
        """Now, unless the engine goes on with the request after its reply."""
        if self.outlived_by is None:
            callback()
        else:
            self.outlived_by.add_done_callback(lambda _: callback())

    def note_usage(self, usage: Usage) -> None:
        if (so_far := self.record.usage) is not None:
            usage = Usage(
                so_far.prompt_tokens + usage.prompt_tokens, so_far.answer_tokens + usage.answer_tokens
            )
        self.record.usage = usage


def _request_id(http: web.BaseRequest) -> str:
    given = http.headers.get("x-request-id")
    if given and len(given) <= _MAX_REQUEST_ID_CHARS and given.isascii() and given.isprintable():
        return given
    return os.urandom(12).hex()


def _seconds(header: str | None) -> float | None:
    if header is None:
        return None
    try:
        seconds = float(header)
    except ValueError:
        return None
    return seconds if 0 < seconds < math.inf else None
