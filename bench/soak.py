"""Soak the gate on loopback with hang-ups, engine restarts and killed workers, and fail if it grows.

    python -m bench.soak [--minutes 10] [--workers 2]

This is the gate's main process. One of its workers is never killed, and is measured with it.
The clients and four simulated engines run in a child. Two serve short requests, each with a new tenant
and a new prefix. The other two serve agents, whose every turn repeats 400 KB of history or more.
"""

import asyncio
import gc
import json
import logging
import multiprocessing
import os
import random
import statistics
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, suppress
from multiprocessing.connection import Connection
from time import monotonic
from typing import NamedTuple

import aiohttp
import click
import msgspec
import psutil

from kvgate.config.schema import Config
from kvgate.server.allocator import keep_returning_memory
from kvgate.server.gate import Gate
from kvgate.server.runtime import fastest_loop
from kvgate_loadtest.engine.card import Card
from kvgate_loadtest.engine.server import EngineServer
from kvgate_policies.cache import sessions

CLIENTS = 64
SAMPLES, SAMPLES_A_KILL = 30, 3
RESTARTS = 20
CARD = Card(pool_tokens=16_000, context_tokens=8192)
AGENTS, AGENT_TURNS = 3, 20
HISTORY_BYTES, STEP_BYTES = 400_000, 3000
AGENT_CARD = Card(pool_tokens=200_000, context_tokens=131_072)


class Sample(NamedTuple):
    memory_mib: float
    tasks: float
    descriptors: float
    metric_series: float


class Call(NamedTuple):
    path: str
    tenant: str
    body: dict[str, object]


Calls = Callable[[random.Random], Iterator[Call]]

ALLOWED_GROWTH = Sample(memory_mib=5, tasks=CLIENTS / 2, descriptors=CLIENTS / 2, metric_series=100)
"""From the middle third of the run to the last. The first is for bounded caches to fill."""


def request_body(rng: random.Random) -> dict[str, object]:
    def ids(count: int) -> list[int]:
        return rng.choices(range(100, 20_000), k=count)

    kind = rng.random()
    prompt: object = ids(70)
    if kind < 0.001:
        prompt = [ids(1000) for _ in range(20)]  # Split.
    elif kind < 0.005:
        prompt = ids(5000)  # Sliced.
    elif kind < 0.1:
        prompt = f"{rng.random()}" + " word" * 70  # Counted by the engine.
    return {"model": "short", "prompt": prompt}


def short_calls(rng: random.Random) -> Iterator[Call]:
    while True:
        yield Call("/v1/completions", f"tenant-{rng.random()}", request_body(rng))


