"""Does the upgrade in docs/operations.md keep the agents at work?

    python -m bench.upgrade [--tier-pools 3] [--seed 1]

A pair of real gates runs on loopback behind Envoy, in front of two simulated engines that 64 agents outgrow.
It takes about seven minutes, and needs an idle machine and .ci/install-system-packages.
"""

import asyncio
import json
import sys
import tempfile
from contextlib import AsyncExitStack
from operator import attrgetter
from pathlib import Path
from time import monotonic

import click

from bench.layouts import agents_load
from kvgate.config.server import ServerSettings
from kvgate_loadtest.engine.card import PRESETS
from kvgate_loadtest.live.prompts import Prompts
from kvgate_loadtest.live.runner import play
from kvgate_loadtest.run import Run
from kvgate_loadtest.what_if import capacity_of
from kvgate_loadtest.workloads.load import Shape
from kvgate_policies.driver import KEEP_ALIVE_S
from kvgate_policies.settings import Slo
from tests.deployment.stack import Gate, Program, envoy, simulated_at
from tests.support.vllm import free_port

ENGINES, AGENTS, CARD = 2, 64, PRESETS["agents"]
TARGET = 0.85
SPEED = 6
# In the card's time.
WARM_UP_S = 1200
"""Until then the histories are still growing, and the turns slow down with no upgrade."""
WINDOW_S = 300
FAILBACK_S = 5
STOP_S = ServerSettings().shutdown_timeout_s


def simulated_engine(tier_pools: int) -> Program:
    port, tier_tokens = free_port(), tier_pools * CARD.pool_tokens
    flags = ["--port", port, "--speed", SPEED, "--preset", "agents", "--host-tier-tokens", tier_tokens]
    command = [sys.executable, "-m", "kvgate_loadtest.engine", *flags]
    return Program(command, f"http://127.0.0.1:{port}", "/health")


async def turns_in_window(run: Run) -> int:
    before = run.sessions.turns
    await asyncio.sleep(WINDOW_S / SPEED)
    return run.sessions.turns - before


async def restart(gate: Gate, name: str) -> None:
    began_s = monotonic()
    gate.process.terminate()
    await gate.process.wait()
    click.echo(f"The {name} took {(monotonic() - began_s) * SPEED:.0f} s to stop.")
    await gate.start()


async def measure(run: Run, tier_pools: int, seed: int, folder: Path) -> tuple[int, int, int]:
    """The turns before the upgrade, after the traffic has moved, and after it has moved back."""
    shape = Shape(seed, duration_s=(WARM_UP_S + 2 * WINDOW_S + 2 * STOP_S) / SPEED, agents=AGENTS)
    arrivals = sorted(agents_load(capacity_of(CARD), ENGINES, SPEED, shape), key=attrgetter("at_s"))
    async with AsyncExitStack() as stack:
        engines = [await stack.enter_async_context(simulated_engine(tier_pools)) for _ in range(ENGINES)]
        settings = {
            "backends": [{"url": engine.url} for engine in engines],
            "server": {"shutdown_timeout_s": STOP_S / SPEED},
            "timeouts": {"keep_alive_s": KEEP_ALIVE_S / SPEED},
        }
        (config := folder / "kvgate.yaml").write_text(json.dumps(settings))
        active, standby = [await stack.enter_async_context(Gate(None, config)) for _ in range(2)]
        balancer = await stack.enter_async_context(envoy("pair", [active.url, standby.url], folder))
        async with asyncio.TaskGroup() as tasks:
            playing = tasks.create_task(play(arrivals, run, simulated_at(balancer.url, False), Prompts()))
            await asyncio.sleep(WARM_UP_S / SPEED)
            before = await turns_in_window(run)
            moved = tasks.create_task(turns_in_window(run))
            await restart(active, "active gate")
            moved_back = tasks.create_task(turns_in_window(run))
            await asyncio.sleep(FAILBACK_S / SPEED)
            await restart(standby, "standby")
            turns = before, await moved, await moved_back
            playing.cancel()
    return turns


@click.command(help=__doc__)
@click.option("--tier-pools", default=0, help="The size of each engine's host tier, in KV pools.")
@click.option("--seed", default=0, show_default=True)
def main(tier_pools: int, seed: int) -> None:
    run = Run("upgrade", Slo())
    with tempfile.TemporaryDirectory() as folder:
        before, moved, moved_back = asyncio.run(measure(run, tier_pools, seed, Path(folder)))
    click.echo(f"Turns in the {WINDOW_S} s before: {before}")
    click.echo(f"From the first signal: {moved} ({moved / before:.0%})")
    click.echo(f"From the traffic's return: {moved_back} ({moved_back / before:.0%})")
    click.echo(f"Failed: {dict(run.all.errors)}. Refused: {dict(run.all.refusals)}")
    click.echo(f"Later turns refused: {run.sessions.refused_later}")
    for warning in run.warnings:
        click.echo(warning, err=True)
    if run.all.errors or moved < TARGET * before:
        raise click.ClickException(f"expected no failure, and {TARGET:.0%} of the turns")


if __name__ == "__main__":
    main()
