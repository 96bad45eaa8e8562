"""All that one worker can tell or ask the coordinator. A plain method is told, and a coroutine is asked.

A worker numbers each client's request with a *ticket*, and each submission to the scheduler with a
*serial*, as a split request has several. What it tells arrives in order. All that a ticket holds is
released when the worker closes it, or by `abandon` if the worker dies.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from functools import partial
from hashlib import sha256
from time import monotonic

from kvgate.backends.backend import Fault
from kvgate.backends.control import BackendError
from kvgate.coordinator.coordinator import Coordinator
from kvgate.coordinator.counters import Counters
from kvgate.coordinator.engine_metrics import engine_metrics
from kvgate.coordinator.messages import Notice, Send, Slice, Subscriber
from kvgate.coordinator.ticket import Submitted, Ticket
from kvgate.limits.tenants import LimitCheck
from kvgate.protocol.refusals import SHUTTING_DOWN
from kvgate.telemetry.record import RequestRecord
from kvgate.tokenize.cost_model import Model
from kvgate_policies.cost import Cost
from kvgate_policies.decisions import Decision, Reason, Refusal, Refuse, Start
from kvgate_policies.request import WAITING, Outcome, Request, Tenant, Usage, Wait


class Desk:
    _worker: Subscriber

    def __init__(self, coordinator: Coordinator, counters: Counters) -> None:
        self._coordinator, self._counters = coordinator, counters
        self._driver, self._fleet = coordinator.driver, coordinator.fleet
        self._tickets: defaultdict[int, Ticket] = defaultdict(Ticket)
        self._submitted: dict[int, Submitted] = {}

    def attach(self, worker: Subscriber) -> None:
        self._worker = worker
        self._coordinator.subscribe(worker)

    # A ticket

    async def enter_request(self, ticket: int, tenant: Tenant) -> LimitCheck:
        limits, observing = self._coordinator.limits, self._coordinator.observing
        return await limits.enter_request(self._tickets[ticket], tenant, observing=observing)

    async def enter_tokens(self, ticket: int, cost: Cost) -> LimitCheck:
        limits, observing = self._coordinator.limits, self._coordinator.observing
        return await limits.enter_tokens(self._tickets[ticket], cost, observing=observing)

    async def enter_route(self, ticket: int, route: tuple[str, str], limit: int) -> bool:
        """False if it already has so many requests in flight."""
        in_flight = self._coordinator.in_flight_by_route
        if in_flight[route] >= limit:
            return False
        in_flight[route] += 1
        self._tickets[ticket].releases.append(partial(in_flight.subtract, [route]))
        return True

    def pass_to(self, ticket: int, name: str) -> None:
        """Work that is not scheduled also keeps a backend that was removed from counting as drained."""
        if backend := self._fleet.backends.get(name):
            backend.passing.add(held := self._tickets[ticket])
            held.releases.append(partial(backend.passing.discard, held))

    def close(self, ticket: int, record: RequestRecord | None) -> None:
        if (held := self._tickets.pop(ticket, None)) is not None:
            for serial in held.submitted:
                del self._submitted[serial]
            for release in held.releases:
                release()
            if record is not None:
                held.complete(record)
            self._coordinator.limits.leave(held, record)
        if record is not None:
            self._coordinator.telemetry.finish(record)

    def abandon(self) -> None:
        """The worker has died, and with it its connections, so the engines drop its requests."""
        self._coordinator.workers.remove(self._worker)
        records = {ticket: held.record_of_loss() for ticket, held in self._tickets.items()}
        # Those that wait go first, or they would be given the room of the others.
        for submitted in sorted(
            self._submitted.values(), key=lambda each: each.request.status is not WAITING
        ):
            submitted.is_uncounted |= submitted.request.endpoint is not None
            submitted.land(Outcome.CANCELLED)
            self._driver.finish(submitted.request, Outcome.CANCELLED)
        for ticket, record in records.items():
            self.close(ticket, record)

    # A submission

    async def accepts_bound(self, request: Request) -> bool:
        return self._driver.scheduler.accepts_bound(request, monotonic())

    async def partition(self, request: Request) -> list[range]:
        return self._driver.scheduler.partition(request)

    def submit(
        self, ticket: int, serial: int, request: Request, fingerprint: Hashable, is_opened: bool
    ) -> None:
        submitted, earlier = Submitted(request, fingerprint), self._tickets[ticket].submitted
        if earlier and not request.committed:  # It is submitted afresh, and keeps its waits and its promise.
            request.waits.ended_s = next(reversed(earlier.values())).request.waits.ended_s
            request.is_promised = is_opened
        earlier[serial] = self._submitted[serial] = submitted
        if self._coordinator.draining and not request.committed:
            self._notify(serial, SHUTTING_DOWN)
        elif not self._coordinator.observing and (refusal := self._fleet.held_back(request, fingerprint)):
            self._notify(serial, refusal)
        else:
            self._driver.submit(request, partial(self._carry_out, serial))
            if request.is_queued and not submitted.flying_to:  # A probe leaves it in the queue.
                self._notify(serial, None)

    def update_cost(self, serial: int, cost: Cost) -> None:
        if submitted := self._submitted.get(serial):  # A count may outlast its request.
            self._driver.update_cost(submitted.request, cost)

    async def promise(self, serial: int) -> bool:
        """Whether its stream may be opened. If not, it has been sent a refusal."""
        request = self._submitted[serial].request
        return request.is_promised or self._driver.promise(request)

    async def waits_s(self, serial: int) -> Mapping[Wait, float]:
        return self._submitted[serial].request.waits.until(monotonic())

    def slice_ended(self, serial: int, outcome: Outcome, ok: bool, cached_tokens: int | None) -> None:
        submitted = self._submitted[serial]
        submitted.land(outcome)
        self._driver.chunk_ended(submitted.request, ok=ok, cached_tokens=cached_tokens)

    def first_token(self, serial: int, slot: int) -> None:
        request = self._submitted[serial].request
        request.counter = self._counters[slot]
        self._driver.first_token(request)

    def exchange_ended(self, serial: int, outcome: Outcome, events: int, was_accepted: bool) -> None:
        submitted = self._submitted[serial]
        submitted.request.counter = [events]
        if was_accepted and submitted.flying_to:
            self._coordinator.vacancies.note(submitted.flying_to.name)
        submitted.land(outcome)

    async def wait_for_vacancy(self, serial: int, backend: str) -> bool:
        return await self._coordinator.vacancies.wait(backend, self._submitted[serial].request)

    async def retry(self, serial: int, is_opened: bool) -> bool:
        """Queue it again, as no engine has begun it. False if it has been tried too often."""
        submitted = self._submitted[serial]
        submitted.land(Outcome.CANCELLED)
        if is_opened:  # Promised now, since one that is back in the queue could be refused instead.
            self._driver.promise(submitted.request)
        return self._driver.retry(submitted.request)

    def finish(self, serial: int, outcome: Outcome, usage: Usage | None, was_admitted: bool) -> None:
        """Harmless to repeat."""
        submitted = self._submitted[serial]
        submitted.is_uncounted = was_admitted and usage is None
        submitted.land(Outcome.CANCELLED)  # The worker may not have seen its last notice.
        self._driver.finish(submitted.request, outcome, usage)

    def _carry_out(self, serial: int, decision: Decision) -> None:
        if isinstance(decision, Refuse):
            self._notify(serial, decision.refusal)
            return
        submitted = self._submitted[serial]
        # An engine may have died of this request's twin while it waited.
        held_back = self._fleet.held_back(submitted.request, submitted.fingerprint)
        if held_back and not self._coordinator.observing:
            self._notify(serial, held_back)
            return
        if backend := self._fleet.backends.get(decision.endpoint.backend):
            submitted.take_off(backend)
        if isinstance(decision, Start):
            self._notify(serial, Send(decision.endpoint), held_back.reason if held_back else decision.would)
        else:
            self._notify(serial, Slice(decision.endpoint, decision.end_token, decision.is_probe))

    def _notify(
        self, serial: int, step: Send | Slice | Refusal | None, would: Reason | Wait | None = None
    ) -> None:
        request = self._submitted[serial].request
        self._worker.notify(
            serial, Notice(step, request.waits.until(monotonic()), request.cached_tokens, would)
        )

    # The backends

    def report(self, name: str, fault: Fault) -> None:
        if backend := self._fleet.backends.get(name):
            backend.report(fault)

    def note_keep_alive(self, name: str, silence_s: float) -> None:
        if backend := self._fleet.backends.get(name):
            backend.note_keep_alive(silence_s)
            self._coordinator.publish()

    async def accepts_key(self, name: str, authorization: str | None) -> bool:
        """Raises `BackendError` if it cannot be asked, unless it knew the client, who may wait for it."""
        accepted = self._coordinator.accepted_keys
        key = name, sha256((authorization or "").encode(errors="surrogatepass")).digest()
        try:
            if (backend := self._fleet.backends.get(name)) is None:
                raise BackendError("the backend has been removed")
            is_accepted = await backend.accepts(authorization)
        except BackendError:
            if key not in accepted:
                raise
            return True
        if is_accepted:
            accepted[key] = True
        else:
            accepted.pop(key, None)
        self._coordinator.publish()
        return is_accepted

    async def find_model(self, name: str | None) -> Model:
        return await self._coordinator.models.find(name)

    async def until_seen_up(self, model: str) -> None:
        await self._coordinator.models.until_seen_up(model)

    async def refresh_models(self) -> None:
        await self._fleet.refresh_models()

    async def engine_metrics(self) -> tuple[int, bytes]:
        return await engine_metrics(self._fleet, self._coordinator.telemetry)

    # What one worker learns, and any may need

    def remember_response(self, response_id: str, backend: str, tokens: int | None) -> None:
        self._coordinator.stored_responses[response_id] = backend, tokens

    async def recall_response(self, response_id: str) -> tuple[str | None, int | None]:
        """Its backend, and the tokens of its whole conversation."""
        return self._coordinator.stored_responses.get(response_id, (None, None))

    def grant_origin(self, origin: str, grants: dict[str, str]) -> None:
        for worker in self._coordinator.workers:
            worker.grant_origin(origin, grants)
