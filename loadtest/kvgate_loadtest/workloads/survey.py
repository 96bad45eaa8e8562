"""What a load will offer, counted before any of it is sent."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from kvgate_loadtest.call import Call
from kvgate_loadtest.run import Run
from kvgate_policies.request import Priority

_MOST_TENANTS = 10_000


@dataclass
class Survey:
    requests: int = 0
    """Not the agents' turns, whose number depends on the target."""
    sessions: int = 0
    """The runs of two or more requests that wait for one another."""
    agents: int = 0
    callers: int = 0
    """Of the streams that are closed loops."""
    span_s: float = 0.0
    prompt_tokens: int = 0
    answer_tokens: int = 0
    longest_prompt_tokens: int = 0
    has_prompt_logprobs: bool = False
    skipped: Counter[str] = field(default_factory=Counter)
    tenants: set[str] = field(default_factory=set)
    priorities: set[Priority] = field(default_factory=set)

    @property
    def rate(self) -> float:
        return self.requests / max(self.span_s, 1.0)

    @property
    def mean_prompt_tokens(self) -> int:
        return round(self.prompt_tokens / max(self.requests, 1))

    def add(self, session: Sequence[Call]) -> None:
        self.sessions += len(session) > 1
        for call in session:
            self.requests += 1
            self.span_s = max(self.span_s, call.at_s)
            self.prompt_tokens += call.prompt_tokens
            self.answer_tokens += call.answer_tokens
            self.longest_prompt_tokens = max(self.longest_prompt_tokens, call.prompt_tokens)
            self.add_kind(call.tenant, call.priority, call.prompt_logprobs)

    def add_kind(self, tenant: str, priority: Priority, prompt_logprobs: int | None = None) -> None:
        if len(self.tenants) < _MOST_TENANTS:
            self.tenants.add(tenant)
        self.priorities.add(priority)
        self.has_prompt_logprobs |= prompt_logprobs is not None

    def as_played(self, run: Run, *, closed_loop: bool) -> Self:
        """The target decides how much a closed loop sends, and how many tokens a text has."""
        return replace(
            self,
            requests=run.all.offered,
            span_s=run.counted_s if closed_loop else self.span_s,
            prompt_tokens=run.all.offered_prompt_tokens,
            answer_tokens=run.all.offered_tokens - run.all.offered_prompt_tokens,
            longest_prompt_tokens=run.all.longest_prompt_tokens,
        )
