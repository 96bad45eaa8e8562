"""One workload played through one front, in virtual time, and the figures that come of it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from random import Random

from msgspec import structs

from bench.compare.sidecars import Sidecars
from kvgate_loadtest.agent import Arrival
from kvgate_loadtest.caller import Caller
from kvgate_loadtest.engine.card import PRESETS, Card
from kvgate_loadtest.experiment import DEFAULT_SLO
from kvgate_loadtest.levels import Levels
from kvgate_loadtest.run import Run
from kvgate_loadtest.simulation.backend import Backend
from kvgate_loadtest.simulation.clients import Front
from kvgate_loadtest.simulation.clock import Clock
from kvgate_loadtest.simulation.direct import Direct
from kvgate_loadtest.simulation.driver import FrontFactory, simulate
from kvgate_loadtest.simulation.gate import Gate, scratch_of
from kvgate_loadtest.what_if import capacity_of, with_limits
from kvgate_loadtest.workloads.builtin import built_in
from kvgate_loadtest.workloads.load import Load, Shape
from kvgate_policies.request import Priority
from kvgate_policies.settings import Classes, OwnLevels, Settings, Slo, SloOverrides

FRONTS = ("bare", "priority", "limits", "cap", "gate", "sidecars")
QUICK_CHAT_S = 5
# The grids, in terms that scale with the card: a pool's tokens for each request, and steps of queued prefill.
_TOKENS_PER_REQUEST = (6240, 3120, 2080, 1560, 1040, 780)
_QUEUED_PREFILL_STEPS = (75, 150, 600)

Figures = dict[str, float]
"""By name. The first is the one to beat."""


@dataclass(frozen=True)
class Case:
    workload: str
    preset: str = "default"
    tier: int = 0
    """Host memory, in KV pools."""
    agents: int | None = None
    front: str = "gate"
    engines: int = 1
    duration_s: float | None = None
    unstreamed: float = 0.0
    speed: float = 1.0
    """How much faster than the card the clock runs. Figures are in the card's time."""

    @property
    def card(self) -> Card:
        card = replace(PRESETS[self.preset], priority_scheduling=self.front == "priority")
        return replace(card, host_tier_tokens=self.tier * card.pool_tokens) if self.tier else card

    @property
    def settings(self) -> Settings:
        """The load tester's default levels, as much tighter as the card is faster. Agents have none."""
        scale = self.card.step_s / Card().step_s / self.speed
        levels = [scale * level for level in structs.astuple(DEFAULT_SLO)]
        if self.workload == "mixed":
            return Settings(classes=Classes(interactive=OwnLevels(SloOverrides(*levels))))
        return Settings() if self.workload == "agents" else Settings(slo=Slo(*levels))

    def load(self, seed: int) -> Load:
        capacity = capacity_of(self.card, self.engines)
        return Load(self.workload, capacity, Shape(seed, duration_s=self.duration_s, agents=self.agents))

    def counted_span_s(self, load: Load) -> tuple[float, float]:
        return load.warm_up_s, load.shape.duration_s or built_in(self.workload, load.capacity).duration_s

    def arrivals(self, load: Load) -> Iterator[Arrival]:
        rng = Random(load.shape.seed)
        for each in load.arrivals():
            is_drawn = rng.random() < self.unstreamed
            yield replace(each, streamed=False) if is_drawn and not isinstance(each, Caller) else each

    def new_run(self, load: Load) -> Run:
        levels = None if self.workload == "agents" else Levels(self.settings)
        return Run(self.front, Slo(ttft_s=QUICK_CHAT_S / self.speed), load.warm_up_s, levels)

    def figures(self, run: Run, work_per_s: float) -> Figures:
        turns = run.sessions
        if self.workload not in ("agents", "mixed"):
            return {"score": run.all.score}
        is_mixed = self.workload == "mixed"
        return {
            "turns a minute": turns.turns_per_min / self.speed / self.engines,
            "good chats": (run.priorities[Priority.INTERACTIVE] if is_mixed else run.bystanders).goodput,
            "longest wait": turns.longest_wait_s * self.speed,
            "timeouts": turns.timeouts,
            "first turns refused": turns.refused_first,
            "later turns refused": turns.refused_later,
            "batch a minute": run.priorities[Priority.BATCH].answered / run.counted_s * 60 / self.speed,
            "work a second": work_per_s / self.speed,
        }

    def contenders(self) -> list[tuple[Card, FrontFactory]]:
        """Several, where the front has settings to choose with hindsight."""
        card = self.card
        caps = sorted({min(card.max_sequences, card.pool_tokens // tokens) for tokens in _TOKENS_PER_REQUEST})
        match self.front:
            case "bare" | "priority":
                return [(card, Direct)]
            case "cap":
                return [(card, partial(Direct, cap=cap * self.engines)) for cap in caps]
            case "limits":
                grid = product(caps, _QUEUED_PREFILL_STEPS)
                return [(with_limits(card, cap, steps * card.step_s), Direct) for cap, steps in grid]
            case "sidecars":
                return [(card, partial(Sidecars, settings=self.settings))]
        return [(card, partial(Gate, settings=self.settings, scratch=scratch_of(card)))]


def play(case: Case, seed: int = 0, contender: int = 0) -> Figures:
    (card, front), load = case.contenders()[contender], case.load(seed)
    run, (first_s, last_s) = case.new_run(load), case.counted_span_s(load)
    work_tokens = []

    def watched_front(clock: Clock, backends: list[Backend]) -> Front:
        def read() -> None:
            counters = (backend.engine.counters for backend in backends)
            work_tokens.append(
                sum(c.prompt_tokens - c.cached_prompt_tokens + c.generated_tokens for c in counters)
            )

        clock.at(first_s, read)
        clock.at(last_s, read)
        return front(clock, backends)

    simulate(case.arrivals(load), run, [card] * case.engines, watched_front, seed=seed)
    return case.figures(run, (work_tokens[1] - work_tokens[0]) / (last_s - first_s))
