"""Turns what an engine is seen to do into samples for the predictors of latency and output length."""

import math

from kvgate_policies import tuning
from kvgate_policies.endpoint.info import EndpointMetrics
from kvgate_policies.endpoint.prefill_queue import Prefill, PrefillQueue
from kvgate_policies.endpoint.step_clock import Decode, Mark, StepClock
from kvgate_policies.predictors.latency import Interval, LatencyPredictor
from kvgate_policies.request import Request

_RECORD_EVERY_STEPS = 16
"""Bounds the work: recording walks every decoding request."""
_SAMPLE_GAP_S = 0.01
"""Bounds the work: requests that end within a moment of one another say the same thing."""


class Sampler:
    def __init__(self, latency: LatencyPredictor, clock: StepClock, prefills: PrefillQueue) -> None:
        self.token_gap_s = 0.0
        """The time between tokens that outputs have had of late, prefill included."""
        self._latency, self._clock, self._prefills = latency, clock, prefills
        self._stretch: Mark | None = None
        self._engine_queued_s = -math.inf
        """When requests were last seen queueing inside the engine, which spoils their times."""
        self._sampled_s = -math.inf
        self._recorded_step = 0.0
        self._tenant: str | None = None
        """The one whose prefills have ended last."""
        self._slowest_token_s = self._bound_ends_s = math.inf
        """How slow that tenant's samples alone may make the engine seem, and until when."""

    def on_scrape(self, metrics: EndpointMetrics, now_s: float, *, not_decoding: int) -> None:
        if not self._prefills:
            self.time_streams(now_s)
        if metrics.waiting > not_decoding + 1:
            self._engine_queued_s = now_s
        if abs(self._clock.steps - self._recorded_step) >= _RECORD_EVERY_STEPS:
            self._recorded_step = self._clock.steps
            for request, decode in self._clock.decoding.items():
                _record_length(request, decode, self._clock.generated(request), ended=False)

    def on_prefill(self, prefill: Prefill) -> None:
        """One tenant's requests may be slow for reasons of their own, so the others must bear them out."""
        if (tenant := prefill.request.tenant.name) != self._tenant:
            is_known = self._tenant is not None and self._latency.knows_long_prompts
            self._slowest_token_s = tuning.OUTLIER_RATIO * self._latency.token_s if is_known else math.inf
            self._tenant, self._bound_ends_s = tenant, prefill.due_s + tuning.AUDIT_COOLDOWN_S
        elif prefill.due_s > self._bound_ends_s:
            self._slowest_token_s = math.inf

    def on_end(
        self,
        request: Request,
        decode: Decode,
        generated: float,
        now_s: float,
        *,
        completed: bool,
        counted: bool,
    ) -> None:
        """`counted` says that `generated` is the engine's own figure."""
        sent, at_limit = decode.sent, generated >= decode.allocation.max_tokens
        if completed and (counted or request.streamed):
            _record_length(request, decode, generated, ended=not at_limit)
        # An unstreamed request lasted as many steps as its longest output has tokens.
        knows_steps = completed and counted and (decode.allocation.sequences == 1 or at_limit)
        if knows_steps and not request.streamed and self._is_due(sent, now_s):
            self._learn(sent.until(self._prefills.mark(now_s), generated, leads=1), generated)
        if not self._clock.has_streams:
            self._stretch = None

    def time_streams(self, now_s: float) -> None:
        """Call when no prefill is half done, so that each stretch of steps holds a known amount of it."""
        start = self._stretch
        if not self._clock.has_streams:
            self._stretch = None
        elif start is None:
            self._stretch = self._prefills.mark(now_s)
        elif (steps := self._clock.steps - start.steps) >= tuning.STRETCH_STEPS:
            self._stretch = self._prefills.mark(now_s)
            self._learn(start.until(self._stretch, steps), steps)

    def time_prefill(self, prefill: Prefill, now_s: float) -> None:
        if prefill.alone and self._is_due(prefill.sent, now_s):
            self._latency.learn(
                Interval(now_s - prefill.sent.at_s, prefill.work, leads=1), self._slowest_token_s
            )

    def _is_due(self, sent: Mark, now_s: float) -> bool:
        too_soon = self._latency.is_trusted and now_s - self._sampled_s < _SAMPLE_GAP_S
        if too_soon or sent.at_s <= self._engine_queued_s:
            return False
        self._sampled_s = now_s
        return True

    def _learn(self, interval: Interval, steps: float) -> None:
        self._latency.learn(interval, self._slowest_token_s)
        excess_s = interval.elapsed_s - steps * self.token_gap_s
        self.token_gap_s += excess_s / (steps + tuning.TOKEN_GAP_MEMORY_STEPS)


def _record_length(request: Request, decode: Decode, generated: float, *, ended: bool) -> None:
    # Below `min_tokens` an output cannot end, so surviving there says nothing.
    least = decode.allocation.min_tokens
    if generated > least and least < decode.allocation.max_tokens:
        request.output_lengths.record(max(decode.recorded_tokens, least), generated, ended=ended)
        decode.recorded_tokens = generated
