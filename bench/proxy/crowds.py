"""A long queue from many tenants: an arrival's cost as the fleet grows, and a mass hang-up."""

import asyncio
import re
import socket
from collections.abc import Callable
from contextlib import AsyncExitStack, ExitStack, closing
from random import Random
from statistics import fmean
from time import thread_time
from urllib.parse import urlsplit

from bench.proxy.backend import CONTEXT_TOKENS
from bench.proxy.figures import Target, print_table
from bench.proxy.servers import BenchError, Rig, free_port
from bench.proxy.traffic import CHAT, chat, post, settle_counting
from kvgate.transport.headers import request_head
from kvgate.transport.upstream import Upstream
from kvgate_policies.cost import Cost, Prompt
from kvgate_policies.decisions import Decision
from kvgate_policies.driver import Driver
from kvgate_policies.endpoint.info import CacheConfig, EndpointId
from kvgate_policies.request import DECODING, PREFILLING, Outcome, Request, Tenant
from kvgate_policies.scheduler import Scheduler
from kvgate_policies.settings import Settings

_QUEUED, _TENANTS = 1500, 300
_POOL = CacheConfig(frozenset({"bench"}), blocks=800, block_tokens=64, max_model_len=32_768)
_SENT_NS = re.compile(rb'"created":(\d+)')
_QUEUED_GAUGE = re.compile(rb"^kvgate_model_queued_requests\{.*\} (\S+)$", re.MULTILINE)


class _Delays:
    """From the backend's write of each event to our read."""

    worst_s = 0.0

    def note(self, piece: bytes, now_s: float) -> bool:
        self.worst_s = max([self.worst_s, *(now_s - int(ns) / 1e9 for ns in _SENT_NS.findall(piece))])
        return True


class _FullFleet:
    """The driver and scheduler alone, with engines that prefill at once and never finish."""

    def __init__(self, backends: int) -> None:
        self._rng, self._now_s = Random(0), 0.0
        self._passes: list[Callable[[], None]] = []
        self._driver = Driver(Scheduler(Settings(), self._rng), lambda: self._now_s, self._call_later)
        for number in range(backends):
            self._driver.scheduler.open_endpoint(EndpointId(str(number)), _POOL, 0.0)
        requests: list[Request] = []
        while sum(each.status is DECODING for each in requests) == len(requests):
            requests.append(request := self._request())
            self._arrive(request)
            if request.status is PREFILLING:
                self._now_s += 0.2
                self._driver.first_token(request)
        for _ in range(_QUEUED):
            self._arrive(self._request())

    def arrival_s(self) -> float:
        request, before_s = self._request(), thread_time()
        self._arrive(request)
        cost_s = thread_time() - before_s
        if not request.is_queued:
            raise BenchError("the fleet was not full")
        self._driver.finish(request, Outcome.CANCELLED)
        return cost_s

    def _request(self) -> Request:
        prompt = Prompt(2000, [self._rng.getrandbits(63) for _ in range(31)])
        tenant = Tenant(str(self._rng.randrange(_TENANTS)))
        return Request("bench", "chat", Cost([prompt], 2000, 2000), self._now_s, tenant=tenant)

    def _arrive(self, request: Request) -> None:
        decisions: list[Decision] = []
        self._driver.submit(request, decisions.append)
        while self._passes:
            self._passes.pop()()

    def _call_later(self, delay_s: float, callback: Callable[[], None]) -> None:
        if not delay_s:
            self._passes.append(callback)


async def arrivals(rig: Rig, rounds: int) -> list[Target]:
    fleets = {backends: _FullFleet(backends) for backends in (1, 30, 100)}
    costs_s = zip(*([each.arrival_s() for each in fleets.values()] for _ in range(100 * rounds)), strict=True)
    mean_s = dict(zip(fleets, map(fmean, costs_s), strict=True))
    print_table(["Full backends", "An arrival"], [[str(n), f"{s * 1e3:.2f} ms"] for n, s in mean_s.items()])
    return [
        Target(
            f"An arrival with {_QUEUED:,} queued, at {n} backends against one",
            mean_s[n] / mean_s[1],
            most,
            "x",
        )
        for n, most in ((30, 2), (100, 4))
    ]


async def hang_ups(rig: Rig, rounds: int) -> list[Target]:
    (config := rig.folder / "small.yaml").write_text(
        f"policy: strict\nengine: {{pool_tokens: {CONTEXT_TOKENS}}}"
    )
    port, delays = free_port(), _Delays()
    async with AsyncExitStack() as stack:
        backend = await stack.enter_async_context(rig.backend(0.005))
        gate = await stack.enter_async_context(
            rig.gate(backend, "--config", str(config), "--admin-port", port)
        )
        admin = stack.enter_context(closing(Upstream(f"http://127.0.0.1:{port}")))
        await settle_counting(gate, backend)
        takes_the_pool = stack.enter_context(await post(gate, chat(100, CONTEXT_TOKENS - 1000, stream=True)))
        takes_the_pool.set_sink(delays.note)

        async def until_queued(requests: int) -> None:
            async with asyncio.timeout(60):
                while await _queued(admin) != requests:  # noqa: ASYNC110
                    await asyncio.sleep(0.5)

        # Plain sockets, closed in a thread: this loop must stay free to time the stream.
        waiters = stack.enter_context(ExitStack())
        for number in range(_QUEUED):
            waiter = waiters.enter_context(socket.create_connection(("127.0.0.1", urlsplit(gate.url).port)))
            body = chat(1000, CONTEXT_TOKENS // 2)
            waiter.sendall(
                request_head("POST", CHAT, "gate", {"x-tenant": str(number % _TENANTS)}, len(body)) + body
            )
        await until_queued(_QUEUED)
        await asyncio.sleep(0.1)  # For the events that the set-up held back.
        delays.worst_s, before_s = 0.0, gate.cpu_s()
        await asyncio.to_thread(waiters.close)
        await until_queued(0)
        cpu_s = gate.cpu_s() - before_s
    return [
        Target(f"CPU when {_QUEUED:,} waiters hang up together", cpu_s, 1, "s"),
        Target("Worst delay to a stream meanwhile", delays.worst_s * 1e3, 100, "ms"),
    ]


async def _queued(admin: Upstream) -> float:
    with await admin.send("GET", "/metrics", {}) as reply:
        return sum(map(float, _QUEUED_GAUGE.findall(await reply.read())))
