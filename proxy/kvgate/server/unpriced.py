"""Requests that cost no GPU work, and so pass without a ticket."""

from collections.abc import Sequence

import msgspec
from aiohttp import web

from kvgate.backends.backend import Backend
from kvgate.backends.fleet import model_cards
from kvgate.pricing.pricer import Pricer
from kvgate.protocol.routes import Handling, stored_response_id
from kvgate.server.call import Call
from kvgate.server.engines import Engines
from kvgate.server.keys import BackendKeys
from kvgate.server.origins import Origins
from kvgate.server.refusals import no_backend
from kvgate.server.stored import StoredResponses
from kvgate_policies.ticket import Outcome


class Unpriced:
    def __init__(
        self, engines: Engines, pricer: Pricer, stored: StoredResponses, keys: BackendKeys, origins: Origins
    ) -> None:
        self._engines = engines
        self._fleet = engines.fleet
        self._pricer = pricer
        self._stored = stored
        self._keys = keys
        self._origins = origins

    async def list_models(self, call: Call) -> web.Response:
        """The models of every backend that is open to the client."""
        backends = await self._open_to(call, self._fleet.configured)
        await self._fleet.refresh_models()
        if not (cards := model_cards(backends)):
            raise no_backend()
        if "Origin" in call.http.headers:  # A plain GET has had no preflight to learn from.
            with await self._engines.send_to_any(call, backends, "GET", call.target) as reply:
                self._origins.learn(call.http, reply.headers)
        body = msgspec.json.encode({"object": "list", "data": cards})
        headers = call.explanation() | self._origins.headers_for(call.http)
        return web.Response(body=body, content_type="application/json", headers=headers)

    async def forward(self, call: Call) -> None:
        """Carry a backend's reply to the client. If no backend has what is asked for, one of them says so."""
        http = call.http
        backends = await self._open_to(call, await self._backends_for(call))
        with await self._engines.send_to_any(call, backends, http.method, call.target, call.body) as reply:
            if http.method == "OPTIONS":
                self._origins.learn(http, reply.headers)
            call.record.status = reply.status
            await call.relay.carry(reply, call.explanation())
        call.record.outcome = Outcome.COMPLETED if reply.status < 400 else Outcome.FAILED

    async def _open_to(self, call: Call, backends: Sequence[Backend]) -> Sequence[Backend]:
        if call.key_is_ours or call.http.method == "OPTIONS":
            return backends
        await self._keys.require(call.authorization, backends)
        return await self._keys.accepting(call.authorization, backends)

    async def _backends_for(self, call: Call) -> Sequence[Backend]:
        everyone = self._fleet.configured
        if call.route.handling is Handling.STORED:
            response_id = stored_response_id(call.http.rel_url.raw_path)
            owner = await self._stored.locate(call, response_id or "", list(self._fleet.backends.values()))
            return [owner] if owner else everyone
        if len(everyone) > 1 and call.body and (model := await self._pricer.read_model(call.body)):
            return self._fleet.serving(model) or everyone
        return everyone
