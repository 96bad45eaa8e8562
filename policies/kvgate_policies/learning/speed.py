"""How fast an engine is, by regression on intervals whose contents are known.

    elapsed = lead + steps x step time + context read x read time + tokens x token time + pairs x pair time

Context is what decoding reads from the cache; tokens and query-key pairs are prefill. The wait for a
first token is such an interval, and so is a stretch of a stream, or a whole unstreamed reply.
"""

from typing import NamedTuple

import numpy as np

_ATTENTION_TOKENS = 32_768
"""First guess at the context where attention costs as much as the rest of prefill."""
_DOUBLING_CONTEXT_TOKENS = 500_000
"""The order of magnitude of the total context that doubles a decode step."""
_MEMORY_SAMPLES = 100
_TRUSTED_SAMPLES = 2
_SETTLED_SAMPLES = 16
_OUTLIER_RATIO = 1.5
"""A preemption or a cache miss can make one interval any length, so each counts for only so much."""
_INERTIA = 0.05
_ATTENTION_DOUBT = 0.01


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


class Speed:
    def __init__(self) -> None:
        self.lead_s = 0.01
        """From sending a request to its first token, less its prefill."""
        self.bare_step_s = 0.02
        self.context_token_s = 0.0
        self.token_s = 50e-6
        self.pair_s = self.token_s / _ATTENTION_TOKENS
        self._samples = 0
        self._pending: list[list[float]] = []
        self._moments = np.zeros((6, 6))

    @property
    def is_trusted(self) -> bool:
        return self._samples >= _TRUSTED_SAMPLES

    @property
    def is_settled(self) -> bool:
        return self._samples >= _SETTLED_SAMPLES

    def prefill_s(self, work: Work) -> float:
        return work.tokens * self.token_s + work.pairs * self.pair_s

    def tokens_within(self, start: int, budget_s: float) -> int:
        """How far past `start` a prefill gets in the time."""
        slope = self.token_s + start * self.pair_s
        return int(2 * budget_s / (slope + (slope**2 + 2 * self.pair_s * budget_s) ** 0.5))

    def step_s(self, context_tokens: float) -> float:
        """A step that only decodes, for sequences with so much context in all."""
        return self.bare_step_s + context_tokens * self.context_token_s

    def learn(self, interval: Interval) -> None:
        elapsed_s, work, leads, steps, context_tokens = interval
        decode_s = steps * self.bare_step_s + context_tokens * self.context_token_s
        expected_s = leads * self.lead_s + decode_s + self.prefill_s(work)
        if elapsed_s <= 0 or expected_s <= 0:
            return
        if self.is_settled:
            elapsed_s = min(max(elapsed_s, expected_s / _OUTLIER_RATIO), expected_s * _OUTLIER_RATIO)
        scale = 2 / (elapsed_s + expected_s)  # errors are relative
        attention = work.pairs / _ATTENTION_TOKENS
        row = (leads, steps, context_tokens, work.tokens + attention, attention, elapsed_s)
        self._pending.append([value * scale for value in row])
        self._samples += 1
        if len(self._pending) > min(self._samples // 32, 16):
            self._fit()

    def _fit(self) -> None:
        rows = np.array(self._pending)
        self._pending.clear()
        self._moments *= (1 - 1 / min(_MEMORY_SAMPLES, self._samples + 1)) ** len(rows)
        self._moments += rows.T @ rows
        for _ in range(1 if self.is_settled else 4):
            self._solve()

    def _solve(self) -> None:
        """Inertia holds what traffic leaves undetermined. Only attention is pulled to its first guess."""
        step_s, token_s = self.bare_step_s, self.token_s
        context_s = max(self.context_token_s, step_s / _DOUBLING_CONTEXT_TOKENS)
        scales = np.array([max(self.lead_s, step_s), step_s, context_s, token_s, token_s])
        pull = np.array([_INERTIA] * 4 + [_ATTENTION_DOUBT]) / scales**2
        anchor = np.array([self.lead_s, step_s, self.context_token_s, token_s, 0.0])
        gram, target = self._moments[:-1, :-1] + np.diag(pull), self._moments[:-1, -1] + pull * anchor
        floors = np.array([0.0, max(step_s / 4, 1e-6), 0.0, max(token_s / 4, 1e-9), -token_s])
        fit = np.linalg.solve(gram, target)
        if (low := fit < floors).any():  # hold those at their floors, and fit the others again
            fit[low] = floors[low]
            rest = np.ix_(~low, ~low)
            fit[~low] = np.linalg.solve(gram[rest], target[~low] - gram[np.ix_(~low, low)] @ fit[low])
        self.lead_s, self.bare_step_s, self.context_token_s, self.token_s, extra_s = np.maximum(
            fit, floors
        ).tolist()
        self.pair_s = max(self.token_s + extra_s, 0.0) / _ATTENTION_TOKENS
