"""Do three gates behind nginx, each beside its own engine, serve as well as one at a third of the load?

    python -m bench.sidecars [--workload overload] [--seed 1] [--speed 1]

It takes about nine minutes, and needs nginx and a quiet machine. The engines are simulated.
"""

import asyncio
import tempfile
from contextlib import AsyncExitStack
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

import click
import msgspec

from kvgate.config.load import load_config
from kvgate_loadtest.call import Call
from kvgate_loadtest.engine.card import Card
from kvgate_loadtest.run import Run
from kvgate_loadtest.workloads.builtin import BUILT_IN, built_in
from kvgate_loadtest.workloads.capacity import Capacity
from kvgate_policies.settings import Slo
from tests.deployment.stack import SERVICE_LEVELS, Gate, balancer, engine_process, offer

PAIRS = 3
TOLERANCE = 0.05
# In the card's own time, like the service levels. The window is the one in nginx.conf.
ARRIVALS_S = 240
RETRY_WINDOW_MS = 500


def share_of_load(workload: str, seed: int, speed: float) -> list[Call]:
    """What one engine is offered."""
    card = Card()
    capacity = Capacity(card.pool_tokens, card.context_tokens, 1 / card.prefill_token_s, card.step_s)
    calls = takewhile(lambda call: call.at_s < ARRIVALS_S, built_in(workload, capacity).calls(capacity, seed))
    return [replace(call, at_s=call.at_s / speed) for call in calls]


async def compare(workload: str, seed: int, speed: float, folder: Path) -> tuple[list[Run], Run]:
    """Each of three shares of load on a lone pair, then all three together through the balancer."""
    levels = msgspec.structs.asdict(load_config(SERVICE_LEVELS, environ={}).slo)
    slo = Slo(**{name: seconds / speed for name, seconds in levels.items()})
    (config := folder / "kvgate.yaml").write_bytes(msgspec.yaml.encode({"slo": slo}))
    shares = [share_of_load(workload, PAIRS * seed + pair, speed) for pair in range(PAIRS)]

    async def start_gates(stack: AsyncExitStack) -> list[str]:
        engines = [await stack.enter_async_context(engine_process(speed)) for _ in range(PAIRS)]
        return [(await stack.enter_async_context(Gate(engine.url, config))).url for engine in engines]

    async with AsyncExitStack() as stack:
        urls = await start_gates(stack)
        alone = await asyncio.gather(*(offer(*job, slo) for job in zip(shares, urls, strict=True)))
    async with AsyncExitStack() as stack:
        front = balancer(await start_gates(stack), folder, f"{round(RETRY_WINDOW_MS / speed)}ms")
        await stack.enter_async_context(front)
        calls = sorted((call for share in shares for call in share), key=lambda call: call.at_s)
        return alone, await offer(calls, front.url, slo)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--workload", type=click.Choice(list(BUILT_IN)), default="overload")
@click.option("--seed", default=1)
@click.option("--speed", type=click.FloatRange(min=1), default=1.0, help="Times the card's own speed.")
def main(workload: str, seed: int, speed: float) -> None:
    with tempfile.TemporaryDirectory() as folder:
        alone, together = asyncio.run(compare(workload, seed, speed, Path(folder)))
    for label, run in [*(("one pair", run) for run in alone), ("three behind nginx", together)]:
        tally = run.all
        click.echo(
            f"{label:20} score {tally.score:.3f}, offered {tally.offered}, "
            f"refused {tally.refusals.total()}, errors {tally.errors.total()}"
        )
        for warning in run.warnings:
            click.echo(f"  {warning}", err=True)
    difference = together.all.score - sum(run.all.score for run in alone) / PAIRS
    click.echo(f"difference from the mean of the lone pairs: {difference:+.3f}")
    if any(run.warnings for run in [*alone, together]):
        raise click.ClickException("these scores mean nothing, for the reasons above")
    if difference < -TOLERANCE or together.all.errors:
        raise click.ClickException(f"expected no errors, and a loss of at most {TOLERANCE}")


if __name__ == "__main__":
    main()
