"""Requests that cost no GPU work, and so pass without a ticket."""

from collections.abc import Sequence

import msgspec
from aiohttp import web

from kvgate.backends.backend import Backend
from kvgate.pricing.pricer import Pricer
from kvgate.protocol.routes import Handling, stored_response_id
from kvgate.server.call import Call
from kvgate.server.engines import Engines
from kvgate.server.keys import BackendKeys
from kvgate.server.refusals import no_backend
from kvgate.server.stored import StoredResponses
from kvgate_policies.ticket import Outcome


class Unpriced:
    def __init__(self, engines: Engines, pricer: Pricer, stored: StoredResponses, keys: BackendKeys) -> None:
        self._engines = engines
        self._fleet = engines.fleet
        self._pricer = pricer
        self._stored = stored
        self._keys = keys

    async def list_models(self, call: Call) -> web.Response:
        await self._fleet.refresh_models()
        if not (cards := self._fleet.model_cards()):
            raise no_backend()
        body = msgspec.json.encode({"object": "list", "data": cards})
        return web.Response(body=body, content_type="application/json", headers=call.explanation())

    async def forward(self, call: Call) -> None:
        """Carry a backend's reply to the client. If no backend has what is asked for, one of them says so."""
        backends = await self._backends_for(call)
        if not call.key_is_ours and call.http.method != "OPTIONS":
            backends = await self._keys.accepting(call.http.headers.get("Authorization"), backends)
        with await self._engines.send_to_any(
            call, backends, call.http.method, call.target, call.body
        ) as reply:
            call.record.status = reply.status
            await call.relay.carry(reply, call.explanation())
        call.record.outcome = Outcome.COMPLETED if reply.status < 400 else Outcome.FAILED

    async def _backends_for(self, call: Call) -> Sequence[Backend]:
        everyone = list(self._fleet.backends.values())
        if call.route.handling is Handling.STORED:
            response_id = stored_response_id(call.http.rel_url.raw_path)
            owner = await self._stored.locate(call, response_id or "", everyone)
            return [owner] if owner else everyone
        if len(everyone) > 1 and call.body and (model := await self._pricer.read_model(call.body)):
            return self._fleet.serving(model) or everyone
        return everyone
