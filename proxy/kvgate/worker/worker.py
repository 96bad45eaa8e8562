"""Puts a worker together. Its public methods are all that the gate can tell or ask it."""

import asyncio
from contextlib import suppress
from ssl import SSLContext

from aiohttp import web

from kvgate.backends.control import new_session
from kvgate.config.schema import Config
from kvgate.coordinator.counters import Counters
from kvgate.coordinator.desk import Desk
from kvgate.coordinator.messages import FleetView, Notice
from kvgate.protocol.dialect import Dialect
from kvgate.protocol.errors import GateError
from kvgate.protocol.refusals import SHUTTING_DOWN, no_backend, out_of_descriptors
from kvgate.tokenize.estimator import Estimator
from kvgate.worker.body import Intake
from kvgate.worker.connections import Connections
from kvgate.worker.errors import error_response
from kvgate.worker.fleet import WorkerFleet
from kvgate.worker.forwarding import Forwarder
from kvgate.worker.handler import Handler
from kvgate.worker.keys import Accounts
from kvgate.worker.listener import Listener
from kvgate.worker.origins import Origins
from kvgate.worker.stored import StoredResponses
from kvgate.worker.submission import Submissions
from kvgate_policies.settings import Policy

LAST_WORDS_S = 1.0
# Two of a balancer's checks of `/ready`.
_LAME_DUCK_S = 2.0
_METRICS_HEADERS = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}


class Worker:
    def __init__(
        self, desk: Desk, counters: Counters, config: Config, accounts: Accounts, tls: SSLContext | None
    ) -> None:
        """Needs a running loop, and must be stopped."""
        self.tls = tls
        self.intake = Intake(config.server)
        self._desk = desk
        self._draining = False
        self._session = new_session()
        self._fleet = WorkerFleet(desk, self._session)
        self._estimator = Estimator(config.pricing)
        self._submissions = Submissions(desk, counters)
        self._origins = Origins(desk)
        self._connections = Connections(desk, self._fleet, config.timeouts)
        stored = StoredResponses(desk, self._connections, self._estimator)
        self._forwarder = Forwarder(
            self._submissions, self._fleet, self._connections, self._estimator, stored
        )
        self._handler = Handler(
            desk=desk,
            accounts=accounts,
            intake=self.intake,
            fleet=self._fleet,
            estimator=self._estimator,
            stored=stored,
            origins=self._origins,
            connections=self._connections,
            forwarder=self._forwarder,
        )
        self.listener = Listener(self._answer, self._connections.in_flight, config.server)
        self.configure(config, accounts)

    def load_certificate(self, cert_file: str, key_file: str | None) -> None:
        assert self.tls is not None
        self.tls.load_cert_chain(cert_file, key_file, password="")

    def configure(self, config: Config, accounts: Accounts) -> None:
        self._handler.accounts, self._handler.opened_routes = accounts, config.routes.opened()
        self._handler.observing = self._forwarder.waiting_room.observing = config.policy is Policy.OBSERVE
        self._serves_engine_metrics = config.server.engine_metrics
        self.intake.settings = config.server
        self._estimator.configure(config.pricing)
        self._connections.configure(config.timeouts)

    def notify(self, serial: int, notice: Notice) -> None:
        self._submissions.notify(serial, notice)

    def follow(self, fleet: FleetView) -> None:
        self._fleet.follow(fleet)
        self._connections.follow_fleet()
        for model in fleet.models.values():
            self._estimator.prepare(model)

    def abort(self, backend: str, rank: int | None) -> None:
        self._connections.abort("the backend stopped making progress", backend, rank)

    def grant_origin(self, origin: str, grants: dict[str, str]) -> None:
        self._origins.grant(origin, grants)

    async def catch_up(self) -> None:
        """Returns once it has acted on all that it was told."""

    async def drain(self) -> None:
        """Turn new requests away, and wait for the others to end."""
        self._draining = True
        if self.listener.open_connections:
            # A balancer retries a refusal, but not a request that met a connection as it closed.
            await asyncio.sleep(_LAME_DUCK_S)
        await self.listener.wait_until_idle()

    async def stop(self) -> None:
        """End whatever is still running with an error."""
        self._draining = self._forwarder.exchanges.stopped = True
        self._connections.abort("the gate shut down before the answer was complete")
        with suppress(TimeoutError):
            await asyncio.wait_for(self.listener.wait_until_idle(), LAST_WORDS_S)
        self.listener.pre_shutdown()
        await self.listener.shutdown(LAST_WORDS_S)
        await self._forwarder.close()
        self._connections.close()
        self._estimator.close()
        await self._session.close()

    async def _answer(self, http: web.BaseRequest) -> web.StreamResponse:
        if self._serves_engine_metrics and (http.method, http.path) == ("GET", "/metrics"):
            return await self._engine_metrics(http)
        refusal = None
        if self._draining:
            refusal = GateError.from_refusal(SHUTTING_DOWN)
        elif self.listener.is_full:
            refusal = out_of_descriptors()
        is_ping = http.path == "/ping" and http.method in ("GET", "HEAD", "POST")  # SageMaker's /ready
        if not is_ping and (http.method not in ("GET", "HEAD") or http.path not in ("/health", "/ready")):
            return await self._handler.handle(http, refusal=refusal)
        if http.path != "/health" and (refusal or not self._fleet.ready):
            return error_response(http, refusal or no_backend(), Dialect.OPENAI)
        return web.Response()

    async def _engine_metrics(self, http: web.BaseRequest) -> web.Response:
        try:
            status, page = await self._desk.engine_metrics()
        except GateError as error:
            return error_response(http, error, Dialect.OPENAI)
        return web.Response(status=status, body=page, headers=_METRICS_HEADERS)
