"""Do three engines get three times one gated engine's work done, in each layout?

    python -m bench.layouts [LAYOUT ...]

Real gates, Envoy and vllm-router run on loopback from the shipped files, in front of simulated
engines. The agents' contexts come to 1.5 times the pools. `alone` deals the same agents out to three gated
engines for good, and is what the others are held to. A layout takes 3.5 minutes, and needs an idle machine
and .ci/install-system-packages. Those that are not named keep their last figures.
"""

import asyncio
import json
import sys
import tempfile
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import click
import psutil
from msgspec import structs

from kvgate_loadtest.agent import Arrival
from kvgate_loadtest.engine.card import PRESETS
from kvgate_loadtest.engine.server import EngineServer
from kvgate_loadtest.live.prompts import Prompts
from kvgate_loadtest.live.runner import play
from kvgate_loadtest.run import Run
from kvgate_loadtest.what_if import capacity_of
from kvgate_loadtest.workloads import builtin
from kvgate_loadtest.workloads.capacity import Capacity
from kvgate_loadtest.workloads.load import Load, Shape
from kvgate_loadtest.workloads.sessions import Pauses
from kvgate_policies.settings import Slo
from kvgate_policies.tuning import SDK_TIMEOUT_S
from tests.deployment.stack import Gate, Program, envoy, simulated_at, vllm_router
from tests.support.vllm import free_port

RESULTS = Path("build/layouts")
ENGINES = 3
TARGET = 0.85
BASELINE = "alone"
HELD_TO_TARGET = ("central", "envoy", "vllm-router")
LAYOUTS = (BASELINE, *HELD_TO_TARGET, "no-gates")

SPEED = 8
DURATION_S = 1600
"""In the card's time. The first quarter is a warm-up."""
_FULL, _SHRINK = PRESETS["agents"], 4
CARD = replace(
    _FULL,
    step_s=_FULL.step_s * _SHRINK,
    prefill_token_s=_FULL.prefill_token_s * _SHRINK,
    attention_pair_s=_FULL.attention_pair_s * _SHRINK**2,
    context_token_s=_FULL.context_token_s * _SHRINK**2,
    pool_tokens=_FULL.pool_tokens // _SHRINK,
    block_tokens=_FULL.block_tokens // _SHRINK,
    context_tokens=_FULL.context_tokens // _SHRINK,
    step_tokens=_FULL.step_tokens // _SHRINK,
)
"""The `agents` card with a quarter of the tokens, each four times the work, so that two cores keep up."""


class Figures(NamedTuple):
    """Times are the card's."""

    turns_per_min: float
    longest_wait_s: float
    refused: int
    failed: int
    cores: float
    """How many the benchmark kept busy. Near the machine's number, the figures mean nothing."""


def serve_engine(port: int) -> None:
    async def serve() -> None:
        async with EngineServer(CARD, speed=SPEED, port=port, recorded_requests=0):
            await asyncio.Event().wait()

    asyncio.run(serve())


def engine() -> Program:
    port = free_port()
    command = [sys.executable, "-c", f"from bench.layouts import serve_engine; serve_engine({port})"]
    return Program(command, f"http://127.0.0.1:{port}", "/health")


def agents_load(capacity: Capacity, engines: int, speed: float, shape: Shape) -> list[Arrival]:
    """The built-in `agents` workload, for engines that run so many times faster than their card."""
    workload = builtin.agents(capacity)
    (team,), (chats,) = workload.agents, workload.streams
    assert isinstance(team.pause_s, Pauses)
    assert chats.rate is not None
    pauses = Pauses(team.pause_s.median / speed, team.pause_s.sigma, team.pause_s.max / speed)
    workload = structs.replace(
        workload,
        agents=[structs.replace(team, pause_s=pauses)],
        streams=[structs.replace(chats, rate=chats.rate * engines * speed)],
    )
    agents = shape.agents or engines * team.size(capacity)
    load = Load(workload, capacity, replace(shape, agents=agents, timeout_s=SDK_TIMEOUT_S / speed))
    return [*load.agents(), *load.calls()]


