"""The prefill that has been sent to an engine and has not ended, in the order that it will run.

A stream's first token or a chunk's reply says that a prefill has ended. An unstreamed request says
nothing, so its prefill is taken to end when predicted, or when a later one does.
"""

from collections.abc import Iterator
from itertools import islice

from msgspec import Struct

from kvgate_policies import tuning
from kvgate_policies.endpoint.step_clock import Mark, StepClock
from kvgate_policies.predictors.latency import LatencyPredictor, Work
from kvgate_policies.request import Request


class Prefill(Struct):
    request: Request
    work: Work
    cost_s: float
    sent: Mark
    due_s: float
    signals: bool
    """Its end will be seen."""
    alone: bool
    """No other prefill ran between its sending and its end, so its time is its own."""
    sent_before_s: float
    saved_s: float = 0.0
    """What its chunks took off it."""
    overtaken: bool = False
    """Or it waits for a copy from host memory. Either way its lateness holds up no other."""
    shared_s: float = 0.0
    """Later prefills that will run in its step, and so delay its signal."""


class PrefillQueue:
    def __init__(self, latency: LatencyPredictor, clock: StepClock) -> None:
        self._clock = clock
        self._latency = latency
        self._prefills: dict[Request, Prefill] = {}
        self._done = Work()
        self._done_count = 0
        self._sent_s = 0.0
        self.last_sent_s = float("-inf")

    def __len__(self) -> int:
        return len(self._prefills)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._prefills)

    def __contains__(self, request: Request) -> bool:
        return request in self._prefills

    @property
    def awaited_since_s(self) -> float:
        """When the newest prefill was sent, if its end will be seen."""
        last = self._last()
        return last.sent.at_s if last and last.signals else float("-inf")

    @property
    def context_tokens(self) -> int:
        """What these prompts will add to each decode step."""
        return sum(request.cost.prompt_tokens * request.cost.n for request in self._prefills)

    def mark(self, now_s: float) -> Mark:
        return Mark(now_s, self._done, self._done_count, self._clock.steps, self._clock.context_read)

    def send(self, request: Request, work: Work, now_s: float, *, signals: bool) -> Prefill:
        cost_s = self._latency.prefill_s(work)
        start_s = now_s + self._latency.lead_s
        if last := self._last():
            last.alone &= now_s > last.due_s - last.cost_s / 2  # else the two may share a step
            start_s = max(start_s, last.due_s)
            for earlier in islice(reversed(self._prefills.values()), tuning.SHARING_PREFILLS):
                if earlier.due_s - earlier.cost_s < now_s + self._latency.lead_s / 2:
                    break
                earlier.shared_s += cost_s
        sent, due_s = self.mark(now_s), start_s + cost_s
        prefill = Prefill(request, work, cost_s, sent, due_s, signals, not last, self._sent_s)
        self._prefills[request] = prefill
        self._sent_s += cost_s
        self.last_sent_s = now_s
        return prefill

    def resize(self, request: Request, work: Work) -> None:
        """A prefill was sent on a bound, and its true size is now known."""
        resized = self._prefills[request]
        resized.work = work
        self._lengthen(resized, self._latency.prefill_s(work) - resized.cost_s)

    def _lengthen(self, changed: Prefill, change_s: float) -> None:
        changed.cost_s += change_s
        self._sent_s += change_s
        for prefill in reversed(self._prefills.values()):
            prefill.due_s += change_s
            if prefill is changed:
                break
            prefill.sent_before_s += change_s

    def end(self, request: Request) -> list[Prefill]:
        """A prefill was seen to end. Return the silent ones that must have ended before it, then it."""
        ended = []
        for prefill in self._prefills.values():
            if prefill.request is request or not prefill.signals:
                ended.append(prefill)
            if prefill.request is request:
                break
            prefill.overtaken = True
        return self._retire(ended)

    def end_due(self, now_s: float) -> list[Prefill]:
        """Return the silent prefills whose time has come, unless one before them has yet to signal."""
        ended = []
        for prefill in self._prefills.values():
            if prefill.due_s > now_s or (prefill.signals and self._is_running_late(prefill, now_s)):
                break
            if not prefill.signals:
                ended.append(prefill)
        return self._retire(ended) if ended else ended

    def drop(self, request: Request, now_s: float) -> None:
        if dropped := self._prefills.get(request):
            self._lengthen(dropped, -min(max(dropped.due_s - now_s, 0.0), dropped.cost_s))
            del self._prefills[request]

    def backlog_s(self, now_s: float) -> float:
        """How long until the engine has done all of it."""
        if not (last := self._last()):
            return 0.0
        backlog_s = max(last.due_s - now_s, 0.0)
        for prefill in self._prefills.values():
            if prefill.due_s > now_s:
                break
            is_overdue = prefill.signals and now_s > prefill.due_s + prefill.shared_s
            if is_overdue and self._is_running_late(prefill, now_s):
                # The prediction is wrong, so trust only what was seen: nothing from here on is done.
                owed_s = self._sent_s - prefill.sent_before_s
                return max(backlog_s, min(now_s - prefill.due_s + backlog_s, 2 * owed_s))
        return backlog_s

    def due_after(self, at_s: float) -> int:
        """The sequences that were not expected to have been prefilled by then."""
        return sum(each.request.cost.sequences for each in self._prefills.values() if each.due_s > at_s)

    def backlog_tokens(self, now_s: float) -> float:
        return sum(
            prefill.work.tokens * min(max((prefill.due_s - now_s) / prefill.cost_s, 0.0), 1.0)
            for prefill in self._prefills.values()
            if prefill.cost_s
        )

    def unstarted_tokens(self, now_s: float) -> float:
        """What the engine has yet to allocate. Nothing behind a prefill that has not signalled has run."""
        tokens, blocked = 0.0, False
        for prefill in self._prefills.values():
            left = 1.0 if blocked or not prefill.cost_s else (prefill.due_s - now_s) / prefill.cost_s
            tokens += prefill.work.tokens * min(max(left, 0.0), 1.0)
            blocked |= prefill.signals
        return tokens

    def spent_s(self, now_s: float) -> float:
        """The time that the engine has spent on prefill so far, as predicted."""
        last = self._last()
        return self._sent_s - (max(last.due_s - now_s, 0.0) if last else 0.0)

    def _last(self) -> Prefill | None:
        return next(reversed(self._prefills.values())) if self._prefills else None

    def _is_running_late(self, overdue: Prefill, now_s: float) -> bool:
        """One that was overtaken, or is late out of all proportion, is held up by something else."""
        owed_s = self._sent_s - overdue.sent_before_s
        return not overdue.overtaken and now_s - overdue.due_s < tuning.STUCK_PREFILL_RATIO * owed_s

    def _retire(self, ended: list[Prefill]) -> list[Prefill]:
        for prefill in ended:
            del self._prefills[prefill.request]
            self._done = self._done.plus(prefill.work)
        self._done_count += len(ended)
        return ended
