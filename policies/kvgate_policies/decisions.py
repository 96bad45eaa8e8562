"""What the scheduler can decide for a request: any number of `SendChunk`s, then one `Start` or `Refuse`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from kvgate_policies.endpoint.info import EndpointId
from kvgate_policies.request import Request, Wait


class Reason(StrEnum):
    """Why a request was refused. The values are the `code` that clients see."""

    DEADLINE = "deadline_unreachable"
    QUEUE_FULL = "queue_full"
    QUEUE_TIMEOUT = "queue_timeout"
    TOO_MANY_SESSIONS = "too_many_sessions"
    NEVER_FITS = "exceeds_kv_pool"
    SCRATCH = "exceeds_scratch_memory"
    QUARANTINED = "suspected_of_crash"
    NO_BACKEND = "no_backend"
    SHUTTING_DOWN = "shutting_down"
    MODEL_GONE = "model_not_found"
    CONCURRENCY_LIMIT = "concurrency_limit"
    REQUEST_RATE_LIMIT = "request_rate_limit"
    TOKEN_RATE_LIMIT = "token_rate_limit"


class Congestion(NamedTuple):
    """What a refused request was up against. It is for the operator's log, as it tells of others' load."""

    predicted_wait_s: float
    queued_ahead: int
    """In its class and those above."""
    running: int
    """On the endpoint with the soonest room, as are the next two."""
    prefill_backlog_s: float
    pool_usage: float


@dataclass(frozen=True, slots=True)
class Refusal:
    reason: Reason
    message: str
    """Names the numbers that decided it, and what to do."""
    figures: Mapping[str, float] = field(default_factory=dict)
    retry_after_s: float | None = None
    """None when the same request can never succeed."""
    congestion: Congestion | None = None


class Start(NamedTuple):
    """Send the request to this endpoint now."""

    request: Request
    endpoint: EndpointId
    would: Reason | Wait | None = None
    """Under `observe`, why an enforcing gate would have refused or held it."""


class SendChunk(NamedTuple):
    """Send the prompt's ids up to `end_token` to this endpoint, to put them in its prefix cache."""

    request: Request
    endpoint: EndpointId
    end_token: int
    is_probe: bool = False
    """It is sent to learn how much of that is there already, so its reply must tell its hit."""


class Refuse(NamedTuple):
    request: Request
    refusal: Refusal


Decision = Start | SendChunk | Refuse
