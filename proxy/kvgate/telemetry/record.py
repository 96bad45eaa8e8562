"""What happened to one request. The handler fills it in, and hands it to `Telemetry.finish`."""

import hashlib
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from kvgate_policies.cost import Cost
from kvgate_policies.decisions import Congestion, Reason
from kvgate_policies.endpoint.info import EndpointId
from kvgate_policies.request import Outcome, Priority, Usage, Wait
from kvgate_policies.settings import Slo


class Ending(StrEnum):
    """The `outcome` of metrics and the log: the scheduler's outcomes, and two that the gate decides alone."""

    COMPLETED = "completed"
    CANCELLED = "cancelled"
    OVERLOADED = "overloaded"
    FAILED = "failed"
    REFUSED = "refused"
    INVALID = "invalid"


WORKER_DIED = "worker_died"
PRIORITY_NAMES = {priority: priority.name.lower() for priority in Priority}
_ENDINGS = {outcome: Ending[outcome.name] for outcome in Outcome}
_NO_LEVELS = Slo()
_TENANT_LIMITS = (Reason.CONCURRENCY_LIMIT, Reason.REQUEST_RATE_LIMIT, Reason.TOKEN_RATE_LIMIT)


def public_id(secret: str) -> str:
    """Names a key or a session in the log. Whoever has the original can work it out, with `sha256sum`."""
    return hashlib.sha256(secret.encode("utf-8", "surrogatepass")).hexdigest()[:12]


class Tokens(NamedTuple):
    prompt: int = 0
    cached: int = 0
    """A part of `prompt`."""
    answer: int = 0


class SpanIds(NamedTuple):
    """Of the gate's own span for a request."""

    trace_id: int
    span_id: int
    parent_id: int | None
    flags: int

    @property
    def traceparent(self) -> str:
        """Makes it the parent of the engine's."""
        return f"00-{self.trace_id:032x}-{self.span_id:016x}-{self.flags:02x}"


