"""One load played at each of several contenders in turn, once or in the steps of a ramp."""

import math
from bisect import insort
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from kvgate_loadtest.agent import Arrival
from kvgate_loadtest.errors import LoadError
from kvgate_loadtest.goals import TENANT, Goal, misses
from kvgate_loadtest.levels import Levels
from kvgate_loadtest.ramp import Ramp, search, why_too_short
from kvgate_loadtest.run import Run, Tally
from kvgate_loadtest.workloads.load import Load
from kvgate_loadtest.workloads.sessions import MOST_AGENTS
from kvgate_loadtest.workloads.survey import Survey
from kvgate_policies.settings import Slo

DEFAULT_SLO = Slo(ttft_s=5.0, ttft_per_prompt_token_s=0.0015, tpot_s=0.25, stall_s=3.0)
DEFAULT_RAMP_GOAL = Goal(0.9)
_FIRST_SCALE, _LEAST_SCALE, _MOST_SCALE = 0.25, 1 / 16, 32


class Contender(NamedTuple):
    label: str
    play: Callable[[Iterable[Arrival], Run], None]
    meaning: str | None = None


@dataclass
class Trial:
    run: Run
    load: Load
    survey: Survey
    level: float = 1
    """A ramp's factor on the rate or on the prompts, or its number of clients."""
    ramp: Ramp | None = None

    @property
    def name(self) -> str:
        return f"{self.run.label} at {self.ramp.name_of(self.level)}" if self.ramp else self.run.label


Progress = Callable[[Trial], AbstractContextManager[object]]
"""Held open while a trial plays."""


