"""How long the sessions of one kind of client pause between turns, and so how long a lease should last.

A lease saves the time to rebuild a history if its session returns, and meanwhile denies its share of the
cache to others. So a return pays for as much idling as a whole cache of such histories takes to prefill.
The limit chosen is the one that would have paid best on the latest pauses.
"""

import math
from collections import deque
from itertools import chain

import numpy as np
from msgspec import Struct, structs

from kvgate_policies import tuning


class Pause(Struct, eq=False):
    began_s: float
    pays_for_s: float
    length_s: float = math.inf
    """Known once the next turn has come."""


class Pauses:
    def __init__(self) -> None:
        self.keep_s = 0.0
        """How long a lease lasts. Zero where leases would not pay."""
        self._sample: deque[Pause] = deque(maxlen=tuning.MEMORY_REQUESTS)
        """Spread over as long as a pause can pay, since a fleet's latest pauses have had no time to end."""
        self._since_fit = 0

    @property
    def is_settled(self) -> bool:
        return len(self._sample) >= tuning.SETTLED_SAMPLES

    def begin(self, pause: Pause) -> None:
        if self.keep_s:  # only a return can make leases pay, so one-off requests cost no fit
            self.refit(pause.began_s)
        sample, size = self._sample, tuning.MEMORY_REQUESTS
        if len(sample) < size or pause.began_s - sample[-1].began_s >= pause.pays_for_s / size:
            sample.append(pause)

    def refit(self, now_s: float) -> None:
        """Call it when a pause has ended."""
        self._since_fit += 1
        if self.keep_s and self._since_fit <= len(self._sample) // tuning.SETTLED_SAMPLES:
            return
        self._since_fit, self.keep_s = 0, 0.0
        fields = np.fromiter(chain.from_iterable(map(structs.astuple, self._sample)), float).reshape(-1, 3)
        began_s, pays_for_s, lengths_s = fields[fields[:, 2].argsort()].T
        limits_s = lengths_s[lengths_s < math.inf]
        if len(limits_s) < tuning.TRUSTED_SAMPLES:
            return
        # Under a limit, each pause idles for its own length or for that limit, whichever is less.
        idle_s = np.sort(np.minimum(lengths_s, now_s - began_s))
        shorter = idle_s.searchsorted(limits_s)
        costs_s = np.append(0.0, idle_s.cumsum())[shorter] + (len(idle_s) - shorter) * limits_s
        gains_s = pays_for_s[: len(limits_s)].cumsum() - costs_s
        best = int(gains_s.argmax())
        # Where most do not return in time, a request is more likely a one-off than a turn.
        if gains_s[best] > 0 and best + 1 >= np.count_nonzero(idle_s > limits_s[best]):
            self.keep_s = tuning.PAUSE_MARGIN * float(limits_s[best])
