"""How long the sessions of one kind of client pause between turns, and so how long to keep room for one.

Room kept for an idle session saves the time to rebuild its context if it returns, and meanwhile denies
its share of the pool to others. So a return pays for as much idling as a whole pool of such contexts
takes to prefill. The limit chosen is the one that would have paid best on the latest pauses.
"""

import math
from collections import deque
from dataclasses import dataclass

import numpy as np

from kvgate_policies import tuning

_REFIT_EVERY = 16
"""Bounds the work: pauses between two fits, once there are that many."""


@dataclass(slots=True, eq=False)
class Pause:
    began_s: float
    pays_for_s: float
    length_s: float = math.inf
    """Known once the next turn has come."""
    has_successor: bool = False
    """It never ended, and a new prompt was taken to carry on its session."""

    @property
    def is_open(self) -> bool:
        return self.length_s == math.inf


class Pauses:
    def __init__(self) -> None:
        self.keep_s = 0.0
        """How long an idle session stays resident. Zero where keeping sessions would not pay."""
        self.longest_s = 0.0
        self._recent: deque[Pause] = deque(maxlen=tuning.MEMORY_REQUESTS)
        self._sample: deque[Pause] = deque(maxlen=tuning.MEMORY_REQUESTS)
        """Spread over as long as a pause can pay, since a fleet's latest pauses have had no time to end."""
        self._since_fit = 0

    def begin(self, now_s: float, pays_for_s: float) -> Pause:
        if self.keep_s:  # only a return can make keeping pay, so one-off requests cost no fit
            self._refit(now_s)
        self._recent.append(pause := Pause(now_s, pays_for_s))
        sample, size = self._sample, tuning.MEMORY_REQUESTS
        if len(sample) < size or now_s - sample[-1].began_s >= pays_for_s / size:
            sample.append(pause)
        return pause

    def end(self, pause: Pause, now_s: float) -> None:
        pause.length_s = max(now_s - pause.began_s, 0.0)
        self._refit(now_s)

    def open_at(self, now_s: float) -> list[Pause]:
        """Those from which a session may be returning just now."""
        return [each for each in self._recent if each.is_open and now_s - each.began_s <= self.longest_s]

    def _refit(self, now_s: float) -> None:
        self._since_fit += 1
        if self.keep_s and self._since_fit < min(_REFIT_EVERY, len(self._sample) // _REFIT_EVERY):
            return
        self._since_fit, self.keep_s = 0, 0.0
        returns = sorted((each.length_s, each.pays_for_s) for each in self._sample if not each.is_open)
        if len(returns) < tuning.TRUSTED_SAMPLES:
            return
        limits_s, pays_for_s = np.array(returns).T
        idle_s = np.array([min(each.length_s, now_s - each.began_s) for each in self._sample])
        gains_s = pays_for_s.cumsum() - np.minimum(idle_s, limits_s[:, None]).sum(axis=1)
        best = int(gains_s.argmax())
        self.longest_s = tuning.PAUSE_MARGIN * float(limits_s[-1])
        # Where most do not return in time, a request is more likely a bystander's than a turn.
        if gains_s[best] > 0 and best + 1 >= np.count_nonzero(idle_s > limits_s[best]):
            self.keep_s = tuning.PAUSE_MARGIN * float(limits_s[best])
