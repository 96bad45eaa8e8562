"""What scrapes say that the ledger does not: other people's load, and a limit on sequences.

A scrape lags the ledger by a step or so, so nothing is concluded from one reading alone, except
from the first: a gate that starts beside a busy engine must not take it for empty.
"""

from collections import deque

from kvgate_policies.pool import Reading

_STALE_S = 5.0
_PLATEAU_READINGS = 3
_PLATEAU_STEPS = 8
_PLATEAU_USAGE = 0.8


class Readings:
    def __init__(self) -> None:
        self.last: Reading | None = None
        self.sequence_limit: int | None = None
        self._fresh_s = float("-inf")
        self._excess: deque[tuple[float, int, int]] = deque(maxlen=2)
        self._plateau: list[Reading] = []

    def add(self, reading: Reading, now_s: float, *, blocks: float, sequences: int, prefills: int) -> None:
        """`blocks` is how far it exceeds the ledger; `sequences` and `prefills` are the gate's own."""
        if reading != self.last or not (reading.running or reading.waiting):
            self._fresh_s = now_s
        strangers = reading.running + reading.waiting - sequences
        self._excess.append((max(blocks, 0.0), max(strangers, 0), max(reading.waiting - prefills, 0)))
        self._find_limit(reading)
        self.last = reading

    def unexplained_blocks(self, now_s: float) -> float:
        return self._lasting(0, now_s)

    def strangers(self, now_s: float) -> int:
        """Sequences in the engine that did not come through the gate."""
        return int(self._lasting(1, now_s))

    def is_backed_up(self, now_s: float) -> bool:
        """Whether more waits inside the engine than the prefill just sent, as after a preemption."""
        return self._lasting(2, now_s) > (self.sequence_limit is not None) * 2

    def _lasting(self, field: int, now_s: float) -> float:
        if now_s - self._fresh_s > _STALE_S:
            return 0.0
        return min(self._excess[0][field], self._excess[-1][field])

    def _find_limit(self, reading: Reading) -> None:
        """Slots are what binds if, step after step, the same number run while others wait by free memory."""
        if self.sequence_limit and reading.running > self.sequence_limit:
            self.sequence_limit = None
        if not (reading.waiting and reading.running) or reading.usage > _PLATEAU_USAGE:
            self._plateau.clear()
            return
        if self._plateau and self._plateau[0].running != reading.running:
            self._plateau.clear()
        self._plateau.append(reading)
        del self._plateau[1 : -_PLATEAU_READINGS + 1]
        first = self._plateau[0]
        if first.generated_tokens is None or reading.generated_tokens is None:
            steps = float("inf")
        else:
            steps = (reading.generated_tokens - first.generated_tokens) / reading.running
        if len(self._plateau) == _PLATEAU_READINGS and steps >= _PLATEAU_STEPS:
            self.sequence_limit = reading.running
