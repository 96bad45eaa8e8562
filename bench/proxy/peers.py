"""The gate beside nginx, vllm-router and a plain aiohttp proxy, under the same traffic."""

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from statistics import median
from typing import NamedTuple

from bench.proxy.figures import Target, print_table
from bench.proxy.servers import BenchError, Rig, Server
from bench.proxy.traffic import Tally, ask, chat, in_parallel, settle_counting, stream

STEP_S = 0.025
_STREAMS, _ANSWER_TOKENS = 200, 200
_SMALL_BYTES, _SMALL_REQUESTS, _SMALL_WIDTH = 1000, 3000, 32
_LARGE_BYTES, _LARGE_REQUESTS = 128_000, 60
_LATENCY_REQUESTS = 1000


class Costs(NamedTuple):
    answer_s: float
    events_per_read: float
    alone_s: float
    small_s: float
    large_s: float
    added_s: float

    def row(self) -> list[str]:
        return [
            f"{self.answer_s * 1e3:.2f} ms",
            f"{self.events_per_read:.2f}",
            f"{self.alone_s * 1e6:,.0f} µs",
            f"{self.small_s * 1e6:,.0f} µs",
            f"{self.large_s * 1e6:,.0f} µs",
            f"{self.added_s * 1e3:.2f} ms",
        ]


async def measure(rig: Rig, rounds: int) -> list[Target]:
    async with AsyncExitStack() as stack:
        backend = await stack.enter_async_context(rig.backend(STEP_S))
        starts = (rig.nginx, rig.router, rig.aiohttp, rig.gate)
        proxies = [await stack.enter_async_context(start(backend)) for start in starts]
        await settle_counting(proxies[-1], backend)
        # The proxies take turns within a round, so that a slow spell of the machine hits them all.
        results = [{proxy.name: await _costs(proxy, backend) for proxy in proxies} for _ in range(rounds)]

    costs = {name: Costs(*map(median, zip(*(r[name] for r in results), strict=True))) for name in results[0]}
    print_table(
        [
            "Proxy",
            "Streamed answer",
            "Events a read",
            "1 KB, alone",
            f"1 KB, {_SMALL_WIDTH} at once",
            "128 KB",
            "Added latency",
        ],
        [[name, *cost.row()] for name, cost in costs.items()],
    )
    pairs = [(result["kvgate"], result["vllm-router"]) for result in results]
    answer = median(gate.answer_s / router.answer_s for gate, router in pairs)
    alone = median(gate.alone_s / router.alone_s for gate, router in pairs)
    small = median(gate.small_s / router.small_s for gate, router in pairs)
    return [
        Target("CPU for a streamed answer, against vllm-router", answer, 1.2, "x"),
        Target("CPU for a 1 KB request alone, against vllm-router", alone, 5, "x"),
        Target(f"The same with {_SMALL_WIDTH} at once", small, 5, "x"),
        Target("Added median latency", costs["kvgate"].added_s * 1e3, 1, "ms"),
    ]


async def open_streams(proxy: Server) -> None:
    """Open the connections on both sides first, as they would be under steady load."""
    openers = [chat(_SMALL_BYTES, 10, stream=True) for _ in range(_STREAMS)]
    await in_parallel(openers, _STREAMS, partial(stream, proxy, tally=Tally()))


async def run_streams(proxy: Server) -> Tally:
    tally, answers = Tally(), [chat(_SMALL_BYTES, _ANSWER_TOKENS, stream=True) for _ in range(_STREAMS)]
    await in_parallel(answers, _STREAMS, partial(stream, proxy, tally=tally))
    if tally.events != _STREAMS * (_ANSWER_TOKENS + 1):
        raise BenchError(f"{proxy.name} delivered {tally.events} events")
    return tally


async def _costs(proxy: Server, backend: Server) -> Costs:
    await open_streams(proxy)
    before_s = proxy.cpu_s()
    tally = await run_streams(proxy)
    answer_s = (proxy.cpu_s() - before_s) / tally.streams

    small = [chat(_SMALL_BYTES, 1) for _ in range(_SMALL_REQUESTS)]
    small_s = await _cpu_s_each(proxy, small, _SMALL_WIDTH, partial(ask, proxy))
    # These last a few steps, or the reply would cancel a count that the gate makes in the background.
    large = [chat(_LARGE_BYTES, 3) for _ in range(_LARGE_REQUESTS)]
    large_s = await _cpu_s_each(proxy, large, 2, partial(ask, proxy))

    direct_s, proxied_s, before_s = [], [], proxy.cpu_s()
    for _ in range(_LATENCY_REQUESTS):
        body = chat(_SMALL_BYTES, 1)
        direct_s.append(await ask(backend, body))
        proxied_s.append(await ask(proxy, body))
    alone_s, added_s = (proxy.cpu_s() - before_s) / _LATENCY_REQUESTS, median(proxied_s) - median(direct_s)
    return Costs(answer_s, tally.events / tally.reads, alone_s, small_s, large_s, added_s)


async def _cpu_s_each(
    proxy: Server, bodies: list[bytes], width: int, send: Callable[[bytes], Awaitable[object]]
) -> float:
    before_s = proxy.cpu_s()
    await in_parallel(bodies, width, send)
    return (proxy.cpu_s() - before_s) / len(bodies)
