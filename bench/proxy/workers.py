"""What each process of a gate with workers uses, against a gate of one process under the same traffic."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, closing
from dataclasses import replace
from functools import partial
from statistics import median
from typing import NamedTuple

from bench.proxy.agents import HISTORY_BYTES, Agent
from bench.proxy.figures import Target, print_table
from bench.proxy.peers import STEP_S, open_streams, run_streams
from bench.proxy.servers import Rig, Server
from bench.proxy.traffic import ask, chat, in_parallel, settle_counting
from kvgate.transport.upstream import Upstream

_WORKERS = 1, 4, 8
_AGENTS, _TURNS = 8, 16
_SMALL_REQUESTS, _SMALL_WIDTH = 2000, 32

Load = Callable[[], Awaitable[int]]
"""Sends its requests, and gives their number."""


class Use(NamedTuple):
    """CPU for one request."""

    main_s: float
    busiest_worker_s: float
    all_s: float


async def measure(rig: Rig, rounds: int) -> list[Target]:
    uses: dict[tuple[str, int], list[Use]] = {}
    async with AsyncExitStack() as stack:
        backend = await stack.enter_async_context(rig.backend(STEP_S))
        gates = {n: await stack.enter_async_context(rig.gate(backend, "--workers", str(n))) for n in _WORKERS}
        for gate in gates.values():
            await settle_counting(gate, backend, width=2 * max(_WORKERS))
            await settle_counting(gate, backend, lambda: Agent(0).next_turn(), width=2 * max(_WORKERS))
        worker_bytes = max(each.memory_info().rss for each in gates[max(_WORKERS)].process.children())
        for name, prepare in _LOADS.items():
            for _ in range(rounds):
                for workers, gate in gates.items():
                    uses.setdefault((name, workers), []).append(await _use(gate, await prepare(gate, stack)))

    def against_one(name: str, workers: int, part: Callable[[Use], float]) -> float:
        pairs = zip(uses[name, workers], uses[name, 1], strict=True)
        return median(part(use) / lone.all_s for use, lone in pairs)

    print_table(
        ["CPU for", "Workers", "Main process", "Busiest worker", "All processes"],
        [
            [name, str(workers), *(f"{median(each) * 1e3:.2f} ms" for each in zip(*rows, strict=True))]
            for (name, workers), rows in uses.items()
        ],
    )
    targets = [Target("Resident memory of a worker with a tokenizer", worker_bytes / 1e6, 150, "MB")]
    for name in list(_LOADS)[:2]:
        busiest = against_one(name, 8, lambda use: max(use.main_s, use.busiest_worker_s))
        in_all = against_one(name, 4, lambda use: use.all_s)
        targets.append(
            Target(f"{name}: the busiest of 8 workers and the main process", busiest, 0.25, "x a lone gate")
        )
        targets.append(
            Target(f"{name}: 4 workers and the main process together", in_all, 1.3, "x a lone gate")
        )
    return targets


async def _use(gate: Server, load: Load) -> Use:
    before_s = gate.cpu_s_by_process()
    requests = await load()
    main_s, *workers_s = (
        (now_s - before_s.get(pid, 0)) / requests for pid, now_s in gate.cpu_s_by_process().items()
    )
    return Use(main_s, max(workers_s, default=0), main_s + sum(workers_s))


async def _streams(gate: Server, stack: AsyncExitStack) -> Load:
    await open_streams(gate)

    async def load() -> int:
        return (await run_streams(gate)).streams

    return load


async def _turns(gate: Server, stack: AsyncExitStack) -> Load:
    """Each turn takes another connection than its agent's last, and so lands on another worker."""
    lanes = [replace(gate, client=stack.enter_context(closing(Upstream(gate.url)))) for _ in range(_AGENTS)]
    agents = [Agent(HISTORY_BYTES) for _ in range(_AGENTS)]
    first, *later = ([agent.next_turn() for agent in agents] for _ in range(_TURNS + 1))
    await asyncio.gather(*map(ask, lanes, first))

    async def play(agent: int) -> None:
        for turn, bodies in enumerate(later, 1):
            await ask(lanes[(agent + turn) % _AGENTS], bodies[agent])

    async def load() -> int:
        await asyncio.gather(*map(play, range(_AGENTS)))
        return _AGENTS * _TURNS

    return load


async def _small_requests(gate: Server, stack: AsyncExitStack) -> Load:
    bodies = [chat(1000, 1) for _ in range(_SMALL_REQUESTS)]

    async def load() -> int:
        await in_parallel(bodies, _SMALL_WIDTH, partial(ask, gate))
        return len(bodies)

    return load


_LOADS = {"A stream": _streams, "An agent's turn": _turns, "A 1 KB request": _small_requests}
