"""Chat, agents and batch on one engine: through the gate, bare, and bare with priority scheduling.

    python -m bench.mixed [--presets NAME...] [--seeds N...] [--tight]

It runs in virtual time. Chats have the load tester's default levels, scaled to the card, and the others
have none. Work is the tokens that the engine prefilled or generated in each second of the load, so cache
hits and whatever was computed again after a preemption do not count.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import product

from msgspec import structs

from bench.goodput import slo_of
from kvgate_loadtest.engine.card import PRESETS
from kvgate_loadtest.levels import Levels
from kvgate_loadtest.run import Run
from kvgate_loadtest.simulation.backend import Backend
from kvgate_loadtest.simulation.clients import Front
from kvgate_loadtest.simulation.clock import Clock
from kvgate_loadtest.simulation.direct import Direct
from kvgate_loadtest.simulation.driver import simulate
from kvgate_loadtest.simulation.gate import Gate
from kvgate_loadtest.what_if import capacity_of
from kvgate_loadtest.workloads.builtin import mixed
from kvgate_loadtest.workloads.load import Load, Shape
from kvgate_policies.request import Priority
from kvgate_policies.settings import Classes, OwnLevels, Settings, Slo, SloOverrides

FRONTS = ("bare", "priority", "gate")
COLUMNS = (
    "chats good",
    "turns a minute",
    "later turns refused",
    "timeouts",
    "batch a minute",
    "work a second",
)
TIGHT = Slo(ttft_s=2, tpot_s=0.1)


def play(preset: str, seed: int, front: str, *, tight: bool = False) -> dict[str, float]:
    card = replace(PRESETS[preset], priority_scheduling=front == "priority")
    chat_levels = OwnLevels(SloOverrides(*structs.astuple(TIGHT if tight else slo_of(card))))
    settings, workload = Settings(classes=Classes(interactive=chat_levels)), mixed(capacity_of(card))
    work_tokens = []

    def watched_front(clock: Clock, backends: list[Backend]) -> Front:
        def read() -> None:
            done = backends[0].engine.counters
            work_tokens.append(done.prompt_tokens - done.cached_prompt_tokens + done.generated_tokens)

        clock.at(workload.warm_up_s, read)
        clock.at(workload.duration_s, read)
        return Gate(clock, backends, settings) if front == "gate" else Direct(clock, backends)

    run = Run(front, Slo(), workload.warm_up_s, Levels(settings))
    simulate(Load(workload, capacity_of(card), Shape(seed)).arrivals(), run, [card], watched_front, seed=seed)
    figures = (
        run.priorities[Priority.INTERACTIVE].goodput,
        run.sessions.turns_per_min,
        run.sessions.refused_later,
        run.sessions.timeouts,
        run.priorities[Priority.BATCH].answered / run.counted_s * 60,
        (work_tokens[1] - work_tokens[0]) / (workload.duration_s - workload.warm_up_s),
    )
    return dict(zip(COLUMNS, figures, strict=True))


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--presets", nargs="+", choices=PRESETS, default=["default"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--tight", action="store_true", help="Give chats 2 s, and 0.1 s a token.")
    options = parser.parse_args(words)

    cases = list(product(options.presets, options.seeds, FRONTS))
    print("| preset | seed | front |", " | ".join(COLUMNS), "|\n" + "|---" * (len(COLUMNS) + 3) + "|")
    with ProcessPoolExecutor() as workers:
        rows = workers.map(partial(play, tight=options.tight), *zip(*cases, strict=True))
        for case, row in zip(cases, rows, strict=True):
            cells = map(format, row.values(), (".1%", ".1f", "d", "d", ".1f", ",.0f"))
            print("|", " | ".join([*map(str, case), *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
