"""How fast an engine is, from intervals whose contents are known.

    decoding = steps x step time + context read x read time
    prefill  = tokens x token time + query-key pairs x pair time + lead

The wait for a first token is such an interval, and so is a stretch of a stream, or a whole unstreamed
reply. Each teaches only a half that shows in it. Fitted together, a saturated engine's steps, all
full of prefill, would pass for slow decoding, and the gate would go on saturating it.
"""

import math
from typing import NamedTuple

from kvgate_policies import tuning
from kvgate_policies.endpoint.info import Means
from kvgate_policies.predictors.regression import Prior, Regression

# Orders of magnitude, for an engine that has served nothing yet.
_STEP_S, _TOKEN_S = 0.02, 100e-6
_CONTEXT = Prior(ratio=1 / 1_000_000, spread=1 / 200_000)
_PAIR = Prior(ratio=1 / 32_000, spread=1 / 32_000)
_LEAD = Prior(ratio=100, spread=150)


class Work(NamedTuple):
    """An amount of prefill."""

    tokens: float = 0.0
    pairs: float = 0.0

    @staticmethod
    def between(start: int, end: int) -> "Work":
        return Work(end - start, (end - start) * (start + end) / 2)

    def plus(self, other: "Work") -> "Work":
        return Work(self.tokens + other.tokens, self.pairs + other.pairs)

    def minus(self, other: "Work") -> "Work":
        return Work(self.tokens - other.tokens, self.pairs - other.pairs)


class Interval(NamedTuple):
    elapsed_s: float
    work: Work
    leads: int = 0
    """One if it began with the sending of a request."""
    steps: float = 0.0
    """Those that only decoded."""
    context_tokens: float = 0.0
    """Read by decoding, over all its steps."""


class LatencyPredictor:
    def __init__(self) -> None:
        self._most_tokens = 0.0
        self._slowest_token_s = math.inf
        self._start_from(_STEP_S, _TOKEN_S)

    def _start_from(self, step_s: float, token_s: float) -> None:
        self._decode = Regression(step_s, [_CONTEXT], rises_slowly=True)  # a delay can only add
        self._prefill = Regression(token_s, [_PAIR, _LEAD])
        self._read_out()

    def _read_out(self) -> None:
        self.bare_step_s, self.context_token_s = self._decode.weights
        self.token_s, self.pair_s, self.lead_s = self._prefill.weights
        """The lead runs from sending a request to its first token, less its prefill."""

    @property
    def is_trusted(self) -> bool:
        return self._prefill.samples >= tuning.TRUSTED_SAMPLES

    @property
    def is_disturbed(self) -> bool:
        return self._slowest_token_s < math.inf

    @property
    def knows_long_prompts(self) -> bool:
        return self.is_trusted and self._most_tokens >= tuning.TELLING_TOKENS

    def can_predict(self, prompt_tokens: int) -> bool:
        """Short prompts time little but the lead, and must not be grounds for refusing long ones."""
        return self.is_trusted and self._most_tokens >= min(prompt_tokens / 4, tuning.TELLING_TOKENS)

    def step_s(self, context_tokens: float) -> float:
        """A step that only decodes, for sequences with so much context in all."""
        return self.bare_step_s + context_tokens * self.context_token_s

    def prefill_s(self, work: Work) -> float:
        return work.tokens * self.token_s + work.pairs * self.pair_s

    def tokens_within(self, start: int, budget_s: float) -> int:
        """How far past `start` a prefill gets in the time."""
        slope = self.token_s + start * self.pair_s
        return int(2 * budget_s / (slope + (slope**2 + 2 * self.pair_s * budget_s) ** 0.5))

    def consult(self, means: Means, *, is_unused: bool, is_disturbed: bool) -> None:
        """Start from the engine's own record, and stay near it while another gate's prefills spoil ours."""
        prefill_s = max(means.prefill_s - means.token_gap_s, tuning.LEAST_INTERVAL_SHARE * means.prefill_s)
        token_s = prefill_s / means.computed_tokens / (1 + _PAIR.ratio * means.prompt_tokens)
        self._slowest_token_s = tuning.OUTLIER_RATIO * token_s if is_disturbed else math.inf
        if is_unused:  # Afterwards the record of a new engine is that of this gate's first burst.
            self._start_from(means.token_gap_s, token_s)

    def learn(self, interval: Interval, slowest_token_s: float = math.inf) -> None:
        elapsed_s, work, leads, steps, context_tokens = interval
        prefill_s = leads * self.lead_s + self.prefill_s(work)
        decode_s = steps * self.bare_step_s + context_tokens * self.context_token_s
        least_s = tuning.LEAST_INTERVAL_SHARE * elapsed_s
        if steps and work.tokens <= tuning.BUSY_STEP_TOKENS * steps:
            self._decode.add((steps, context_tokens), max(elapsed_s - prefill_s, least_s))
        # If prefill is thought to have taken most of a light interval, that thought needs testing too.
        if work.tokens >= tuning.LIGHT_STEP_TOKENS * steps or prefill_s > elapsed_s / 2:
            self._most_tokens = max(self._most_tokens, work.tokens)
            most_s = prefill_s * min(slowest_token_s, self._slowest_token_s) / self.token_s
            self._prefill.add((*work, leads), min(max(elapsed_s - decode_s, least_s), most_s))
        self._read_out()
