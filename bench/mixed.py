"""Chat, agents and batch on one engine: through the gate, bare, and bare with priority scheduling.

    python -m bench.mixed [--presets NAME...] [--seeds N...] [--tight] [--vllm]

Chats have the load tester's default levels, scaled to the card, and the others have none. Work is the
tokens that the engine prefilled or generated in each second of the load, so cache hits and whatever was
computed again after a preemption do not count.

It runs in virtual time. With `--vllm` it runs on real vLLM with a modelled forward pass, which needs an
idle machine and about 20 minutes a seed. All figures are in the card's time.
"""

import argparse
import asyncio
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import msgspec
from msgspec import structs

from bench.goodput import slo_of
from bench.on_vllm import hastened, running_gate, running_vllm
from kvgate.backends.settings import BackendSettings
from kvgate.cli.shared.meter import Meter
from kvgate_loadtest.engine.card import PRESETS, Card
from kvgate_loadtest.levels import Levels
from kvgate_loadtest.live import runner
from kvgate_loadtest.live.client import AnswerLength, Endpoint
from kvgate_loadtest.live.probe import probe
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
from kvgate_policies.settings import Classes, OwnLevels, Policy, Settings, Slo, SloOverrides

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
RESULTS = Path("build/mixed")
VLLM_SPEED, VLLM_DURATION_S = 4, 1200


def play(preset: str, seed: int, front: str, *, tight: bool = False) -> dict[str, float]:
    card = replace(PRESETS[preset], priority_scheduling=front == "priority")
    settings, workload = settings_for(card, tight=tight), mixed(capacity_of(card))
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
    return figures_of(run, (work_tokens[1] - work_tokens[0]) / (workload.duration_s - workload.warm_up_s))


def play_on_vllm(preset: str, seed: int, front: str, *, tight: bool = False) -> dict[str, float]:
    card, speed = replace(PRESETS[preset], priority_scheduling=front == "priority"), VLLM_SPEED
    settings = settings_for(card, tight=tight, speed=speed)
    capacity = capacity_of(
        replace(card, step_s=card.step_s / speed, prefill_token_s=card.prefill_token_s / speed)
    )
    workload, duration_s = mixed(capacity), VLLM_DURATION_S / speed
    workload = structs.replace(workload, agents=[hastened(team, speed) for team in workload.agents])
    load = Load(workload, capacity, Shape(seed, duration_s=duration_s))
    run = Run(front, Slo(), load.warm_up_s, Levels(settings))

    async def work_tokens_after(delay_s: float, engine_url: str) -> int:
        await asyncio.sleep(delay_s)
        (done,) = await Meter([BackendSettings(engine_url)]).readings()
        return (done.prompt_tokens or 0) - (done.cache_hit_tokens or 0) + (done.generated_tokens or 0)

    async def work_per_s(url: str, engine_url: str) -> float:
        target = await probe(Endpoint(url, answer_length=AnswerLength.STOP_AFTER), None)
        first, last, _ = await asyncio.gather(
            work_tokens_after(load.warm_up_s, engine_url),
            work_tokens_after(duration_s, engine_url),
            runner.play(load.arrivals(), run, target.endpoint, target.prompts),
        )
        return (last - first) / (duration_s - load.warm_up_s)

    with running_front(card, front, settings) as urls:
        return figures_of(run, asyncio.run(work_per_s(*urls)), speed)


@contextmanager
def running_front(card: Card, front: str, settings: Settings) -> Iterator[tuple[str, str]]:
    """The URL for clients, and the engine's. A gate that only observes tells vLLM each request's priority."""
    RESULTS.mkdir(parents=True, exist_ok=True)
    config, policy = RESULTS / "gate.yaml", Policy.OBSERVE if front == "priority" else settings.policy
    config.write_bytes(msgspec.yaml.encode({"policy": policy, "classes": settings.classes}))
    with ExitStack() as stack:
        url = engine_url = stack.enter_context(running_vllm(card, VLLM_SPEED, RESULTS))
        if front != "bare":
            url = stack.enter_context(running_gate(engine_url, RESULTS, "--config", str(config)))
        yield url, engine_url


def settings_for(card: Card, *, tight: bool, speed: float = 1) -> Settings:
    levels = (level and level / speed for level in structs.astuple(TIGHT if tight else slo_of(card)))
    return Settings(classes=Classes(interactive=OwnLevels(SloOverrides(*levels))))


def figures_of(run: Run, work_per_s: float, speed: float = 1) -> dict[str, float]:
    figures = (
        run.priorities[Priority.INTERACTIVE].goodput,
        run.sessions.turns_per_min / speed,
        run.sessions.refused_later,
        run.sessions.timeouts,
        run.priorities[Priority.BATCH].answered / run.counted_s * 60 / speed,
        work_per_s / speed,
    )
    return dict(zip(COLUMNS, figures, strict=True))


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--presets", nargs="+", choices=PRESETS, default=["default"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--tight", action="store_true", help="Give chats 2 s, and 0.1 s a token.")
    parser.add_argument("--vllm", action="store_true", help="Play at real vLLM, with the default preset.")
    options = parser.parse_args(words)
    if options.vllm and options.presets != ["default"]:
        parser.error("--vllm has only the default preset")

    cases = list(product(options.presets, options.seeds, FRONTS))
    print("| preset | seed | front |", " | ".join(COLUMNS), "|\n" + "|---" * (len(COLUMNS) + 3) + "|")
    with ProcessPoolExecutor(1 if options.vllm else None) as workers:
        play_one = partial(play_on_vllm if options.vllm else play, tight=options.tight)
        for case, row in zip(cases, workers.map(play_one, *zip(*cases, strict=True)), strict=True):
            cells = map(format, row.values(), (".1%", ".1f", "d", "d", ".1f", ",.0f"))
            print("|", " | ".join([*map(str, case), *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
