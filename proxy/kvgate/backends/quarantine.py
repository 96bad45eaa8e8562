"""Never the same crash twice: find the request that probably killed an engine, and hold back its repeats.

An engine does not say why it died, so the verdict rests on what was in prefill at the time. An outage
has at most one culprit. Ordinary requests are never blamed for an engine that merely went away.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import NamedTuple

from kvgate_policies.cost import Cost
from kvgate_policies.decisions import Reason, Refusal

HOLD_S = 15 * 60.0
_LONGEST_OUTAGE_S = 3600.0  # an engine that stays away must not bar a request from its peers for ever
_NOTICE_S = 10.0  # requests fail before their engine is seen to be dead
_SUSPICION_S = 2.0
_MAX_CASUALTIES = 4096
_MAX_OUTAGES = 64


class Hazard(IntEnum):
    """Ways to exhaust an engine's memory. The likelier is the greater."""

    NONE = 0
    LONG_PROMPT = 1
    FAN_OUT = 2
    MEDIA = 3
    PROMPT_LOGPROBS = 4


class Cause(Enum):
    """How an engine left service."""

    WENT_AWAY = auto()
    """As in an ordinary restart, or when a crash takes the whole server before it can report."""
    CRASHED = auto()
    """It reported its own failure."""
    STALLED = auto()
    """It lives and does no work. That is noticed late, so much of what it holds was sent afterwards."""


class Attempt(NamedTuple):
    model: str
    fingerprint: Hashable
    """Equal for a request and its retry."""
    hazard: Hazard
    size: int
    """In the hazard's own unit."""
    started: bool = False
    """The engine was seen to work on it."""

    @classmethod
    def of(cls, model: str, fingerprint: Hashable, cost: Cost, *, started: bool = False) -> "Attempt":
        tokens = cost.longest_prompt_tokens
        if cost.prompt_logprobs is not None and cost.prompt_tokens * cost.n >= 256:
            hazard, size = Hazard.PROMPT_LOGPROBS, cost.prompt_tokens * cost.n
        elif cost.media_items:
            hazard, size = Hazard.MEDIA, cost.prompt_tokens
        elif cost.sequences >= 256:
            hazard, size = Hazard.FAN_OUT, cost.sequences
        else:
            hazard, size = Hazard.LONG_PROMPT if tokens >= 8192 else Hazard.NONE, tokens
        return cls(model, fingerprint, hazard, size, started)

    @property
    def kind(self) -> tuple[str, Hazard]:
        return self.model, self.hazard


@dataclass(slots=True)
class _Engine:
    failures: deque[tuple[float, Attempt]] = field(default_factory=lambda: deque(maxlen=_MAX_CASUALTIES))
    outage: "_Outage | None" = None


@dataclass(slots=True)
class _Outage:
    backend: str
    casualties: dict[Hashable, Attempt]
    cause: Cause
    served: Counter[tuple[str, Hazard]]
    """The largest of each kind that had been served before it."""
    seen_before: set[Hashable]
    """Casualties of an earlier outage too, for which nobody was blamed."""
    until_s: float
    culprit: Attempt | None = None

    def judge(self) -> Attempt | None:
        suspects = filter(self._is_suspect, self.casualties.values())
        self.culprit = max(suspects, key=lambda attempt: (attempt.hazard, attempt.size), default=None)
        return self.culprit

    def holds(self, attempt: Attempt) -> bool:
        if (culprit := self.culprit) is None:
            return False
        # A logits tensor depends on the length alone, and only a length that was served is known to fit.
        is_alike = attempt.kind == culprit.kind == (culprit.model, Hazard.PROMPT_LOGPROBS)
        return attempt.fingerprint == culprit.fingerprint or (is_alike and self._is_untried(attempt))

    def _is_suspect(self, attempt: Attempt) -> bool:
        is_spike, again = attempt.hazard is Hazard.PROMPT_LOGPROBS, attempt.fingerprint in self.seen_before
        if self.cause is Cause.WENT_AWAY:
            return self._is_untried(attempt) and (is_spike or again)
        if self.cause is Cause.STALLED and not attempt.started:
            # A request that hangs an engine in its first step looks just like one that came too late.
            return self._is_untried(attempt) and again
        # A spike that was served may have been cut into smaller chunks by the load at the time.
        return self._is_untried(attempt) or is_spike or again

    def _is_untried(self, attempt: Attempt) -> bool:
        return attempt.hazard is not Hazard.NONE and attempt.size > self.served[attempt.kind]