@dataclass
class Experiment:
    workload: str
    measured_on: str
    """Where the figures come from, in words. Every report carries it."""
    load: Load
    slo: Slo = DEFAULT_SLO
    answer_length: str | None = None
    ramp: Ramp | None = None
    goals: Sequence[Goal] = ()
    levels: Levels | None = None
    warnings: list[str] = field(default_factory=list)
    legend: list[str] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)
    """Each contender's together, from the lowest level to the highest."""
    _surveys: dict[float, Survey] = field(default_factory=dict)
    _own_survey: Survey | None = None

    def conduct(self, contenders: Sequence[Contender], progress: Progress = nullcontext) -> None:
        """Ctrl-C ends it early, and keeps what was measured."""
        try:
            for contender in contenders:
                if contender.meaning:
                    self.legend.append(f"{contender.label}: {contender.meaning}.")
                if self.ramp:
                    self._climb(self.ramp, contender, progress)
                else:
                    self._play(contender, 1, progress)
        except KeyboardInterrupt:
            if not self.trials:
                raise
            self.warnings.append("Interrupted: the figures cover only the requests that had ended.")

    def survey(self) -> Survey:
        """Of the load as it was given."""
        survey = self._own_survey = self._own_survey or self.load.survey()
        if not (survey.requests or survey.agents or survey.callers):
            skipped = "".join(f"; {rows} rows {cause}" for cause, rows in survey.skipped.items())
            raise LoadError(f"{self.workload} has no requests to play{skipped}")
        return survey

    def own_levels(self) -> dict[str, Slo]:
        """Of each class and tenant in the load whose levels are not those that it would inherit."""
        if (levels := self.levels) is None:
            return {}
        own, classes = {}, {each for trial in self.trials for each in trial.run.priorities}
        for priority in sorted(classes):
            if (slo := levels.slo("", priority)) != self.slo:
                own[priority.name.lower()] = slo
        for name in sorted({each for trial in self.trials for each in trial.run.tenants}):
            if (tenant := levels.tenant(name)).slo:
                own[TENANT + name] = levels.slo(name, tenant.priority_for(None))
        return own

    def labels(self) -> list[str]:
        return list(dict.fromkeys(trial.run.label for trial in self.trials))

    def trials_of(self, label: str) -> list[Trial]:
        return [trial for trial in self.trials if trial.run.label == label]

    @property
    def ramp_goals(self) -> Sequence[Goal]:
        return self.goals or [DEFAULT_RAMP_GOAL]

    def passes(self, trial: Trial) -> bool:
        return not trial.run.interrupted and not misses(self.ramp_goals, trial.run)

    def highest(self, label: str) -> Trial | None:
        """The highest step of a ramp that met the goals."""
        return next(filter(self.passes, reversed(self.trials_of(label))), None)

    def _climb(self, ramp: Ramp, contender: Contender, progress: Progress) -> None:
        def passes(level: float) -> bool:
            if not ramp.counts:
                if not (survey := self._survey_at(level)).requests:
                    return True
                for trial in self.trials_of(contender.label):
                    if self._survey_at(trial.level) == survey:  # prompts stop growing at the context limit
                        return self.passes(trial)
            return self.passes(self._play(contender, level, progress))

        if not search(passes, *self._levels(ramp), whole=ramp.counts):
            self.warnings.append(f"{contender.label} passed every step, so its limit was not found.")
        if trial := self.highest(contender.label):
            self._warn_if_short(trial)

    def _levels(self, ramp: Ramp) -> tuple[float, float, float]:
        """The first, the least and the most."""
        shape, survey = self.load.shape, self.survey()
        if ramp is Ramp.AGENTS:
            return shape.agents or math.ceil(survey.agents * _FIRST_SCALE), 1, MOST_AGENTS
        if ramp is Ramp.CONCURRENCY:
            most = min(
                MOST_AGENTS,
                shape.max_requests or math.inf,
                math.inf if self.load.is_endless else survey.requests,
            )
            return min(shape.concurrency or 1, most), 1, most
        return _FIRST_SCALE, _LEAST_SCALE, _MOST_SCALE

    def _warn_if_short(self, trial: Trial) -> None:
        survey, allowed_wait_s = trial.survey, 0.0
        # Only an open loop's queue grows.
        if self.slo.ttft_s and not survey.agents and not trial.load.shape.concurrency:
            allowed_wait_s = self.slo.first_token_s(survey.mean_prompt_tokens)
        if reason := why_too_short(trial.run, survey.span_s or trial.run.counted_s, allowed_wait_s):
            self.warnings.append(
                f"{trial.name} was too short a step to trust: {reason}. Give a longer --duration."
            )

    def _load_at(self, level: float) -> Load:
        shape = self.load.shape
        match self.ramp:
            case Ramp.RATE:
                shape = replace(shape, rate_scale=shape.rate_scale * level)
            case Ramp.CONTEXT:
                shape = replace(shape, prompt_scale=level)
            case Ramp.CONCURRENCY:
                shape = replace(shape, concurrency=int(level))
            case Ramp.AGENTS:
                shape = replace(shape, agents=int(level))
        return replace(self.load, shape=shape)

    def _survey_at(self, level: float) -> Survey:
        if self.ramp in (None, Ramp.CONCURRENCY):
            return self.survey()
        if level not in self._surveys:
            self._surveys[level] = self._load_at(level).survey()
        return self._surveys[level]

    def _play(self, contender: Contender, level: float, progress: Progress) -> Trial:
        load = self._load_at(level)
        run = Run(contender.label, self.slo, load.warm_up_s, self.levels)
        # A run tallies only so many tenants, and these must be among them.
        run.tenants = {goal.tenant: Tally() for goal in self.goals if goal.tenant is not None}
        trial = Trial(run, load, self._survey_at(level), level, self.ramp)
        first = len(self.trials) - len(self.trials_of(contender.label))
        insort(self.trials, trial, first, key=lambda each: each.level)
        try:
            with progress(trial):
                contender.play(load.arrivals(), run)
        except KeyboardInterrupt:
            run.interrupted = True
            raise
        finally:
            if load.shape.concurrency or load.has_own_prompts:
                trial.survey = trial.survey.as_played(run, closed_loop=bool(load.shape.concurrency))
        return trial
