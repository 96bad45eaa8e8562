"""How fast an engine is, by regression on intervals whose contents are known.

    elapsed = lead + steps x step time + tokens x token time + query-key pairs x pair time

The wait for a first token is such an interval, and so is a whole reply, streamed or not.
"""

from typing import NamedTuple

import numpy as np

_ATTENTION_TOKENS = 32_768
"""First guess at the context where attention costs as much as the rest of prefill."""
_MEMORY_SAMPLES = 100
_TRUSTED_SAMPLES = 4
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


class Speed:
    def __init__(self) -> None:
        self.lead_s = 0.01
        """From sending a request to its first token, less its prefill."""
        self.step_s = 0.02
        """A step that only decodes."""
        self.token_s = 50e-6
        self.pair_s = self.token_s / _ATTENTION_TOKENS
        self._samples = 0
        self._pending: list[tuple[float, ...]] = []
        self._moments = np.zeros((5, 5))

    @property
    def is_trusted(self) -> bool:
        return self._samples >= _TRUSTED_SAMPLES

    def prefill_s(self, work: Work) -> float:
        return work.tokens * self.token_s + work.pairs * self.pair_s

    def tokens_within(self, start: int, budget_s: float) -> int:
        """How far past `start` a prefill gets in the time."""
        slope = self.token_s + start * self.pair_s
        return int(2 * budget_s / (slope + (slope**2 + 2 * self.pair_s * budget_s) ** 0.5))

    def learn(self, elapsed_s: float, work: Work, *, steps: float, from_sending: bool) -> None:
        expected_s = from_sending * self.lead_s + steps * self.step_s + self.prefill_s(work)
        if elapsed_s <= 0 or expected_s <= 0:
            return
        if self._samples >= 4 * _TRUSTED_SAMPLES:
            elapsed_s = min(max(elapsed_s, expected_s / _OUTLIER_RATIO), expected_s * _OUTLIER_RATIO)
        scale = 2 / (elapsed_s + expected_s)  # errors are relative
        attention = work.pairs / _ATTENTION_TOKENS
        row = (from_sending, steps, work.tokens + attention, attention, elapsed_s)
        self._pending.append(tuple(value * scale for value in row))
        self._samples += 1
        if len(self._pending) > min(self._samples // 32, 16):
            self._fit()

    def _fit(self) -> None:
        rows = np.array(self._pending)
        self._pending.clear()
        self._moments *= (1 - 1 / min(_MEMORY_SAMPLES, self._samples + 1)) ** len(rows)
        self._moments += rows.T @ rows
        # Inertia holds whatever the traffic leaves undetermined; the last term is pulled to the guess.
        scales = np.array([max(self.lead_s, self.step_s), self.step_s, self.token_s, self.token_s])
        pull = np.array([_INERTIA, _INERTIA, _INERTIA, _ATTENTION_DOUBT]) / scales**2
        anchor = np.array([self.lead_s, self.step_s, self.token_s, 0.0])
        lead_s, step_s, token_s, extra_s = np.linalg.solve(
            self._moments[:4, :4] + np.diag(pull), self._moments[:4, 4] + pull * anchor
        ).tolist()
        self.lead_s = max(lead_s, 0.0)
        self.step_s = max(step_s, self.step_s / 4, 1e-6)
        self.token_s = max(token_s, self.token_s / 4, 1e-9)
        self.pair_s = max(self.token_s + extra_s, 0.0) / _ATTENTION_TOKENS
