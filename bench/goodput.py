"""The gate beside the bare engine, its best limits and its best cap, in virtual time.

    python -m bench.goodput [--workloads NAME...] [--presets NAME...] [--seeds N...]

Each figure is the mean over the seeds of the load tester's score, or for `agents` of turns a minute.
The limits and the cap are the best of a grid, chosen with hindsight for that workload and card.
`--set NAME=VALUE` adds a column for the gate with one number of `kvgate_policies.tuning` changed.
"""

import argparse
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import product
from random import Random
from statistics import fmean
from typing import NamedTuple
from unittest import mock

from msgspec import structs

from kvgate_loadtest.agent import Arrival
from kvgate_loadtest.caller import Caller
from kvgate_loadtest.engine.card import PRESETS, Card
from kvgate_loadtest.experiment import DEFAULT_SLO
from kvgate_loadtest.run import Run
from kvgate_loadtest.simulation.direct import Direct
from kvgate_loadtest.simulation.driver import FrontFactory, simulate
from kvgate_loadtest.simulation.gate import Gate, scratch_of
from kvgate_loadtest.what_if import capacity_of
from kvgate_loadtest.workloads.builtin import BUILT_IN
from kvgate_loadtest.workloads.load import Load, Shape, has_agents
from kvgate_policies import tuning
from kvgate_policies.settings import Settings, Slo

WORKLOADS = (*BUILT_IN, "agents")
BASELINES = ("bare", "limits", "cap")
# The grids, in terms that scale with the card: a pool's tokens for each request, and steps of queued prefill.
TOKENS_PER_REQUEST = (6240, 3120, 2080, 1560, 1040, 780)
QUEUED_PREFILL_STEPS = (75, 150, 600)


class Case(NamedTuple):
    workload: str
    preset: str
    unstreamed: float
    """The share of requests that do not stream."""


def slo_of(card: Card) -> Slo:
    """The load tester's default levels, as much tighter as the card is faster than the default one."""
    scale = card.step_s / Card().step_s
    return Slo(*(scale * level for level in structs.astuple(DEFAULT_SLO)))


def play(case: Case, seed: int, card: Card, front: FrontFactory) -> float:
    load, rng = Load(case.workload, capacity_of(card), Shape(seed)), Random(seed)
    arrivals: Iterator[Arrival] = (
        replace(each, streamed=False)
        if rng.random() < case.unstreamed and not isinstance(each, Caller)
        else each
        for each in load.arrivals()
    )
    run = Run(case.workload, slo_of(card), load.warm_up_s)
    simulate(arrivals, run, [card], front, seed=seed)
    return run.sessions.turns_per_min if has_agents(case.workload) else run.all.score


def contenders(column: str, case: Case) -> list[tuple[Card, FrontFactory]]:
    card = PRESETS[case.preset]
    caps = sorted({min(card.max_sequences, card.pool_tokens // tokens) for tokens in TOKENS_PER_REQUEST})
    match column:
        case "bare":
            return [(card, Direct)]
        case "cap":
            return [(card, partial(Direct, cap=cap)) for cap in caps]
        case "limits":
            flags = partial(replace, card, long_prefill_tokens=card.step_tokens // 8, watermark=0.05)
            queued = [round(steps * card.step_s / card.prefill_token_s) for steps in QUEUED_PREFILL_STEPS]
            return [
                (flags(max_queued_requests=cap, max_queued_tokens=tokens), Direct)
                for cap, tokens in product(caps, queued)
            ]
    settings = Settings() if has_agents(case.workload) else Settings(slo=slo_of(card))
    return [(card, partial(Gate, settings=settings, scratch=scratch_of(card)))]


def measure(seeds: list[int], cell: tuple[Case, str]) -> float:
    case, column = cell
    name, _, value = column.partition("=")
    with mock.patch.dict(vars(tuning), {name: type(vars(tuning)[name])(float(value))} if value else {}):
        return max(fmean(play(case, seed, *each) for seed in seeds) for each in contenders(column, case))


def change(text: str) -> str:
    name, _, value = text.partition("=")
    if not (name.isupper() and hasattr(tuning, name)):
        raise argparse.ArgumentTypeError(f"kvgate_policies.tuning has no {name}")
    float(value)
    return text


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--presets", nargs="+", choices=PRESETS, default=["default"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--unstreamed", type=float, default=0.0, metavar="SHARE")
    parser.add_argument("--baselines", nargs="*", choices=BASELINES, default=BASELINES)
    parser.add_argument("--set", action="append", type=change, default=[], metavar="NAME=VALUE")
    options = parser.parse_args(words)

    cases = [Case(*each, options.unstreamed) for each in product(options.workloads, options.presets)]
    columns = [*options.baselines, "gate", *options.set]
    print("| workload | preset |", " | ".join(columns), "|\n" + "|---" * (len(columns) + 2) + "|")
    with ProcessPoolExecutor() as workers:
        figures = workers.map(partial(measure, options.seeds), product(cases, columns))
        for case in cases:
            row = (f"{next(figures):.{1 if has_agents(case.workload) else 3}f}" for _ in columns)
            print(f"| {case.workload} | {case.preset} |", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