class Quarantine:
    """One for all backends, since what killed one engine would kill its peers."""

    def __init__(self) -> None:
        self.killed_by_logits: set[str] = set()
        """Models whose engine has crashed on prompt logprobs. This outlasts the hold."""
        self._engines: defaultdict[str, _Engine] = defaultdict(_Engine)
        self._served: Counter[tuple[str, Hazard]] = Counter()
        self._outages: deque[_Outage] = deque(maxlen=_MAX_OUTAGES)
        self._suspicions: deque[tuple[float, Attempt]] = deque(maxlen=_MAX_OUTAGES)

    def served(self, backend: str, attempt: Attempt) -> None:
        if attempt.hazard is not Hazard.NONE:
            self._served[attempt.kind] = max(attempt.size, self._served[attempt.kind])
        for outage in self._outages:
            casualty = outage.casualties.pop(attempt.fingerprint, None)
            if casualty is outage.culprit and outage.backend == backend:
                outage.culprit = None  # the engine was only draining, or out of reach

    def failed(self, backend: str, attempt: Attempt, now_s: float) -> None:
        """The engine failed a request whose prefill was not seen to end."""
        engine = self._engines[backend]
        engine.failures.append((now_s, attempt))
        was_judged = engine.outage is not None and attempt.fingerprint in engine.outage.casualties
        if attempt.hazard is Hazard.PROMPT_LOGPROBS and not was_judged:
            # Its retry could reach another engine before this one is seen to be dead.
            self._suspicions.append((now_s + _SUSPICION_S, attempt))

    def died(self, backend: str, in_prefill: Iterable[Attempt], cause: Cause, now_s: float) -> None:
        """Call it again whenever more is known of the same outage."""
        engine = self._engines[backend]
        recent = [attempt for at_s, attempt in engine.failures if now_s - at_s <= _NOTICE_S]
        casualties = {attempt.fingerprint: attempt for attempt in (*recent, *in_prefill)}
        engine.failures.clear()
        if engine.outage is None:
            if not casualties:
                return
            self._forget_old(now_s)
            unexplained = {key for old in self._outages if old.culprit is None for key in old.casualties}
            until_s = now_s + _LONGEST_OUTAGE_S + HOLD_S
            seen_before = unexplained & casualties.keys()
            # Served sizes have the benefit of the doubt once: not after one of them has been blamed.
            blamed = {
                culprit.kind
                for culprit in self.culprits(now_s)
                if cause is not Cause.WENT_AWAY and culprit.size <= self._served[culprit.kind]
            }
            served = Counter({kind: size for kind, size in self._served.items() if kind not in blamed})
            engine.outage = _Outage(backend, {}, cause, served, seen_before, until_s)
            self._outages.append(engine.outage)
        engine.outage.casualties |= casualties
        if engine.outage.cause is Cause.WENT_AWAY:
            engine.outage.cause = cause
        culprit = engine.outage.judge()
        if culprit and culprit.hazard is Hazard.PROMPT_LOGPROBS and engine.outage.cause is Cause.CRASHED:
            self.killed_by_logits.add(culprit.model)

    def recovered(self, backend: str, now_s: float) -> None:
        """The engine is back, or has left the fleet. The hold runs from here."""
        engine = self._engines.pop(backend, None)
        if engine is not None and engine.outage is not None:
            engine.outage.until_s = now_s + HOLD_S

    def clear(self) -> None:
        """Hold nothing back for what has happened so far."""
        self.killed_by_logits.clear()
        self._engines.clear()
        self._outages.clear()
        self._suspicions.clear()

    def refusal(self, attempt: Attempt, now_s: float) -> Refusal | None:
        if not self._outages and not self._suspicions:
            return None
        self._forget_old(now_s)
        holds = [outage.until_s for outage in self._outages if outage.holds(attempt)]
        holds += [until_s for until_s, other in self._suspicions if other.fingerprint == attempt.fingerprint]
        return _held_back(attempt, min(max(holds) - now_s, HOLD_S)) if holds else None

    def culprits(self, now_s: float) -> list[Attempt]:
        return [o.culprit for o in self._outages if o.culprit is not None and now_s < o.until_s]

    def _forget_old(self, now_s: float) -> None:
        while self._suspicions and self._suspicions[0][0] <= now_s:
            self._suspicions.popleft()
        if any(outage.until_s <= now_s for outage in self._outages):
            self._outages = deque((o for o in self._outages if now_s < o.until_s), maxlen=_MAX_OUTAGES)


def _held_back(attempt: Attempt, hold_s: float) -> Refusal:
    what = (
        "a request for prompt logprobs" if attempt.hazard is Hazard.PROMPT_LOGPROBS else "this same request"
    )
    return Refusal(
        Reason.QUARANTINED,
        f"The engine failed while it was starting {what}, and that may have been the cause. "
        f"This one is held back for another {math.ceil(hold_s)} s, or until the gate is reloaded.",
        {"hold_s": math.ceil(hold_s)},
        retry_after_s=hold_s,
    )
