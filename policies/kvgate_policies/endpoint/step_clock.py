"""An engine's step count. Every decoding sequence gains a token a step, so one clock follows them all.

Streams drive it while there are any, by their events; otherwise time does. Either way the engine's
own token counter corrects it, since an event is not always a token.
"""

from itertools import islice

from msgspec import Struct

from kvgate_policies import tuning
from kvgate_policies.endpoint.allocation import Allocation
from kvgate_policies.predictors.latency import Interval, LatencyPredictor, Work
from kvgate_policies.request import Request


class Mark(Struct):
    """A moment, and all that the engine had done by then."""

    at_s: float
    work: Work
    prefills: int
    steps: float
    context_read: float

    def until(self, end: "Mark", steps: float, leads: int = 0) -> Interval:
        """The interval to a later mark, in which the engine is known to have made so many steps."""
        context_tokens = (end.context_read - self.context_read) * steps / max(end.steps - self.steps, 1)
        decode_steps = max(steps - (end.prefills - self.prefills), 0)
        return Interval(end.at_s - self.at_s, end.work.minus(self.work), leads, decode_steps, context_tokens)


class Decode(Struct):
    """One request's decoding."""

    allocation: Allocation
    sent: Mark
    first_step: float
    began_s: float
    recorded_tokens: float = 0.0
    """How much of its output the length predictor has been told of."""


class StepClock:
    def __init__(self, latency: LatencyPredictor) -> None:
        self.steps = 0.0
        self.decoding: dict[Request, Decode] = {}
        self.sequences = 0
        self.context_read = 0.0
        """The context of every sequence, summed over every step so far."""
        self._latency = latency
        self._context_at_step_zero = 0.0
        self._ticks = 0
        self._streams: dict[Request, None] = {}
        self._references: dict[Request, int] = {}
        """The streams that drive the clock, with the tick at which each would have had no events."""
        self._decode_s = 0.0
        self._steps_since_scrape = 0.0
        self._tokens_since_scrape = 0.0

    @property
    def has_streams(self) -> bool:
        return bool(self._streams)

    @property
    def context_tokens(self) -> float:
        return max(self._context_at_step_zero + self.sequences * self.steps, 0.0) if self.sequences else 0.0

    @property
    def step_s(self) -> float:
        return self._latency.step_s(self.context_tokens)

    def generated(self, request: Request) -> float:
        """Tokens so far in each of its outputs."""
        if (decode := self.decoding.get(request)) is None:
            return 0.0
        tokens = max(self.steps - decode.first_step + 1, request.events / decode.allocation.sequences)
        return min(tokens, decode.allocation.max_tokens)

    def join(self, request: Request, decode: Decode) -> None:
        self.decoding[request], sequences = decode, decode.allocation.sequences
        self.sequences += sequences
        self._context_at_step_zero += decode.allocation.context_tokens - sequences * decode.first_step
        self._tokens_since_scrape += sequences
        if request.streamed and sequences == 1:
            self._streams[request] = None
            if len(self._references) < tuning.REFERENCE_STREAMS:
                self._choose_references()

    def leave(self, request: Request) -> Decode:
        decode = self.decoding.pop(request)
        sequences = decode.allocation.sequences
        self.sequences -= sequences
        self._context_at_step_zero -= decode.allocation.context_tokens - sequences * decode.first_step
        self._streams.pop(request, None)
        if self._references.pop(request, None) is not None:
            self._choose_references()
        return decode

    def advance(self, decode_s: float) -> None:
        """`decode_s` is the time so far that did not go to prefill."""
        if self._streams:
            told = sorted([since + request.events for request, since in self._references.items()])
            ticks = max(self._ticks, told[(len(told) - 1) // 2])
            steps, self._ticks = float(ticks - self._ticks), ticks
            if len(told) < tuning.REFERENCE_STREAMS:
                self._choose_references()
        else:
            steps = max(decode_s - self._decode_s, 0.0) / self.step_s if self.sequences else 0.0
        self._decode_s = decode_s
        if steps:
            self._add(steps)
            self._steps_since_scrape += steps
            self._tokens_since_scrape += steps * self.sequences

    def correct(self, generated_tokens: int | None) -> None:
        """Take the engine's count since the last call, or None if it cannot be relied on."""
        if generated_tokens is not None and self.sequences:
            missed = (generated_tokens - self._tokens_since_scrape) / self.sequences
            if not self._streams:
                self._add(max(missed, -self._steps_since_scrape))
            elif missed > tuning.SCRAPE_SKEW_STEPS:
                self._add(missed)
        self._steps_since_scrape = self._tokens_since_scrape = 0.0

    def _choose_references(self) -> None:
        """The oldest streams, as the last to be preempted, once they are past their opening events."""
        for request in islice(self._streams, tuning.REFERENCE_STREAMS):
            if request.events >= tuning.OPENING_EVENTS or not self._references:
                self._references.setdefault(request, self._ticks - request.events)

    def _add(self, steps: float) -> None:
        self.context_read += steps * self.context_tokens
        self.steps += steps
