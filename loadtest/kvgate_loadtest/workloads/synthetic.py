"""A seeded workload made of streams of requests, and of agents. These structs are also the YAML format."""

import heapq
import math
from collections.abc import Iterator
from itertools import count, repeat
from random import Random
from statistics import fmean
from typing import Annotated, Literal

from msgspec import Meta, Struct

from kvgate_loadtest.call import SPAN_TOKENS, Call
from kvgate_loadtest.workloads.capacity import Capacity
from kvgate_loadtest.workloads.lengths import Count, Lengths, NonNegative, Positive, draw
from kvgate_loadtest.workloads.sessions import MOST_AGENTS, Team
from kvgate_policies.request import Priority


class Bursts(Struct, frozen=True, forbid_unknown_fields=True):
    requests: Annotated[int, Meta(gt=0, le=100_000)]
    every_s: Positive | None = None
    within_s: NonNegative = 0.0
    first_s: NonNegative = 0.0

    def __post_init__(self) -> None:
        if self.every_s is not None and self.within_s > self.every_s:
            raise ValueError("`within_s` is longer than `every_s`")

    def times(self, rng: Random) -> Iterator[float]:
        for start_s in count(self.first_s, self.every_s) if self.every_s else [self.first_s]:
            yield from sorted(start_s + rng.uniform(0, self.within_s) for _ in range(self.requests))


class SharedPrefix(Struct, frozen=True, forbid_unknown_fields=True):
    """Each prompt gets one of `variants` texts in front of its own tokens."""

    tokens: Annotated[int, Meta(ge=SPAN_TOKENS, le=10_000_000)]
    variants: Count = 1


class Stream(Struct, frozen=True, forbid_unknown_fields=True):
    prompt_tokens: Count | Lengths
    answer_tokens: Count | Lengths
    rate: Annotated[float, Meta(gt=0, le=1e5)] | None = None
    """Requests a second, at random times."""
    load: Annotated[float, Meta(gt=0, le=1000)] | None = None
    """The same, as a share of what the target could serve."""
    bursts: Bursts | None = None
    shared_prefix: SharedPrefix | None = None
    tenant: str = "default"
    priority: Literal["interactive", "standard", "batch"] = "standard"
    streamed: bool = True
    max_tokens: Count | None = None
    prompt_logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    concurrency: Annotated[int, Meta(gt=0, le=MOST_AGENTS)] | None = None
    """A backlog that never empties: so many clients each send a request when their last has ended."""

    def __post_init__(self) -> None:
        if [self.rate, self.load, self.bursts, self.concurrency].count(None) != 3:
            raise ValueError("give exactly one of `rate`, `load`, `bursts` and `concurrency`")

    def mean_rate(self, capacity: Capacity) -> float:
        if self.bursts:
            return self.bursts.requests / (self.bursts.every_s or math.inf)
        if self.load:
            rng = Random(0)
            calls = (self._call(0.0, 0, rng) for _ in range(2000))
            own = ((call.prompt_tokens - len(call.spans) * SPAN_TOKENS, call.answer_tokens) for call in calls)
            return self.load * capacity.engines / fmean(capacity.engine_s(*lengths) for lengths in own)
        return self.rate or 0.0

    def calls(self, index: int, capacity: Capacity, seed: int) -> Iterator[Call]:
        rng = Random(f"{seed}/{index}")
        if self.concurrency:
            times: Iterator[float] = repeat(0.0)
        else:
            times = self.bursts.times(rng) if self.bursts else poisson(self.mean_rate(capacity), rng)
        return (self._call(at_s, index, rng) for at_s in times)

    def _call(self, at_s: float, index: int, rng: Random) -> Call:
        prompt_tokens, answer_tokens = draw(self.prompt_tokens, rng), draw(self.answer_tokens, rng)
        spans: tuple[int, ...] = ()
        if prefix := self.shared_prefix:
            first_id = (index << 48) + (rng.randrange(prefix.variants) << 20)
            spans = tuple(range(first_id, first_id + prefix.tokens // SPAN_TOKENS))
            prompt_tokens += prefix.tokens
        return Call(
            at_s,
            prompt_tokens,
            min(answer_tokens, self.max_tokens or answer_tokens),
            spans,
            self.tenant,
            Priority[self.priority.upper()],
            self.streamed,
            self.max_tokens,
            self.prompt_logprobs,
        )


class Synthetic(Struct, frozen=True, forbid_unknown_fields=True):
    streams: list[Stream] = []
    duration_s: Positive = 60.0
    version: Literal[1] = 1
    agents: list[Team] = []
    warm_up_s: NonNegative = 0.0
    """The first part of the duration, which is not counted. Agents start during its first half."""

    def __post_init__(self) -> None:
        if not 0 < len(self.streams) + len(self.agents) <= 1000:
            raise ValueError("`streams` and `agents` must list from 1 to 1,000 entries between them")
        if self.warm_up_s >= self.duration_s:
            raise ValueError("`warm_up_s` must be shorter than `duration_s`")

    def mean_rate(self, capacity: Capacity) -> float:
        return sum(stream.mean_rate(capacity) for stream in self.streams)

    def calls(self, capacity: Capacity, seed: int) -> Iterator[Call]:
        """In order of arrival, and without end: the caller cuts it at `duration_s` or elsewhere."""
        numbered = ((index, each) for index, each in enumerate(self.streams) if not each.concurrency)
        return heapq.merge(
            *(each.calls(index, capacity, seed) for index, each in numbered), key=lambda call: call.at_s
        )


def poisson(rate: float, rng: Random) -> Iterator[float]:
    at_s = 0.0
    while True:
        at_s += rng.expovariate(rate)
        yield at_s
