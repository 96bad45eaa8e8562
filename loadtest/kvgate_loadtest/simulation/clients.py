"""The clients of a simulation: they send each call on time, and perhaps retry or hang up."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Protocol

from kvgate_loadtest.call import Call, Result
from kvgate_loadtest.simulation.backend import Ending, Exchange
from kvgate_loadtest.simulation.clock import Clock

HUNG_UP = "the client hung up"

# The official OpenAI and Anthropic SDKs' back-off.
_FIRST_BACKOFF_S = 0.5
_LONGEST_BACKOFF_S = 8.0
_LONGEST_RETRY_AFTER_S = 60.0


@dataclass(frozen=True, slots=True)
class Habits:
    retries: int = 0
    """Further tries after a refusal or a failure that came before any token. The SDKs make 2."""
    hang_up_share: float = 0.0
    hang_up_within_s: float = 30.0


class Front(Protocol):
    """Whatever the clients connect to. It calls `refuse` or `end` on a visit once, unless it hangs up."""

    @property
    def waiting(self) -> int | None: ...

    def submit(self, visit: "Visit") -> None: ...

    def hang_up(self, visit: "Visit") -> None: ...


@dataclass(slots=True, eq=False)
class Visit:
    """One call, through all its tries."""

    clients: "Clients"
    serial: int
    result: Result
    tries: int = 0
    connected: bool = False
    over: bool = False

    def refuse(self, reason: str, *, retryable: bool, retry_after_s: float | None = None) -> None:
        if not self._retry(retryable, retry_after_s):
            self.result.refusal = reason
            self.clients.finish(self)

    def end(self, exchange: Exchange, ending: Ending) -> None:
        if ending is Ending.OVERLOADED:
            self.refuse(ending.value, retryable=True)
        elif not self._retry(ending in (Ending.BROKEN, Ending.UNREACHABLE)):
            if ending is not Ending.ANSWERED:
                self.result.error = ending.value
            elif exchange.sequence is not None and not self.result.call.streamed:
                self.result.saw_tokens(self.clients.clock.now_s, exchange.sequence.generated)
            self.clients.finish(self)

    def _retry(self, retryable: bool, retry_after_s: float | None = None) -> bool:
        assert self.connected, "one try was answered twice"
        self.connected = False
        clients = self.clients
        if not retryable or self.tries > clients.habits.retries or self.result.received_tokens:
            return False
        if retry_after_s is not None and 0 < retry_after_s <= _LONGEST_RETRY_AFTER_S:
            delay_s: float = math.ceil(retry_after_s)
        else:
            delay_s = min(_FIRST_BACKOFF_S * 2 ** (self.tries - 1), _LONGEST_BACKOFF_S)
            delay_s *= clients.rng.uniform(0.75, 1)
        clients.clock.after(delay_s, partial(clients.connect, self))
        return True


@dataclass(slots=True)
class Clients:
    clock: Clock
    front: Front
    habits: Habits
    rng: Random
    on_result: Callable[[Result], None]
    on_arrival: Callable[[], None] = lambda: None
    outstanding: int = 0

    def play(self, calls: Iterable[Call], first_serial: int = 0) -> None:
        """Take calls in order of time, one ahead of the clock."""
        numbered = enumerate(calls, first_serial)

        def expect_next() -> None:
            if upcoming := next(numbered, None):
                self.clock.at(upcoming[1].at_s, partial(arrive, *upcoming))

        def arrive(serial: int, call: Call) -> None:
            visit = Visit(self, serial, Result(call))
            self.outstanding += 1
            self.on_arrival()
            if self.rng.random() < self.habits.hang_up_share:
                self.clock.after(
                    self.rng.uniform(0, self.habits.hang_up_within_s), partial(self._hang_up, visit)
                )
            self.connect(visit)
            expect_next()

        expect_next()

    def connect(self, visit: Visit) -> None:
        if not visit.over:
            visit.tries += 1
            visit.connected = True
            self.front.submit(visit)

    def finish(self, visit: Visit) -> None:
        visit.over = True
        self.outstanding -= 1
        self.on_result(visit.result)

    def _hang_up(self, visit: Visit) -> None:
        if visit.over:
            return
        if visit.connected:
            visit.connected = False
            self.front.hang_up(visit)
        visit.result.error = HUNG_UP
        self.finish(visit)
