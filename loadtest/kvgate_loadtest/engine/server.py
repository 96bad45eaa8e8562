"""The simulated engine behind vLLM's HTTP API, with the switches that tests of a gate need."""

import asyncio
import json
import socket
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from ssl import SSLContext
from typing import Any, NamedTuple, Self

from aiohttp import web
from aiohttp.typedefs import Handler

from kvgate_loadtest.engine.api import Api, json_response
from kvgate_loadtest.engine.bodies import ApiError
from kvgate_loadtest.engine.card import Card
from kvgate_loadtest.engine.metrics import Metrics
from kvgate_loadtest.engine.process import Process

_MOST_BODY_BYTES = 64 << 20
_BACKLOG = 2048
_PROBES = ("/health", "/metrics")
_KEYED_PREFIXES = ("/v1", "/v2")


class Seen(NamedTuple):
    method: str
    path: str
    headers: Mapping[str, str]
    body: bytes

    @property
    def json(self) -> Any:
        return json.loads(self.body)


@dataclass(slots=True)
class Faults:
    status: int | None = None
    """The answer to everything but `/health` and `/metrics`."""
    metrics: str | None = None
    """What `/metrics` says in place of the truth."""
    metrics_status: int = 200


@dataclass(eq=False)
class EngineServer:
    """Use it in `async with`. It runs on the caller's event loop."""

    card: Card = field(default_factory=Card)
    _: KW_ONLY
    speed: float = 1.0
    """How many times faster than the card it runs."""
    host: str = "127.0.0.1"
    port: int = 0
    model: str = "simulated"
    adapters: Sequence[str] = ()
    api_key: str | None = None
    ranks: int = 1
    store: bool = False
    """Keep responses, as under `VLLM_ENABLE_RESPONSES_API_STORE`."""
    cached_tokens: bool = False
    """Report cache hits in usage, as under `--enable-prompt-tokens-details`."""
    keep_alive_s: float = 5.0
    ssl: SSLContext | None = None
    recorded_requests: int = 1000

    def __post_init__(self) -> None:
        self.faults = Faults()
        self.requests: deque[Seen] = deque(maxlen=self.recorded_requests)
        """The latest, `/health` and `/metrics` aside."""
        self._watches: dict[asyncio.Future[None], Callable[[], object]] = {}
        self._runner: web.AppRunner | None = None
        self._steppers: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    @property
    def url(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'https' if self.ssl else 'http'}://{host}:{self.port}"

    @property
    def running(self) -> int:
        return sum(len(rank.engine.running) for rank in self.process.ranks)

    @property
    def waiting(self) -> int:
        return sum(len(rank.engine.waiting) for rank in self.process.ranks)

    @property
    def usage(self) -> float:
        return sum(rank.engine.cache.usage for rank in self.process.ranks) / self.ranks

    @property
    def preemptions(self) -> int:
        return sum(rank.engine.counters.preemptions for rank in self.process.ranks)

    async def start(self) -> None:
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        listener = socket.create_server((self.host, self.port), family=family)
        self.port = listener.getsockname()[1]
        self.process = Process(self.card, self.speed, self.ranks, self._check_watches)
        app = web.Application(middlewares=[self._guard], client_max_size=_MOST_BODY_BYTES)
        app.add_routes(Api(self.process, self.model, self.adapters, self.store, self.cached_tokens).routes())
        app.add_routes([web.get("/health", self._health), web.get("/metrics", self._metrics)])
        self._runner = web.AppRunner(
            app,
            handler_cancellation=True,
            keepalive_timeout=self.keep_alive_s,
            access_log=None,
            shutdown_timeout=0.1,
        )
        await self._runner.setup()
        await web.SockSite(self._runner, listener, ssl_context=self.ssl, backlog=_BACKLOG).start()
        self._steppers = [asyncio.create_task(rank.run()) for rank in self.process.ranks]

    async def stop(self) -> None:
        """As if killed: connections are cut, and new ones refused. Harmless to repeat."""
        runner, self._runner = self._runner, None
        if runner is None or runner.server is None:
            return
        for stepper in self._steppers:
            stepper.cancel()
        for site in runner.sites:
            await site.stop()
        for connection in runner.server.connections:
            if connection.transport is not None:
                connection.transport.abort()
        await asyncio.wait(self._steppers)
        await runner.cleanup()

    async def restart(self, card: Card | None = None) -> None:
        """Come back on the same port with nothing cached or counted, and perhaps another pool."""
        await self.stop()
        self.card = card or self.card
        await self.start()

    def crash(self) -> None:
        """As after running out of memory: every request fails, and so does `/health`."""
        self.process.crash()

    def pause(self) -> None:
        """Stop stepping. To a client this is a hung engine whose `/health` is still 200."""
        for rank in self.process.ranks:
            rank.set_paused(True)

    def resume(self) -> None:
        for rank in self.process.ranks:
            rank.set_paused(self.process.dead)

    async def step(self, steps: int = 1) -> None:
        """Take steps while paused."""
        for _ in range(steps):
            for rank in self.process.ranks:
                if not self.process.dead:
                    rank.step_at_once()
            await asyncio.sleep(0)

    def freeze_metrics(self) -> None:
        """Keep serving the present values, until `faults.metrics` is cleared."""
        self.faults.metrics = Metrics(self.process, self.model).text()

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait for a condition on this server. It is tried after each request, step and abort."""
        watch = asyncio.get_running_loop().create_future()
        self._watches[watch] = condition
        try:
            self._check_watches()
            await watch
        finally:
            del self._watches[watch]

    def _check_watches(self) -> None:
        for watch, condition in self._watches.items():
            try:
                if not watch.done() and condition():
                    watch.set_result(None)
            except Exception as error:
                watch.set_exception(error)

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path in _PROBES:
            return await handler(request)
        self.requests.append(Seen(request.method, request.path, request.headers, await request.read()))
        self._check_watches()
        keyed = self.api_key is not None and request.path.startswith(_KEYED_PREFIXES)
        if keyed and request.headers.get("authorization") != f"Bearer {self.api_key}":
            return json_response({"error": "Unauthorized"}, 401)
        try:
            if self.faults.status is not None:
                raise ApiError(self.faults.status, "InjectedFault", "The engine was told to fail.")
            return await handler(request)
        except ApiError as error:
            if request.path.startswith("/v1/messages") and error.kind != "Bad Request":
                return json_response(error.anthropic_envelope, error.status)
            return json_response(error.envelope, error.status)
        except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
            return json_response({"detail": error.reason}, error.status)

    async def _health(self, request: web.Request) -> web.Response:
        return web.Response(status=503 if self.process.dead else 200)

    async def _metrics(self, request: web.Request) -> web.Response:
        text = self.faults.metrics
        if text is None:
            text = Metrics(self.process, self.model).text()
        return web.Response(text=text, status=self.faults.metrics_status)
