"""Does a large fleet get as much done for each engine as a lone gated one? In virtual time.

    python -m bench.large_fleet [--engines 64] [--agents 2000] [--duration 1600] [LAYOUT ...]

`central` is one scheduler over all the engines. `sidecars` is one for each, behind a model of the shipped
Envoy configuration. They are held to the mean of eight lone engines, each with its share of the agents.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from random import Random
from statistics import fmean
from typing import cast

import click

from kvgate_loadtest.call import Result
from kvgate_loadtest.engine.card import PRESETS
from kvgate_loadtest.run import Run
from kvgate_loadtest.simulation.backend import Backend, Ending, Exchange
from kvgate_loadtest.simulation.clients import Visit
from kvgate_loadtest.simulation.clock import Clock
from kvgate_loadtest.simulation.driver import FrontFactory, simulate
from kvgate_loadtest.simulation.gate import Gate
from kvgate_loadtest.what_if import capacity_of
from kvgate_loadtest.workloads.load import Load, Shape
from kvgate_policies.decisions import Reason
from kvgate_policies.settings import Settings, Slo

CARD = PRESETS["agents"]
TARGET = 0.85
LONE_ENGINES = 8
TRIES = 3


class Sidecars:
    """A session's id picks its gates, and a new session that is refused tries the next of them."""

    def __init__(self, clock: Clock, backends: list[Backend]) -> None:
        self.clock = clock
        self.tries: dict[Visit, _Try] = {}
        self._gates = [Gate(clock, [backend], Settings()) for backend in backends]

    @property
    def waiting(self) -> int:
        return sum(gate.waiting for gate in self._gates)

    def submit(self, visit: Visit) -> None:
        rng = Random(visit.result.call.session_id or visit.serial)
        gates = iter(rng.sample(self._gates, min(TRIES, len(self._gates))))
        self.tries[visit] = _Try(self, visit, next(gates), gates)
        self.tries[visit].send()

    def hang_up(self, visit: Visit) -> None:
        attempt = self.tries.pop(visit)
        attempt.gate.hang_up(cast(Visit, attempt))


@dataclass(eq=False)
class _Try:
    """Stands for a visit at a gate, so as to see its refusal before the client does."""

    front: Sidecars
    visit: Visit
    gate: Gate
    other_gates: Iterator[Gate]

    @property
    def result(self) -> Result:
        return self.visit.result

    @property
    def serial(self) -> int:
        return self.visit.serial

    def send(self) -> None:
        self.gate.submit(cast(Visit, self))

    def refuse(self, reason: str, *, retryable: bool, retry_after_s: float | None = None) -> None:
        if reason == Reason.TOO_MANY_SESSIONS and (gate := next(self.other_gates, None)):
            self.gate = gate
            self.send()
        else:
            del self.front.tries[self.visit]
            self.visit.refuse(reason, retryable=retryable, retry_after_s=retry_after_s)

    def end(self, exchange: Exchange, ending: Ending) -> None:
        del self.front.tries[self.visit]
        self.visit.end(exchange, ending)


FRONTS: dict[str, FrontFactory] = {"central": partial(Gate, settings=Settings()), "sidecars": Sidecars}


def turns_per_engine(layout: str, engines: int, shape: Shape) -> float:
    """Turns a minute. It also prints the run's other figures."""
    load = Load("agents", replace(capacity_of(CARD), engines=engines), shape)
    run, started_s = Run(layout, Slo(), load.warm_up_s), time.process_time()
    simulate(load.arrivals(), run, [CARD] * engines, FRONTS[layout], seed=shape.seed)
    tally = run.sessions
    click.echo(
        f"{layout}, {engines} engine(s), {tally.agents} agents: "
        f"{tally.turns_per_min / engines:.1f} turns a minute each, "
        f"longest wait {tally.longest_wait_s:.0f} s, {tally.timeouts} timeouts, "
        f"{tally.refused_first} first and {tally.refused_later} later turns refused; "
        f"simulated in {time.process_time() - started_s:.0f} s"
    )
    return tally.turns_per_min / engines


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("layouts", nargs=-1, type=click.Choice(list(FRONTS)))
@click.option("--engines", type=click.IntRange(min=1), default=64)
@click.option("--agents", type=click.IntRange(min=1), default=2000)
@click.option(
    "--duration", type=click.FloatRange(min=1), default=1600.0, help="Its first quarter is a warm-up."
)
def main(layouts: tuple[str, ...], engines: int, agents: int, duration: float) -> None:
    share = Shape(agents=max(1, round(agents / engines)), duration_s=duration)
    alone = fmean(turns_per_engine("central", 1, replace(share, seed=seed)) for seed in range(LONE_ENGINES))
    ratios = {
        layout: turns_per_engine(layout, engines, replace(share, agents=agents)) / alone
        for layout in layouts or FRONTS
    }
    click.echo(f"alone: {alone:.1f}; " + ", ".join(f"{name}: {ratio:.0%}" for name, ratio in ratios.items()))
    if min(ratios.values()) < TARGET:
        raise click.ClickException(f"expected at least {TARGET:.0%} of a lone engine's turns")


if __name__ == "__main__":
    main()
