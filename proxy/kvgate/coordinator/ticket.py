"""What the coordinator holds for one client's request, until its worker closes it or dies."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from time import monotonic, time

from kvgate.backends.backend import Backend
from kvgate.telemetry.record import WORKER_DIED, RequestRecord
from kvgate_policies.request import Outcome, Request


@dataclass(slots=True, eq=False)
class Submitted:
    """The request, or one of its parts, as the scheduler was given it."""

    request: Request
    fingerprint: Hashable
    flying_to: Backend | None = None
    """Where it, or one of its slices, is in flight."""
    is_uncounted: bool = False
    """It ran, and its engine told no usage."""

    def take_off(self, backend: Backend) -> None:
        self.flying_to = backend
        backend.sent(self.request, self.fingerprint)

    def land(self, outcome: Outcome) -> None:
        if self.flying_to is not None:
            self.flying_to.ended(self.request, outcome)
            self.flying_to = None


@dataclass(slots=True, eq=False)
class Ticket:
    submitted: dict[int, Submitted] = field(default_factory=dict)
    """By the worker's serial numbers."""
    releases: list[Callable[[], None]] = field(default_factory=list)

    def complete(self, record: RequestRecord) -> None:
        """Add what the scheduler knew of the request."""
        for submitted in self.submitted.values():
            request = submitted.request
            if not request.committed:
                record.waits_s = request.waits.until(monotonic())
            record.slo, record.is_background = request.slo, request.is_background
            record.session_serial = request.session_serial
            record.is_resident = request.session_endpoint is not None
            record.host_cached_tokens += request.host_tokens
            record.estimated_cached_tokens += request.cached_tokens
            if submitted.is_uncounted:
                record.uncounted_prompt_tokens += request.cost.prompt_tokens
                record.estimated_answer_tokens += max(request.events, request.generated_tokens)

    def record_of_loss(self) -> RequestRecord | None:
        """What can be said of it without its worker, if it had reached the scheduler."""
        if not self.submitted:
            return None
        request = next(iter(self.submitted.values())).request
        duration_s = monotonic() - request.arrived_s
        return RequestRecord(
            request.names.request_id,
            request.route,
            arrived_at=time() - duration_s,
            model=request.model,
            tenant=request.tenant.name,
            key_id=request.names.key_id,
            session_id=request.names.session_id,
            priority=request.priority,
            streamed=request.streamed,
            cost=request.cost,
            pool=request.endpoint,
            outcome=Outcome.FAILED,
            failure_code=WORKER_DIED,
            duration_s=duration_s,
        )
