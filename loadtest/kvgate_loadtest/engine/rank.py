"""One data-parallel rank: the clockless engine, stepped in real time."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from kvgate_loadtest.engine.card import Card
from kvgate_loadtest.engine.core import Engine, OutOfMemoryError
from kvgate_loadtest.engine.sequence import Sequence

_MOST_LAG_S = 0.05
"""Late timers are made up for, but not a longer stall of the process."""

Wakeful = Sequence[asyncio.Event]
"""Its event is set whenever it advances."""


@dataclass(slots=True, eq=False)
class Rank:
    card: Card
    speed: float
    on_change: Callable[[], None]
    on_out_of_memory: Callable[[], None]
    engine: Engine[asyncio.Event] = field(init=False)
    _paused: bool = False
    _step_s: float | None = None
    """The duration of the step under way."""
    _work: asyncio.Event = field(default_factory=asyncio.Event)

    def __post_init__(self) -> None:
        self.engine = Engine(self.card)

    @property
    def load(self) -> int:
        return len(self.engine.running) + 4 * len(self.engine.waiting)

    def add(self, sequence: Wakeful) -> None:
        self.engine.add(sequence)
        self._work.set()

    def abort(self, sequence: Wakeful) -> None:
        self.engine.abort(sequence)
        self._work.set()

    def set_paused(self, paused: bool) -> None:
        self._paused = paused
        self._work.set()

    def step_at_once(self) -> None:
        self._begin_step()
        self._end_step()

    async def run(self) -> None:
        now_s = asyncio.get_running_loop().time
        busy_until_s = now_s()
        while True:
            step_s = None if self._paused else self._begin_step()
            if step_s is None:
                self._work.clear()
                await self._work.wait()
                busy_until_s = now_s()
                continue
            busy_until_s = max(busy_until_s, now_s() - _MOST_LAG_S) + step_s / self.speed
            await asyncio.sleep(busy_until_s - now_s())
            if not self._paused:
                self._end_step()

    def _begin_step(self) -> float | None:
        if self._step_s is None:
            try:
                self._step_s = self.engine.begin_step()
            except OutOfMemoryError:
                self.on_out_of_memory()
            self.on_change()
        return self._step_s

    def _end_step(self) -> None:
        if self._step_s is not None:
            self._step_s = None
            for sequence in self.engine.end_step():
                sequence.owner.set()
            self.on_change()
