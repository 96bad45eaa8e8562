"""Requests that never meet the scheduler: they cost no GPU work, or the operator has opened their route."""

from collections.abc import Sequence
from random import uniform

import msgspec
from aiohttp import web

from kvgate.backends.adapter import Card
from kvgate.backends.roster import model_cards
from kvgate.coordinator.desk import Desk
from kvgate.protocol.errors import GateError
from kvgate.protocol.refusals import no_backend, unknown_model
from kvgate.routes.table import MODEL, MODELS, Handling, model_id, stored_response_id
from kvgate.tokenize.estimator import Estimator
from kvgate.worker.connections import Connections
from kvgate.worker.context import RequestContext
from kvgate.worker.fleet import WorkerBackend, WorkerFleet
from kvgate.worker.keys import BackendKeys
from kvgate.worker.origins import Origins
from kvgate.worker.stored import StoredResponses
from kvgate_policies.request import Outcome


class Passthrough:
    def __init__(
        self,
        desk: Desk,
        fleet: WorkerFleet,
        connections: Connections,
        estimator: Estimator,
        stored: StoredResponses,
        keys: BackendKeys,
        origins: Origins,
    ) -> None:
        self._desk = desk
        self._fleet = fleet
        self._connections = connections
        self._estimator = estimator
        self._stored = stored
        self._keys = keys
        self._origins = origins

    async def list_models(self, context: RequestContext) -> web.Response:
        return self._json(
            context, {"object": "list", "data": await self._cards(context, self._fleet.configured)}
        )

    async def _describe_model(self, context: RequestContext) -> web.Response:
        name = model_id(context.http.rel_url.raw_path)
        for card in await self._cards(context, self._fleet.serving(name) or self._fleet.configured):
            if card["id"] == name:
                return self._json(context, card)
        raise unknown_model(name)

    async def _cards(self, context: RequestContext, backends: Sequence[WorkerBackend]) -> list[Card]:
        """The models of those that are open to the client."""
        backends = await self._open_to(context, backends)
        await self._desk.refresh_models()
        if not (cards := model_cards(backends)):
            raise no_backend()
        if "Origin" in context.http.headers:  # A plain GET has had no preflight to learn from.
            async with self._connections.send_to_any(context, backends, "GET", MODELS.path) as reply:
                self._origins.learn(context.http, reply.headers)
        return [card for card in cards if context.account.may_use(card["id"])]

    def _json(self, context: RequestContext, value: object) -> web.Response:
        body = msgspec.json.encode(value)
        headers = context.explanation() | self._origins.headers_for(context.http)
        return web.Response(body=body, content_type="application/json", headers=headers)

    async def forward(self, context: RequestContext) -> web.StreamResponse:
        """Carry a backend's reply to the client. If no backend has what is asked for, one of them says so."""
        if context.route is MODEL:
            return await self._describe_model(context)
        route, limit = (context.route.method, context.route.path), context.route.max_in_flight
        if limit is not None and not await self._desk.enter_route(context.ticket, route, limit):
            message = f"This route takes {limit} requests at once (routes.max_in_flight). Retry shortly."
            raise GateError(429, "route_busy", message, {"max_in_flight": limit}, uniform(1, 3))
        return await self._carry(context)

    async def _carry(self, context: RequestContext) -> web.StreamResponse:
        http = context.http
        backends = await self._open_to(context, await self._backends_for(context))
        async with self._connections.send_to_any(
            context, backends, http.method, context.target, context.body
        ) as reply:
            if http.method == "OPTIONS":
                self._origins.learn(http, reply.headers)
            context.record.status = reply.status
            await context.relay.carry(reply, context.explanation())
        context.record.outcome = Outcome.COMPLETED if reply.status < 400 else Outcome.FAILED
        return await context.relay.finish()

    async def _open_to(
        self, context: RequestContext, backends: Sequence[WorkerBackend]
    ) -> Sequence[WorkerBackend]:
        if context.key_is_ours or context.http.method == "OPTIONS":
            return backends
        await self._keys.require(context.authorization, backends)
        return await self._keys.accepting(context.authorization, backends)

    async def _backends_for(self, context: RequestContext) -> Sequence[WorkerBackend]:
        everyone = self._fleet.configured
        if context.route.handling is Handling.STORED:
            response_id = stored_response_id(context.http.rel_url.raw_path)
            owner = await self._stored.locate(context, response_id or "", list(self._fleet.backends.values()))
            return [owner] if owner else everyone
        allowed = None if context.http.method == "OPTIONS" else context.account.models
        has_choice = len(everyone) > 1 or allowed is not None
        model = await self._estimator.read_model(context.body) if has_choice and context.body else None
        if allowed is None:
            serving = self._fleet.serving(model) if model else everyone
            carries_key = context.authorization is not None and not context.key_is_ours
            if model and not serving and carries_key and not self._fleet.is_uniform:
                serving = self._fleet.awaiting_key(model)  # Of the others, none is meant to see the key.
                if not serving:
                    raise unknown_model(model)
            return serving or everyone
        context.require_allowed([model])
        # A request that names no model must not be answered by another tenant's.
        return list(
            dict.fromkeys(
                each for name in ([model] if model else allowed) for each in self._fleet.serving(name)
            )
        )
