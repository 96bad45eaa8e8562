"""A workload from any source, cut and scaled as asked, that can be played any number of times."""

import heapq
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from random import Random

from msgspec import structs

from kvgate_loadtest.agent import Agent, Arrival
from kvgate_loadtest.call import Call
from kvgate_loadtest.caller import Caller
from kvgate_loadtest.errors import LoadError
from kvgate_loadtest.traces.columns import Layout
from kvgate_loadtest.traces.links import linked
from kvgate_loadtest.traces.prompt_rows import conversations
from kvgate_loadtest.traces.reader import Contents, contents_of, read_prompts, read_timed, read_untimed
from kvgate_loadtest.workloads.builtin import WITH_AGENTS, built_in
from kvgate_loadtest.workloads.capacity import Capacity
from kvgate_loadtest.workloads.survey import Survey
from kvgate_loadtest.workloads.synthetic import Stream, Synthetic, poisson
from kvgate_policies.request import Priority
from kvgate_policies.tuning import SDK_TIMEOUT_S

TOO_LONG = "too long for the model"
_MOST_SYNTHETIC_REQUESTS = 20_000_000
_SAMPLED_REQUESTS = 1000

Source = str | Synthetic | Path
"""A built-in workload's name, a workload file's contents, a trace, or a file of prompts."""


def has_agents(source: Source) -> bool:
    return bool(source.agents) if isinstance(source, Synthetic) else source in WITH_AGENTS


@dataclass(frozen=True)
class Shape:
    seed: int = 0
    rate: float | None = None
    """Requests a second. A trace's own times give way to random ones."""
    rate_scale: float = 1.0
    prompt_scale: float = 1.0
    start_s: float = 0.0
    duration_s: float | None = None
    max_requests: int | None = None
    layout: Layout = field(default_factory=Layout)
    agents: int | None = None
    """In each of the workload's teams."""
    timeout_s: float = SDK_TIMEOUT_S
    """For a turn's first token."""
    concurrency: int | None = None
    """This many callers take the requests in turn, and the workload's own times do not apply."""


