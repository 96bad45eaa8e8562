"""Virtual time. Actions due at the same moment run in the order in which they were set."""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count


class Clock:
    def __init__(self) -> None:
        self.now_s = 0.0
        self._agenda: list[tuple[float, int, Callable[[], object]]] = []
        self._serials = count()

    def at(self, due_s: float, action: Callable[[], object]) -> None:
        heappush(self._agenda, (max(due_s, self.now_s), next(self._serials), action))

    def after(self, delay_s: float, action: Callable[[], object]) -> None:
        heappush(self._agenda, (self.now_s + delay_s, next(self._serials), action))

    def run(self) -> None:
        while self._agenda:
            self.now_s, _, action = heappop(self._agenda)
            action()


class Ticker:
    """Repeats an action for as long as it returns True, so that idle time costs nothing."""

    def __init__(self, clock: Clock, interval_s: float, action: Callable[[], bool]) -> None:
        self._clock, self._interval_s, self._action = clock, interval_s, action
        self._ticking = False

    def start(self) -> None:
        if not self._ticking:
            self._ticking = True
            self._clock.after(self._interval_s, self._tick)

    def _tick(self) -> None:
        self._ticking = False
        if self._action():
            self.start()
