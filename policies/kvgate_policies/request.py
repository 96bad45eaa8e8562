"""A request as the scheduler knows it: what it asks for, and how far it has got."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum, StrEnum, auto
from itertools import count
from typing import TYPE_CHECKING, NamedTuple

from msgspec import Struct

from kvgate_policies.cost import Cost
from kvgate_policies.endpoint.allocation import Allocation
from kvgate_policies.endpoint.info import EndpointId
from kvgate_policies.predictors.output_length import OutputLengths
from kvgate_policies.settings import Slo, SloOverrides

if TYPE_CHECKING:
    from kvgate_policies.cache.sessions import Session


class RequestStatus(IntEnum):
    NEW = auto()
    WAITING = auto()
    ADMITTED = auto()
    """Its blocks are allocated. Until it is sent, its prompt may go ahead in chunks."""
    PREFILLING = auto()
    DECODING = auto()
    FINISHED = auto()


NEW, WAITING, ADMITTED, PREFILLING, DECODING, FINISHED = RequestStatus

# A request goes back to NEW to be queued afresh: its estimate is stale, or it never reached its engine.
TRANSITIONS = {
    NEW: (WAITING, ADMITTED, FINISHED),
    WAITING: (ADMITTED, NEW, FINISHED),
    ADMITTED: (PREFILLING, NEW, FINISHED),
    PREFILLING: (DECODING, NEW, FINISHED),
    DECODING: (NEW, FINISHED),
    FINISHED: (),
}


class Priority(IntEnum):
    """Lower goes first, as in vLLM."""

    INTERACTIVE = 0
    STANDARD = 1
    BATCH = 2


class Limits(NamedTuple):
    max_concurrent: int | None = None
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None


class Tenant(NamedTuple):
    name: str = "default"
    weight: float = 1.0
    pool_share: float = 1.0
    """The most of a pool that its requests may hold together."""
    slo: SloOverrides | None = None
    default_priority: Priority = Priority.STANDARD
    max_priority: Priority = Priority.INTERACTIVE
    limits: Limits = Limits()

    def priority_for(self, claimed: Priority | None) -> Priority:
        return max(self.default_priority if claimed is None else claimed, self.max_priority)


class Wait(StrEnum):
    """What keeps a request from its engine. docs/policy.md explains each."""

    NONE = "none"
    TURN = "turn"
    MEMORY = "memory"
    PREFILL = "prefill"
    DECODE = "decode"
    SLOTS = "slots"
    SCRATCH = "scratch"
    DRAIN = "drain"
    SHARE = "share"
    BACKEND = "backend"
    SESSION = "session"
    SLICES = "slices"
    RETRY = "retry"


@dataclass(slots=True)
class Waits:
    """The seconds waited for each reason, by a request or by the first place in a line."""

    ended_s: Mapping[Wait, float] = field(default_factory=dict)
    """Leaves out the wait that goes on. It is replaced and never changed, so it may be shared."""
    reason: Wait = Wait.NONE
    since_s: float = 0.0
    behind: "tuple[Waits, Mapping[Wait, float]] | None" = None
    """A line's, and what that had come to at `since_s`. While it is set, it stands in for `reason`."""

    def until(self, now_s: float) -> Mapping[Wait, float]:
        if self.behind:
            line, before = self.behind
            added = [(wait, s - before.get(wait, 0.0)) for wait, s in line.until(now_s).items()]
        elif self.reason is not Wait.NONE:
            added = [(self.reason, now_s - self.since_s)]
        else:
            return self.ended_s
        return {**self.ended_s, **{wait: self.ended_s.get(wait, 0.0) + s for wait, s in added if s > 0}}

    def begin(self, reason: Wait, now_s: float) -> None:
        self.ended_s, self.reason, self.since_s, self.behind = self.until(now_s), reason, now_s, None

    def follow(self, line: "Waits", now_s: float) -> None:
        self.ended_s, self.since_s, self.behind = self.until(now_s), now_s, (line, line.until(now_s))


class Names(NamedTuple):
    """By which an operator looks for a request. They are those of the log."""

    request_id: str = ""
    key_id: str | None = None
    session_id: str | None = None


class Outcome(StrEnum):
    COMPLETED = "completed"
    CANCELLED = "cancelled"
    OVERLOADED = "overloaded"
    FAILED = "failed"

    @classmethod
    def of_status(cls, status: int | None) -> "Outcome":
        """From the engine's HTTP status, or None if the exchange broke."""
        if status == 200:
            return cls.COMPLETED
        if status in (429, 503):
            return cls.OVERLOADED
        return cls.FAILED if status is None or status >= 500 else cls.CANCELLED


class Usage(NamedTuple):
    """The engine's own count, from a reply. Both are totals over the request's sequences."""

    prompt_tokens: int
    answer_tokens: int


class Line(IntEnum):
    """Where a request stands in the queue, by what it lacks."""

    ROOM = auto()
    """A turn that lacks room for a lease. Room is made for it in time."""
    DOOR = auto()
    """The same, for a session that has not been taken on. It gets only the room that falls free."""
    TURN = auto()
    """A turn that lacks only the engines' time."""
    OTHER = auto()
    BACKEND = auto()
    """None that could serve it is up, or the one that has its history is being looked for."""

    def __init__(self, value: int) -> None:
        self.lacks_room = self.name in ("ROOM", "DOOR")
        self.lacks_time = self.name in ("TURN", "OTHER")