def agent_calls(rng: random.Random) -> Iterator[Call]:
    def step(number: int) -> dict[str, str]:
        words = rng.choices((" reading", " written", " results", " nothing"), k=STEP_BYTES // 8)
        return {"role": "assistant" if number % 2 else "user", "content": "".join(words)}

    while True:
        tenant = f"agent-{rng.random()}"
        messages = [step(number) for number in range(HISTORY_BYTES // STEP_BYTES)]
        for _ in range(AGENT_TURNS):
            messages.append(step(len(messages)))
            yield Call("/v1/chat/completions", tenant, {"model": "agent", "messages": messages})


async def keep_asking(
    session: aiohttp.ClientSession, url: str, calls: Calls, seed: int, seen: Counter[str]
) -> None:
    rng = random.Random(seed)
    for path, tenant, body in calls(rng):
        client_timeout_s = rng.random() * 0.2 if rng.random() < 0.2 else 120
        body |= {"max_tokens": rng.randrange(1, 12), "stream": rng.random() < 0.5}
        try:
            async with (
                asyncio.timeout(client_timeout_s),
                session.post(url + path, json=body, headers={"x-tenant": tenant}) as reply,
            ):
                broke = reply.status == 200 and b'"error"' in await reply.read()
                seen["error event" if broke else str(reply.status)] += 1
        except TimeoutError:
            seen["hung up" if client_timeout_s < 1 else "unanswered"] += 1
        except aiohttp.ClientError:
            seen["cut"] += 1


async def drive(parent: Connection, seconds: float) -> None:
    seen: dict[str, Counter[str]] = {"short requests": Counter(), "agents' turns": Counter()}
    async with AsyncExitStack() as stack, aiohttp.ClientSession() as session:
        engines = [
            await stack.enter_async_context(EngineServer(card, model=model, speed=200, recorded_requests=0))
            for model, card in [("short", CARD), ("agent", AGENT_CARD)] * 2
        ]
        parent.send([engine.url for engine in engines])
        url = await asyncio.to_thread(parent.recv)
        clients = asyncio.gather(
            *(keep_asking(session, url, short_calls, n, seen["short requests"]) for n in range(CLIENTS)),
            *(keep_asking(session, url, agent_calls, n, seen["agents' turns"]) for n in range(AGENTS)),
        )
        for restart in range(RESTARTS):
            await asyncio.sleep(0.9 * seconds / RESTARTS)
            await engines[restart % len(engines)].stop()
            await asyncio.sleep(0.1 * seconds / RESTARTS)
            await engines[restart % len(engines)].start()
        clients.cancel()
        with suppress(asyncio.CancelledError):
            await clients
        await session.close()
        parent.send(seen)
        await asyncio.to_thread(parent.recv)


def run_child(parent: Connection, seconds: float) -> None:
    with suppress(EOFError, KeyboardInterrupt):
        asyncio.run(drive(parent, seconds))


def take_sample(gate: Gate) -> Sample:
    gate.scheduler.check_invariants()
    gc.collect()
    processes = psutil.Process(), *workers()[:1]
    # The shared memo has a fixed size, and would pass for a leak while it fills.
    private_bytes = sum(info.rss - info.shared for info in map(psutil.Process.memory_info, processes))
    descriptors = sum(process.num_fds() for process in processes)
    series = sum(len(family.samples) for family in gate.telemetry.registry.collect())
    return Sample(private_bytes / 2**20, len(asyncio.all_tasks()), descriptors, series)


def workers() -> list[psutil.Process]:
    """The oldest first."""
    children = sorted(psutil.Process().children(), key=lambda each: (each.create_time(), each.pid))
    return [each for each in children if "worker_process" in " ".join(each.cmdline())]


def show(label: str, sample: Sample) -> None:
    click.echo(f"{label:>14}" + "".join(f"{value:>15.1f}" for value in sample))


async def soak(child: Connection, seconds: float, worker_count: int) -> list[str]:
    """Returns what is wrong."""
    backends = [{"url": url} for url in await asyncio.to_thread(child.recv)]
    server = {"port": 0, "workers": worker_count}
    settings = {"backends": backends, "server": server, "log": {"file": os.devnull}}
    async with Gate(msgspec.convert(settings, Config)) as gate:
        await gate.wait_ready()
        click.echo(" " * 14 + "".join(f"{name:>15}" for name in Sample._fields))
        show("at rest before", before := take_sample(gate))
        child.send(gate.url)
        samples, kills, started_s = [], 0, monotonic()
        # Only while the load lasts: a sample taken at rest would hide growth.
        while not await asyncio.to_thread(child.poll, seconds / SAMPLES):
            samples.append(take_sample(gate))
            show(f"{monotonic() - started_s:.0f} s", samples[-1])
            if len(samples) % SAMPLES_A_KILL == 0 and (others := workers()[1:]):
                others[0].kill()
                kills += 1
        seen = child.recv()
        await asyncio.sleep(5)  # For idle connections to the engines to expire.
        show("at rest after", after := take_sample(gate))
        reserved_tokens = sum(pool.reserved_tokens for pool in gate.scheduler.report(monotonic()).pools)
        unfinished = len(gate.driver.senders) + sum(each.open_requests for each in gate.fleet.configured)
        workers_left = len(gate.workers)

    problems = growth(samples)
    if unfinished or reserved_tokens:
        problems.append(f"{unfinished} requests and {reserved_tokens} reserved tokens were left")
    if workers_left != worker_count:
        problems.append(f"{workers_left} workers were left")
    # aiohttp reuses its oldest idle connection, so the scrapes of each backend can keep a few open for good.
    if after.tasks > before.tasks + 4 or after.descriptors > before.descriptors + 3 * len(backends):
        problems.append("tasks or descriptors did not return to where they began")
    for kind, fates in seen.items():
        click.echo(
            f"{fates.total()} {kind}, through {RESTARTS} restarts and {kills} kills: {json.dumps(fates)}"
        )
        allowed = {"unanswered": 0, "cut": kills * CLIENTS}
        problems += [f"{fates[fate]} {kind} were {fate}" for fate in allowed if fates[fate] > allowed[fate]]
        if fates["500"] or fates["200"] <= fates.total() / 2:
            problems.append(f"the gate failed {kind} by itself, or served no more than half")
    return problems


def growth(samples: list[Sample]) -> list[str]:
    third = len(samples) // 3
    problems = []
    for name, allowed, values in zip(Sample._fields, ALLOWED_GROWTH, zip(*samples, strict=True), strict=True):
        grown = statistics.median(values[-third:]) - statistics.median(values[third:-third])
        click.echo(f"{name} grew by {grown:+.1f} (allowed: {allowed:g})")
        if grown > allowed:
            problems.append(f"{name} grew by {grown:.1f}")
    return problems


@click.command(help=__doc__)
@click.option("--minutes", type=click.FloatRange(0.5, 24 * 60), default=10.0, show_default=True)
@click.option("--workers", "worker_count", type=click.IntRange(1, 8), default=2, show_default=True)
def main(minutes: float, worker_count: int) -> None:
    logging.basicConfig(level=logging.ERROR)
    keep_returning_memory()
    # At full size this table fills for longer than a slow machine runs, which would pass for a leak.
    sessions._MAX_SESSIONS = 1024
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("spawn").Process(target=run_child, args=(theirs, minutes * 60))
    child.start()
    theirs.close()
    try:
        with asyncio.Runner(loop_factory=fastest_loop) as runner:
            problems = runner.run(soak(ours, minutes * 60, worker_count))
    finally:
        child.kill()
        child.join()
    if problems:
        raise click.ClickException("; ".join(problems))
    click.echo("Flat.")


if __name__ == "__main__":
    main()
