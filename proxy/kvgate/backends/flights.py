"""The requests that one backend is working on: signs of its life, and suspects if it dies."""

from collections.abc import Hashable, Iterable, KeysView
from dataclasses import dataclass

from kvgate.backends.quarantine import Attempt, Quarantine
from kvgate_policies.endpoint.info import EndpointMetrics
from kvgate_policies.request import Outcome, Request

_ARRIVAL_S = 2.0  # until then a request may still be in the engine's tokenizer, where no gauge shows it


@dataclass(slots=True)
class _Flight:
    fingerprint: Hashable
    sent_s: float
    engine_prompt_tokens: int | None
    """The engine's counter when the request was sent."""
    seen_started: bool = False
    seen_prefilled: bool = False


class Flights:
    def __init__(self, backend: str, quarantine: Quarantine) -> None:
        self._backend = backend
        self._quarantine = quarantine
        self._flights: dict[Request, _Flight] = {}
        self._past_progress = 0
        self._engine_prompt_tokens: int | None = None

    @property
    def requests(self) -> KeysView[Request]:
        return self._flights.keys()

    def add(self, request: Request, fingerprint: Hashable, now_s: float) -> None:
        self._flights[request] = _Flight(fingerprint, now_s, self._engine_prompt_tokens)

    def end(self, request: Request, outcome: Outcome, now_s: float) -> None:
        flight = self._flights.pop(request, None)
        if flight is None:
            return
        self._past_progress += request.events + (outcome is Outcome.COMPLETED)
        if outcome is Outcome.COMPLETED:
            self._quarantine.served(self._backend, _attempt(request, flight))
        elif outcome is Outcome.FAILED and _may_be_in_prefill(request, flight):
            self._quarantine.failed(self._backend, _attempt(request, flight), now_s)

    def observe(self, readings: Iterable[EndpointMetrics], now_s: float) -> None:
        """A request that does not stream shows the end of its prefill only in the engine's counter."""
        counts = [(reading.prompt_tokens, reading.waiting + reading.deferred) for reading in readings]
        known = [tokens for tokens, _ in counts if tokens is not None]
        self._engine_prompt_tokens = prefilled = sum(known) if known else None
        if prefilled is None or any(waiting for _, waiting in counts):
            return
        for request, flight in self._flights.items():
            if flight.seen_prefilled or flight.engine_prompt_tokens is None:
                continue
            if now_s - flight.sent_s >= _ARRIVAL_S:
                flight.seen_prefilled = prefilled - flight.engine_prompt_tokens >= request.cost.prompt_tokens

    def note_step(self, running_sequences: int) -> None:
        """The engine has moved. It starts requests in order, so those that it runs are the oldest."""
        for request, flight in self._flights.items():
            if running_sequences <= 0:
                return
            flight.seen_started = True
            running_sequences -= request.cost.sequences

    def progress(self) -> int:
        """A number that rises with every stream event and every finished request."""
        return self._past_progress + sum(request.events for request in self._flights)

    def in_prefill(self) -> list[Attempt]:
        return [_attempt(t, flight) for t, flight in self._flights.items() if _may_be_in_prefill(t, flight)]

    def longest_prefill_tokens(self) -> int:
        requests = (t for t, flight in self._flights.items() if _may_be_in_prefill(t, flight))
        return max((request.cost.longest_prompt_tokens for request in requests), default=0)


def _attempt(request: Request, flight: _Flight) -> Attempt:
    return Attempt.of(request.model, flight.fingerprint, request.cost, started=flight.seen_started)


def _may_be_in_prefill(request: Request, flight: _Flight) -> bool:
    # A dying engine's error and its end marker count as events too.
    streaming = request.events > 2 and len(request.cost.prompts) == 1
    return not (streaming or flight.seen_prefilled)
