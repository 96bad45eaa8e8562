"""A small linear model of elapsed time, fitted online by relative error, with old samples fading."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvgate_policies import tuning
from kvgate_policies.predictors.output_length import Floats


class Prior(NamedTuple):
    """What is known of a lesser term beforehand, in multiples of the main one."""

    ratio: float
    spread: float


class Regression:
    """Time that the samples leave open to doubt goes to the first term, the main one."""

    def __init__(self, guess: float, priors: Sequence[Prior], *, rises_slowly: bool = False) -> None:
        self.weights = [guess, *(guess * prior.ratio for prior in priors)]
        self.samples = 0
        self._ratios, self._spreads = np.array([Prior(1.0, np.inf), *priors]).T
        self._rises_slowly = rises_slowly
        self._recent = 0
        self._streak = 0
        self._pending: list[list[float]] = []
        self._moments = np.zeros((len(self.weights) + 1,) * 2)

    @property
    def _is_settled(self) -> bool:
        return self._recent >= tuning.SETTLED_SAMPLES

    def add(self, row: Sequence[float], elapsed_s: float) -> None:
        expected_s = sum(weight * value for weight, value in zip(self.weights, row, strict=True))
        if elapsed_s <= 0 or expected_s <= 0:
            return
        least_s, most_s = expected_s / tuning.OUTLIER_RATIO, expected_s * tuning.OUTLIER_RATIO
        is_slow = elapsed_s > most_s or math.isclose(elapsed_s, most_s)  # the caller may have cut it to that
        self._note_side(is_slow - (elapsed_s < least_s))
        if self._is_settled:
            elapsed_s = max(elapsed_s, least_s)
        if self._is_settled or self._rises_slowly:
            elapsed_s = min(elapsed_s, most_s)
        scale = 2 / (elapsed_s + expected_s)
        self._pending.append([value * scale for value in (*row, elapsed_s)])
        self.samples += 1
        self._recent += 1
        if len(self._pending) > min(self._recent // 32 + self.samples // 128, 8):
            rows = np.array(self._pending)
            self._pending.clear()
            self._moments *= (1 - 1 / min(tuning.MEMORY_SAMPLES, self._recent + 1)) ** len(rows)
            self._moments += rows.T @ rows
            for _ in range(3 if self.samples < tuning.SETTLED_SAMPLES else 1):
                self.weights = self._solve().tolist()

    def _note_side(self, side: int) -> None:
        self._streak = self._streak + side if side * self._streak > 0 else side
        if abs(self._streak) >= tuning.OUTLIERS_IN_A_ROW:
            self._moments *= 1 / (1 + self._recent)
            self._recent = 0

    def _solve(self) -> Floats:
        main = self.weights[0]
        gram, target = self._moments[:-1, :-1], self._moments[:-1, -1]
        pulls = tuning.SAMPLE_VARIANCE / (main * self._spreads) ** 2
        pulls[0] = 1e-3 * gram[0, 0] or 1 / main**2  # it stays where it is unless the samples speak
        gram, target = gram + np.diag(pulls), target + pulls * main * self._ratios
        floors = np.zeros_like(pulls)
        floors[0] = max(main / 4, 1e-9)
        fit = np.linalg.solve(gram, target)
        if (low := fit < floors).any():  # hold those at their floors, and fit the others again
            fit[low] = floors[low]
            held = gram[np.ix_(~low, low)] @ fit[low]
            fit[~low] = np.linalg.solve(gram[np.ix_(~low, ~low)], target[~low] - held)
        return np.asarray(np.maximum(fit, floors))
