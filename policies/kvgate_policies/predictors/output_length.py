"""How long outputs run, as survival tables: for each band of lengths, the chance of ending in it.

An output enters the table band by band while it is still running, and one that is cut off counts
as having survived so far. Learning from finished outputs alone would be biased short exactly when
outputs turn long. Each table falls back on a broader one wherever it has seen little.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from functools import cache, lru_cache
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from kvgate_policies import tuning

Floats = NDArray[np.float64]

_EDGES = [0.0, *(2 ** (quarter / 4) for quarter in range(8, 89))]
_EDGE_ARRAY = np.array(_EDGES)
_BANDS = len(_EDGES) - 1
_PLACES = np.minimum(np.arange(len(_EDGES)), _BANDS - 1e-6)

_MAX_TABLES = 2048


@cache
def _cold_hazard() -> Floats:
    """Before any traffic: a broad log-normal that covers both chat and long reasoning."""
    normal = NormalDist(math.log(tuning.USUAL_OUTPUT_TOKENS), tuning.OUTPUT_SIGMA)
    alive = np.array([1.0, *(1 - normal.cdf(math.log(edge)) for edge in _EDGES[1:])])
    return np.asarray(1 - alive[1:] / alive[:-1])


def _band(tokens: float) -> int:
    return min(bisect_right(_EDGES, max(tokens, 0)), _BANDS) - 1


class Curve:
    """A distribution of output lengths."""

    def __init__(self, hazard: Floats, outputs: float) -> None:
        self._outputs = outputs
        self.hazard = hazard
        self.risk = np.concatenate([[0.0], -np.cumsum(np.log1p(-np.minimum(hazard, 0.999)))])
        """The cumulative hazard at each edge."""
        alive = np.exp(-self.risk)
        self._area = np.cumsum(np.diff(_EDGE_ARRAY) * (alive[1:] + alive[:-1]) / 2).tolist()

    def mean(self, floor: int, limit: int) -> float:
        return float(min(max(self._area[_band(limit)], floor), limit))

    def at_least(self, risk: float) -> float:
        """A length that all but this share of outputs reach, if the very next one were to be short."""
        return float(np.interp(-math.log1p(-risk) - 1 / (self._outputs + 1), self.risk, _EDGE_ARRAY))


def survival(curves: Sequence[Curve], reached: Floats, targets: Floats) -> Floats:
    """A row for each curve: the chance that an output which has `reached` a length goes on to `targets`."""
    risks = np.array([curve.risk for curve in curves]).ravel()
    places = np.interp(np.concatenate([reached, targets], axis=1), _EDGE_ARRAY, _PLACES)
    bands = places.astype(np.intp)
    below = bands + np.arange(len(curves))[:, None] * len(_EDGES)
    risk = risks[below] + (places - bands) * (risks[below + 1] - risks[below])
    return np.asarray(np.exp(np.minimum(risk[:, :1] - risk[:, 1:], 0)))


class OutputLengths:
    def __init__(self, parent: "OutputLengths | None") -> None:
        self._parent = parent
        self._root: OutputLengths = parent._root if parent else self
        self._survivors_delta = [0.0] * (_BANDS + 1)
        self._ended = [0.0] * _BANDS
        self._weight = 1.0  # grows, which is cheaper than shrinking all that came before
        self._records = 0
        self._outputs = 0
        self._curve: Curve | None = None
        self._curve_expires = 0

    def record(self, from_tokens: float, to_tokens: float, *, ended: bool) -> None:
        """An output got from one length to another, and either ended there or went on."""
        first, last = _band(from_tokens), _band(to_tokens)
        if first == last and not ended:
            return
        table: OutputLengths | None = self
        while table:
            table._count(first, last, ended)
            table = table._parent

    def _count(self, first: int, last: int, ended: bool) -> None:
        self._records += 1
        self._outputs += first == 0
        self._survivors_delta[first] += self._weight
        self._survivors_delta[last] -= self._weight
        if ended:
            self._ended[last] += self._weight
            self._weight *= 1 + 1 / tuning.MEMORY_REQUESTS
        if self._weight > 1e6:
            self._survivors_delta = [count / self._weight for count in self._survivors_delta]
            self._ended = [count / self._weight for count in self._ended]
            self._weight = 1.0

    @property
    def curve(self) -> Curve:
        records = self._root._records
        if self._curve is None or records >= self._curve_expires:
            ended = np.array(self._ended) / self._weight
            survived = np.maximum(np.cumsum(self._survivors_delta[:-1]) / self._weight, 0)
            prior = self._parent.curve.hazard if self._parent else _cold_hazard()
            weight = tuning.PARENT_WEIGHT
            hazard = (ended + weight * prior) / (ended + survived + weight)
            self._curve = Curve(hazard, float(self._root._outputs))
            self._curve_expires = records + 1 + min(records // 16, 64)
        return self._curve


class OutputLengthPredictor:
    """A table for each model and route, refined by prompt size, and that by tenant."""

    def __init__(self) -> None:
        self._shared, self._own = (lru_cache(_MAX_TABLES)(self._new_table) for _ in range(2))
        """Apart, so that no number of tenants can push out what they all fall back on."""

    def table_for(self, model: str, route: str, prompt_tokens: int, tenant: str) -> OutputLengths:
        return self._own((model, route), int(2 * math.log2(max(prompt_tokens, 128))), tenant)

    def _new_table(self, *key: object) -> OutputLengths:
        return OutputLengths(self._shared(*key[:-1]) if len(key) > 1 else None)