class Place(NamedTuple):
    """In its tenant's line, as a request came."""

    ahead: int = 0
    starts: int = 0
    """How many of the tenant's had started by then."""


class Estimate(Struct):
    """What a request will take of its best endpoint, and what follows for its place in the queue."""

    line: Line = Line.BACKEND
    rank: float = math.inf
    """A time: lower goes first. In the line for room, it is when room must be made."""
    deadline_s: float = math.inf
    """When its first token is due."""
    expires_s: float = math.inf
    """When it is refused if it still waits."""
    tokens: float = 0.0
    """Prompt and expected output."""
    engine_s: float = 0.0
    """Its prefill, its copy from host memory, and its share of the steps that its output will take."""
    token_s: float = 0.0
    """What each token of output adds to that."""
    opening: tuple[str, int] | None = None
    """Its tenant, and the first block of its prompt."""
    shared_s: float = 0.0
    """The part of its prefill that another waiting request will do for it."""
    round_s: float = math.inf
    """The engine time by which tenants take turns."""
    sure_tokens: float = 0.0
    """A length that its output will very likely reach, and over which it can make up for a delay."""
    is_big: bool = False
    """It needs so much of a pool that room will hardly come by chance."""
    is_hopeless: bool = False
    """At the door, no wait would get it in."""
    lease_tokens: int = 0
    """The room that it lacks, if it does."""
    overdue_s: float = math.inf
    """When it takes that room from anyone. No client can bring this forward."""
    entry_s: float = 0.0
    """How long the rebuilding of its history will hold up the next turn that needs room."""
    rotation_load: float = 0.0
    """The share of the engines' time that it takes to rebuild such a history once in every wait."""
    cached_on: EndpointId | None = None
    """Of several endpoints, the one that has most of its prompt cached, if any has some."""
    pinned_to: EndpointId | None = None
    """The only one of its model's endpoints that may serve it, if the model has several."""


@dataclass(slots=True, eq=False)
class Request:
    model: str
    route: str
    cost: Cost
    arrived_s: float
    streamed: bool = True
    tenant: Tenant = field(default_factory=Tenant)
    priority: Priority = Priority.STANDARD
    body_bytes: int = 0
    client_timeout_s: float | None = None
    """How long the client said that it would wait for a reply."""
    backend: str | None = None
    """The only backend that can serve it, as for a stored response."""
    session_ids: tuple[int, ...] = ()
    """Hashes of the ids that the client sent for its session, and for the one that began it."""
    has_answers: bool = False
    """Its prompt holds an earlier answer, so an engine may have most of it cached."""
    has_tool_results: bool = False
    """Its prompt holds tool calls and their results, so it is an agent's, and no first turn."""
    committed: bool = False
    """A later part of a request that has begun, which no deadline or full queue may refuse."""
    names: Names = field(default_factory=Names)
    counter: list[int] | memoryview = field(default_factory=lambda: [0])
    """Its one item is `events`. The sender adds to it in place, as a call for each is too dear."""

    # The scheduler alone writes the rest.
    status: RequestStatus = NEW
    slo: Slo = field(default_factory=Slo)
    output_lengths: OutputLengths = field(init=False)
    estimate: Estimate = field(default_factory=Estimate)
    waits: Waits = field(default_factory=Waits)
    allocations: dict[EndpointId, Allocation] = field(default_factory=dict)
    """What it would take on each endpoint that it was tried on."""
    session: "Session | None" = None
    session_endpoint: EndpointId | None = None
    """Where its session has its lease, or room is being made for one."""
    first_try_s: float = field(init=False)
    """Its arrival, or that of the earlier try that it repeats."""
    patience_s: float = math.inf
    """How long its client waited before it hung up on that try."""
    place: Place = field(default_factory=Place)
    is_promised: bool = False
    """Its stream has been opened, so a refusal could only be an error event, which clients do not retry."""
    was_let_in: bool = False
    """Though it came to the door, it will have room made for it."""
    was_leased_early: bool = False
    """Before it was admitted."""
    pool: EndpointId | None = None
    """Names the queue that it waits in, and its tenant's account there."""
    endpoint: EndpointId | None = None
    """Where it runs, once admitted."""
    cached_tokens: int = 0
    """How much of its prompts that endpoint was believed to have cached, before any chunk."""
    host_tokens: int = 0
    """The part of that which was in host memory."""
    generated_tokens: int = 0
    """Over all its outputs, by the engine's steps if not by its count. Set when it is released."""
    attempts: int = 0
    serial: int = field(default_factory=count().__next__)

    @property
    def events(self) -> int:
        """Those of its stream, since the first token."""
        return self.counter[0]

    @property
    def is_queued(self) -> bool:
        return self.status is WAITING

    @property
    def session_serial(self) -> int | None:
        """The same for every turn of one session."""
        return self.session.serial if self.session else None

    @property
    def is_mid_session(self) -> bool:
        """Whether it is a later turn of a session that is worth keeping. Half a job is worth nothing."""
        return self.session is not None and self.session.is_under_way and self.session.keep_s > 0

    @property
    def is_background(self) -> bool:
        """It is meant to wait for spare capacity, so its waiting is no sign of an overload."""
        return self.priority is Priority.BATCH and self.slo.ttft_s is None

    @property
    def waits_for(self) -> Wait:
        return (self.waits.behind[0] if self.waits.behind else self.waits).reason

    def become(self, status: RequestStatus) -> None:
        assert status in TRANSITIONS[self.status], f"{self.status.name} cannot become {status.name}"
        self.status = status