@dataclass(frozen=True)
class Load:
    source: Source
    capacity: Capacity
    shape: Shape = field(default_factory=Shape)

    @property
    def warm_up_s(self) -> float:
        """It keeps its share of a duration that has been changed."""
        if isinstance(self.source, Path) or not (workload := self._synthetic(self.source)).warm_up_s:
            return 0.0
        return workload.warm_up_s / workload.duration_s * (self.shape.duration_s or workload.duration_s)

    @cached_property
    def contents(self) -> Contents | None:
        return contents_of(self.source, self.shape.layout) if isinstance(self.source, Path) else None

    @property
    def has_own_prompts(self) -> bool:
        return self.contents is not None and not self.contents.has_lengths

    @property
    def is_endless(self) -> bool:
        """Whether the source has more requests for as long as they are wanted."""
        if isinstance(self.source, Path):
            return self.has_own_prompts and self.shape.duration_s is not None
        return self._synthetic(self.source).mean_rate(self.capacity) > 0

    @property
    def closed_loop_s(self) -> float:
        """For how long a closed loop sends."""
        if isinstance(self.source, Path) or self.shape.max_requests:
            return self.shape.duration_s or math.inf
        return self.shape.duration_s or self._synthetic(self.source).duration_s

    def arrivals(self) -> Iterator[Arrival]:
        """The calls, the callers and the agents, in order of time."""
        return heapq.merge(
            self._backlogs(), self._calls_and_callers(), self.agents(), key=lambda arrival: arrival.at_s
        )

    def agents(self) -> list[Agent]:
        """The same agents every time, to be played once."""
        if isinstance(self.source, Path):
            return []
        workload, shape = self._synthetic(self.source), self.shape
        everyone: list[Agent] = []
        for index, team in enumerate(workload.agents):
            if shape.agents:
                team = structs.replace(team, count=shape.agents, pools=None)
            until_s = shape.duration_s or (math.inf if team.sessions else workload.duration_s)
            members = team.agents(index, self.capacity, shape.seed, self.warm_up_s / 2)
            everyone += (replace(agent, until_s=until_s, timeout_s=shape.timeout_s) for agent in members)
        return sorted(everyone, key=lambda agent: agent.at_s)

    def calls(self, skipped: Counter[str] | None = None) -> Iterator[Call]:
        """The same calls every time, in order of arrival."""
        skipped = Counter() if skipped is None else skipped
        return self._fitted(self._from_source(skipped), skipped)

    def survey(self) -> Survey:
        """Reads the whole load, so that a bad row stops a test before it starts and not an hour in."""
        survey = Survey()
        for session in self._sessions(self._surveyed_calls(survey.skipped)):
            survey.add(session)
        if self.shape.concurrency and not isinstance(self.source, Path):
            for stream in self._synthetic(self.source).streams:  # a rare one may be missing from the sample
                survey.add_kind(stream.tenant, Priority[stream.priority.upper()], stream.prompt_logprobs)
        for _, stream in self._closed_streams():
            survey.add_kind(stream.tenant, Priority[stream.priority.upper()], stream.prompt_logprobs)
            survey.callers += stream.concurrency or 0
            survey.span_s = max(survey.span_s, self._pace()[1])
        for agent in self.agents():
            survey.add_kind(agent.tenant, agent.priority)
            survey.agents += 1
            if agent.until_s < math.inf:
                survey.span_s = max(survey.span_s, agent.until_s)
        return survey

    def _surveyed_calls(self, skipped: Counter[str]) -> Iterator[Call]:
        """How far a closed loop will get is not known, so this takes one pass of a file, or a sample."""
        if not self.shape.concurrency:
            return self.calls(skipped)
        if isinstance(self.source, Path):
            return replace(self, shape=replace(self.shape, duration_s=None)).calls(skipped)
        sample = islice(self._from_source(skipped), self.shape.max_requests or _SAMPLED_REQUESTS)
        return self._fitted(sample, skipped)

    def _closed_streams(self) -> list[tuple[int, Stream]]:
        streams = [] if isinstance(self.source, Path) else self._synthetic(self.source).streams
        return [(index, stream) for index, stream in enumerate(streams) if stream.concurrency]

    def _backlogs(self) -> Iterator[Caller]:
        for index, stream in self._closed_streams():
            calls = stream.calls(index, self.capacity, self.shape.seed)
            # Bounded, or a stream whose every prompt is too long would be read for ever.
            sessions = ([call] for call in self._sized(islice(calls, _MOST_SYNTHETIC_REQUESTS), Counter()))
            yield from [Caller(0.0, sessions, self._pace()[1])] * (stream.concurrency or 0)

    def _calls_and_callers(self) -> Iterator[Call | Caller]:
        sessions = self._sessions(self.calls())
        if not self.shape.concurrency:
            yield from (calls[0] if len(calls) == 1 else Caller(calls[0].at_s, [calls]) for calls in sessions)
            return
        first = list(islice(sessions, 1))  # a trace reads far ahead for it, before the clock starts
        yield from [Caller(0.0, chain(first, sessions), self.closed_loop_s)] * self.shape.concurrency

    def _sessions(self, calls: Iterator[Call]) -> Iterator[list[Call]]:
        if not isinstance(self.source, Path):
            return ([call] for call in calls)
        return conversations(calls) if self.has_own_prompts else linked(calls)

    def _synthetic(self, source: str | Synthetic) -> Synthetic:
        return built_in(source, self.capacity) if isinstance(source, str) else source

    def _fitted(self, calls: Iterable[Call], skipped: Counter[str]) -> Iterator[Call]:
        timed = (_at(call, 0.0) for call in calls) if self.shape.concurrency else self._paced(calls)
        # Only the server knows how long a text is, so one that seems too long is still sent.
        return islice(timed if self.has_own_prompts else self._sized(timed, skipped), self.shape.max_requests)

    def _sized(self, calls: Iterable[Call], skipped: Counter[str]) -> Iterator[Call]:
        scale = self.shape.prompt_scale
        for call in calls:
            room_tokens = self.capacity.context_tokens - max(call.answer_tokens, call.max_tokens or 0)
            if call.prompt_tokens > room_tokens:
                skipped[TOO_LONG] += 1
            elif scale == 1:
                yield call
            else:
                tokens = max(1, min(round(call.prompt_tokens * scale), room_tokens))
                yield replace(call, prompt_tokens=tokens, spans=call.spans[: tokens // call.span_tokens])

    def _paced(self, calls: Iterable[Call]) -> Iterator[Call]:
        speed, duration_s = self._pace()
        for call in calls:
            at_s = (call.at_s - self.shape.start_s) / speed
            if at_s >= duration_s:
                return
            if at_s >= 0:
                yield call if at_s == call.at_s and speed == 1 else _at(call, at_s, speed)

    def _pace(self) -> tuple[float, float]:
        """How many times faster than the source to play, and for how long."""
        shape = self.shape
        if isinstance(self.source, Path):
            speed, duration_s = shape.rate_scale, shape.duration_s or math.inf
            own_rate = (shape.rate or 0.0) if self.is_endless else 0.0
        else:
            workload = self._synthetic(self.source)
            speed, duration_s = shape.rate_scale, shape.duration_s or workload.duration_s
            own_rate = workload.mean_rate(self.capacity)
            if shape.rate is not None:
                if not own_rate:
                    raise LoadError("--rate cannot apply to a workload of single bursts")
                speed *= shape.rate / own_rate
        expected = own_rate and own_rate * (shape.start_s + speed * duration_s)
        if _MOST_SYNTHETIC_REQUESTS < min(expected, shape.max_requests or expected) < math.inf:
            raise LoadError(f"that would be about {expected:.2g} requests; lower the rate or the duration")
        return speed, duration_s

    def _from_source(self, skipped: Counter[str]) -> Iterator[Call]:
        source, shape = self.source, self.shape
        if not isinstance(source, Path):
            return self._synthetic(source).calls(self.capacity, shape.seed)
        if self.has_own_prompts:
            calls = self._own_prompts(source, skipped)
        elif shape.rate is None and (not shape.concurrency or (self.contents and self.contents.has_times)):
            return read_timed(source, shape.layout, skipped)
        else:
            calls = read_untimed(source, shape.layout, skipped)
        return calls if shape.rate is None else map(_at, calls, poisson(shape.rate, Random(shape.seed)))

    def _own_prompts(self, path: Path, skipped: Counter[str]) -> Iterator[Call]:
        shape = self.shape
        if shape.start_s:
            raise LoadError(f"{path}: prompts have no times, so --start does not apply")
        if not (shape.rate or shape.concurrency):
            raise LoadError(f"{path}: prompts have no times; pass --concurrency N or --rate R")
        call = None
        for call in read_prompts(path, skipped):
            yield call
        while call and self.is_endless:
            yield from read_prompts(path, Counter())


def _at(call: Call, at_s: float, speed: float | None = None) -> Call:
    """With no `speed` the time is not the recorded one, so nothing is known of a session's pauses."""
    if (link := call.link) and link.took_s is not None:
        link = link._replace(took_s=speed and link.took_s / speed)
    return replace(call, at_s=at_s, link=link, pause_s=call.pause_s and call.pause_s / (speed or 1))