def shares_of_load(parts: int, seed: int) -> list[list[Arrival]]:
    """Dealt out evenly."""
    arrivals = agents_load(capacity_of(CARD), ENGINES, SPEED, Shape(seed, duration_s=DURATION_S / SPEED))
    return [sorted(arrivals[part::parts], key=attrgetter("at_s")) for part in range(parts)]


async def deploy(layout: str, stack: AsyncExitStack, folder: Path) -> list[str]:
    """Start a layout, and give the URLs that clients use."""

    async def start(*programs: Program) -> list[str]:
        return [(await stack.enter_async_context(program)).url for program in programs]

    engines = await start(*(engine() for _ in range(ENGINES)))
    if layout == "no-gates":
        return await start(vllm_router(engines, "--health-check-endpoint", "/health"))
    config = folder / "kvgate.yaml"
    if layout == "central":
        config.write_text(json.dumps({"backends": [{"url": url} for url in engines]}))
        return await start(envoy("pair", await start(Gate(None, config), Gate(None, config)), folder))
    config.write_text("server: {engine_metrics: true}")
    gates = await start(*(Gate(url, config) for url in engines))
    if layout == "envoy":
        return await start(envoy("sidecars", gates, folder))
    if layout == "vllm-router":
        return await start(vllm_router(gates))
    return gates


def cpu_s() -> float:
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(times.user + times.system for times in map(psutil.Process.cpu_times, processes))


async def measure(layout: str, seed: int, folder: Path) -> Figures:
    async with AsyncExitStack() as stack:
        urls = await deploy(layout, stack, folder)
        runs = [Run(layout, Slo(), DURATION_S / SPEED / 4) for _ in urls]
        started_cpu_s = cpu_s()
        with suppress(TimeoutError):  # the turns that are still waiting at the end do not count
            async with asyncio.timeout(DURATION_S / SPEED), asyncio.TaskGroup() as tasks:
                for url, run, load in zip(urls, runs, shares_of_load(len(urls), seed), strict=True):
                    tasks.create_task(play(load, run, simulated_at(url, layout == "envoy"), Prompts()))
        cores = (cpu_s() - started_cpu_s) / (DURATION_S / SPEED)
    return Figures(
        sum(run.sessions.turns_per_min for run in runs) / SPEED,
        max(run.sessions.longest_wait_s for run in runs) * SPEED,
        sum(run.all.refusals.total() for run in runs),
        sum(run.all.errors.total() for run in runs),
        cores,
    )


@click.command(help=__doc__)
@click.argument("layouts", nargs=-1, type=click.Choice(LAYOUTS))
@click.option("--seed", default=0, show_default=True)
def main(layouts: tuple[str, ...], seed: int) -> None:
    RESULTS.mkdir(parents=True, exist_ok=True)
    files = {layout: RESULTS / f"{layout}-{seed}.json" for layout in LAYOUTS}
    for layout in layouts or LAYOUTS:
        with tempfile.TemporaryDirectory() as folder:
            files[layout].write_text(json.dumps(asyncio.run(measure(layout, seed, Path(folder)))))
    results = {name: Figures(*json.loads(path.read_text())) for name, path in files.items() if path.exists()}
    if BASELINE not in results:
        raise click.ClickException(f"the figures are in {RESULTS}; run `{BASELINE}` to compare them")
    shares = {name: each.turns_per_min / results[BASELINE].turns_per_min for name, each in results.items()}
    click.echo(
        f"| layout | share | {' | '.join(Figures._fields)} |\n" + "|---" * (len(Figures._fields) + 2) + "|"
    )
    for name, figures in results.items():
        click.echo(
            f"| {name} | {shares[name]:.0%} | {' | '.join(f'{round(each, 1):g}' for each in figures)} |"
        )
    if missed := [name for name in HELD_TO_TARGET if shares.get(name, TARGET) < TARGET]:
        raise click.ClickException(f"below {TARGET:.0%}: {', '.join(missed)}")


if __name__ == "__main__":
    main()
