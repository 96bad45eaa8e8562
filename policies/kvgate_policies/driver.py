"""Runs the scheduler for the proxy and the simulator alike.

Every event is followed by a pass, each decision goes at once to whoever submitted its request, and
one timer covers the waits that no event will end. While there is a queue a pass is dear, so the events of
one turn of the loop share one. The caller supplies the clock and does the sending.
"""

import math
from collections.abc import Callable
from functools import partial

from kvgate_policies.cost import Cost
from kvgate_policies.decisions import Decision, Refuse
from kvgate_policies.request import Outcome, Request, Usage
from kvgate_policies.scheduler import Scheduler

SCRAPE_INTERVAL_S = 0.25
"""How often a busy endpoint's metrics are read."""
KEEP_ALIVE_S = 45.0
"""By default, the longest that a stream is silent. Balancers cut one after 60 s."""
_TIMER_RESOLUTION_S = 0.001
_MAX_SEND_ATTEMPTS = 8


class Driver:
    def __init__(
        self,
        scheduler: Scheduler,
        now: Callable[[], float],
        call_later: Callable[[float, Callable[[], None]], object],
    ) -> None:
        self.scheduler = scheduler
        self.senders: dict[Request, Callable[[Decision], None]] = {}
        """Who carries out each unfinished request's decisions. None may call the driver back at once."""
        self._now, self._call_later = now, call_later
        self._timer_due_s = math.inf
        self._is_pass_due = False

    def submit(self, request: Request, sender: Callable[[Decision], None]) -> None:
        self.senders[request] = sender
        now_s = self._now()
        if self.scheduler.has_queue:
            self.scheduler.submit(request, now_s)
            self.schedule()
        else:
            self._end_pass(self.scheduler.submit_and_schedule(request, now_s), now_s)

    def update_cost(self, request: Request, cost: Cost) -> None:
        self.scheduler.update_cost(request, cost, self._now())
        self.schedule()

    def chunk_ended(self, request: Request, *, ok: bool, cached_tokens: int | None = None) -> None:
        self.scheduler.chunk_ended(request, self._now(), ok=ok, cached_tokens=cached_tokens)
        self.schedule()

    def first_token(self, request: Request) -> None:
        self.scheduler.first_token(request, self._now())
        self.schedule()

    def promise(self, request: Request) -> bool:
        """Its stream is about to be opened, which commits the gate. If False, it has been refused instead."""
        if request in self.senders:
            self._deliver(self.scheduler.promise(request, self._now()))
            self.schedule()
        return request in self.senders

    def retry(self, request: Request) -> bool:
        """It never reached its engine. True if it will get another decision; otherwise, finish it."""
        request.attempts += 1
        if request.attempts >= _MAX_SEND_ATTEMPTS:
            return False
        self.scheduler.not_sent(request, self._now())
        self.schedule()
        return True

    def finish(self, request: Request, outcome: Outcome, usage: Usage | None = None) -> None:
        """Harmless to repeat, and after a refusal."""
        self.senders.pop(request, None)
        self.scheduler.finish(request, outcome, self._now(), usage)
        self.schedule()

    def refuse_unsent(self, *, even_committed: bool = False) -> None:
        self._deliver(self.scheduler.refuse_unsent(self._now(), even_committed=even_committed))

    def refuse_other_models(self, is_served: Callable[[str], bool]) -> None:
        self._deliver(self.scheduler.refuse_other_models(is_served, self._now()))

    def schedule(self) -> None:
        """Call it after telling the scheduler anything directly, such as a scrape."""
        if not self.scheduler.has_queue:
            self._run_pass()
        elif not self._is_pass_due:
            self._is_pass_due = True
            self._call_later(0, self._run_pass)

    def _run_pass(self) -> None:
        now_s = self._now()
        self._end_pass(self.scheduler.schedule(now_s), now_s)

    def _end_pass(self, decisions: list[Decision], now_s: float) -> None:
        self._is_pass_due = False
        self._deliver(decisions)
        # A timer that is too early is left alone: a needless pass is cheaper than re-arming each time.
        if (wake_s := self.scheduler.wake_s) is not None and wake_s < self._timer_due_s:
            self._timer_due_s = wake_s
            self._call_later(max(wake_s - now_s, _TIMER_RESOLUTION_S), partial(self._wake, wake_s))

    def _wake(self, due_s: float) -> None:
        if due_s == self._timer_due_s:
            self._timer_due_s = math.inf
            self._run_pass()

    def _deliver(self, decisions: list[Decision]) -> None:
        for decision in decisions:
            sender = self.senders[decision.request]
            if isinstance(decision, Refuse):
                del self.senders[decision.request]
            sender(decision)