@dataclass(slots=True)
class RequestRecord:
    """Moments are in seconds from the request's arrival. Client text is cut to length later."""

    request_id: str
    route: str
    arrived_at: float = field(default_factory=time.time)
    """Unix time. Telemetry may be told long after `duration_s`, as it is of a background response."""
    model: str = ""
    asked_model: str = ""
    """What the client called it, which may be no model at all, and so is never a label."""
    tenant: str = "default"
    key_id: str | None = None
    session_id: str | None = None
    """The `public_id` of the first id that the client sent for its session."""
    priority: Priority = Priority.STANDARD
    slo: Slo = field(default_factory=Slo)
    is_background: bool = False
    streamed: bool = False
    traceparent: str | None = None
    """The client's."""
    span: SpanIds | None = None
    cost: Cost | None = None
    """The whole request's, and the exact one if that came later. None if it was never priced."""
    excess_tokens: int = 0
    """If that is a bound, how far it is likely to be above the count."""

    waits_s: Mapping[Wait, float] = field(default_factory=dict)
    """In the order in which it first met each. Of a split request, those of its first part."""
    would: Reason | Wait | None = None
    """Under `observe`, why an enforcing gate would have refused or held it."""
    pool: EndpointId | None = None
    session_serial: int | None = None
    is_resident: bool = False
    host_cached_tokens: int = 0
    slices: int = 0
    sliced_tokens: int = 0
    parts: int = 1

    status: int | None = None
    """The HTTP status sent to the client; None if it left first."""
    outcome: Outcome = Outcome.CANCELLED
    refusal_code: str | None = None
    """Set when the gate itself answered with an error: the `code` that the client saw."""
    failure_code: str | None = None
    """The `code` that the client saw if its answer failed or was cut short."""
    retry_after_s: float | None = None
    congestion: Congestion | None = None
    sent_s: float | None = None
    """When it, or its first part, last left for an engine."""
    first_token_s: float | None = None
    """Streams only."""
    duration_s: float = 0.0
    stall_s: float = 0.0
    """The longest silence of a stream after its first token."""
    usage: Usage | None = None
    counted_cached_tokens: int | None = None
    """By the engine, and without the gate's own chunks."""
    estimated_cached_tokens: int = 0
    uncounted_prompt_tokens: int = 0
    """Of the request, or those of its parts, that ran and have no usage."""
    estimated_answer_tokens: int = 0
    """Their events, or the steps that went by."""

    @property
    def wait_s(self) -> float:
        return sum(self.waits_s.values(), 0.0)

    @property
    def waited_for(self) -> Wait:
        """What it waited for longest."""
        return max(self.waits_s, key=self.waits_s.__getitem__) if self.waits_s else Wait.NONE

    @property
    def engine_s(self) -> float | None:
        return None if self.pool is None or self.sent_s is None else self.duration_s - self.sent_s

    @property
    def ending(self) -> Ending:
        if self.refusal_code is not None:
            return Ending.REFUSED
        if self.status is not None and 400 <= self.status < 500 and self.status != 429:
            return Ending.INVALID
        return _ENDINGS[self.outcome]

    @property
    def offered_prompt_tokens(self) -> int:
        """What the client sent, whether or not it ran."""
        if self.usage is not None and self.ending is Ending.COMPLETED:
            return self.prompt_tokens
        return self.cost.prompt_tokens - self.excess_tokens if self.cost is not None else 0

    @property
    def prompt_tokens(self) -> int:
        if self.usage is not None:
            return self.usage.prompt_tokens + self.uncounted_prompt_tokens
        if self.parts > 1 and self.uncounted_prompt_tokens:
            return self.uncounted_prompt_tokens
        return self.offered_prompt_tokens

    @property
    def answer_tokens(self) -> int:
        return (self.usage.answer_tokens if self.usage is not None else 0) + self.estimated_answer_tokens

    @property
    def cached_tokens(self) -> int:
        counted = self.counted_cached_tokens
        return min(self.estimated_cached_tokens if counted is None else counted, self.prompt_tokens)

    @property
    def was_served(self) -> bool:
        """Whether an engine worked on it, and neither rejected it nor failed before its first token."""
        if self.first_token_s is not None or self.usage is not None or self.ending is Ending.COMPLETED:
            return True
        return self._was_hung_up and bool(self.pool or self.slices)

    @property
    def _was_hung_up(self) -> bool:
        """To its engine, a worker's death is just that."""
        return self.ending is Ending.CANCELLED or self.failure_code == WORKER_DIED

    @property
    def used(self) -> Tokens:
        """What is billed. As in vLLM's own counters, a prompt counts once its prefill has ended."""
        if not self.was_served:
            return Tokens()
        was_prefilled = self.usage is not None or self.first_token_s is not None or self.answer_tokens > 0
        if self._was_hung_up and not was_prefilled:
            return Tokens(self.sliced_tokens, min(self.cached_tokens, self.sliced_tokens))
        return Tokens(self.prompt_tokens, self.cached_tokens, self.answer_tokens)

    @property
    def estimates(self) -> list[str]:
        """The counts that are not the engine's own."""
        is_counted = self.usage is not None and not self.uncounted_prompt_tokens
        names = [] if is_counted else ["prompt_tokens", "answer_tokens"]
        return names if self.counted_cached_tokens is not None else [*names, "cached_tokens"]

    @property
    def tokens_per_answer(self) -> float:
        """Answers of one request are generated side by side, so its time goes by this."""
        return self.answer_tokens / max(1, self.cost.sequences if self.cost is not None else 1)

    @property
    def is_at_tenant_limit(self) -> bool:
        return self.refusal_code in _TENANT_LIMITS

    def was_on_time(self, *, gate_has_levels: bool = False) -> bool | None:
        """None if nothing was promised. A 503 may come before the request's own levels are looked up."""
        is_judged = self.slo != _NO_LEVELS or (gate_has_levels and self.status == 503)
        return self.went_well() if is_judged else None

    def went_well(self) -> bool | None:
        """Whether it was answered, within any levels that it has. None if the client was the cause."""
        ending = self.ending
        if ending is Ending.COMPLETED:
            return self._kept_pace()
        if ending is Ending.CANCELLED:  # a client that gave up on a late stream was let down
            return False if self.streamed and not self._kept_pace() else None
        if ending is Ending.INVALID or (ending is Ending.REFUSED and self.status not in (429, 503)):
            return None
        if ending is Ending.REFUSED and (self.is_background or self.is_at_tenant_limit):
            return None
        return False

    def _kept_pace(self) -> bool:
        return self.slo.is_met(
            self.prompt_tokens, self.tokens_per_answer, self.first_token_s, self.duration_s, self.stall_s
        )
