"""Responses that an engine stores: where each one is, and when a background one has ended."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from http import HTTPStatus
from time import monotonic

import msgspec

from kvgate.coordinator.desk import Desk
from kvgate.protocol.errors import GateError
from kvgate.routes.table import stored_response_id
from kvgate.routes.usage import find_counts
from kvgate.tokenize.estimator import Estimator
from kvgate.worker.connections import Connections
from kvgate.worker.context import RequestContext
from kvgate.worker.fleet import WorkerBackend
from kvgate_policies.request import Usage

_MAX_ID_CHARS = 1024
_POLL_EVERY_S = 0.5


class _Response(msgspec.Struct):
    status: str = ""


class StoredResponses:
    def __init__(self, desk: Desk, connections: Connections, estimator: Estimator) -> None:
        self._desk = desk
        self._connections = connections
        self._estimator = estimator

    def remember(self, response_id: str, backend: WorkerBackend, usage: Usage | None = None) -> None:
        tokens = usage.prompt_tokens + usage.answer_tokens if usage else None
        self._desk.remember_response(response_id, backend.name, tokens)

    async def locate(
        self, context: RequestContext, response_id: str, backends: Sequence[WorkerBackend]
    ) -> WorkerBackend | None:
        """Which of the backends has it. They are asked if it is old, or was made through another gate."""
        name, tokens = await self._desk.recall_response(response_id[:_MAX_ID_CHARS])
        if tokens is not None:
            self._estimator.note_history(response_id, tokens)
        for backend in backends:
            if backend.name == name:
                return backend
        path = f"/v1/responses/{response_id}"
        if len(backends) == 1 or stored_response_id(path) != response_id:
            return None
        for backend in backends:
            with suppress(GateError):
                if backend.up and (await self._connections.fetch(context, backend, path))[0] == 200:
                    self.remember(response_id, backend)
                    return backend
        return None

    async def wait_for_end(
        self, context: RequestContext, response_id: str, backend: WorkerBackend
    ) -> Usage | None:
        """The usage of a background response once the engine has finished it, or None if it failed."""
        heard_s = monotonic()
        while monotonic() - heard_s < self._connections.timeouts.silence_s:
            # A poll that fails says nothing of the work, which may well go on.
            with suppress(GateError, msgspec.DecodeError):
                status, body = await self._connections.fetch(context, backend, f"/v1/responses/{response_id}")
                if status == HTTPStatus.NOT_FOUND:
                    return None
                if status == HTTPStatus.OK:
                    state, heard_s = msgspec.json.decode(body, type=_Response).status, monotonic()
                    if state not in ("queued", "in_progress"):
                        counts = find_counts(body) if state in ("completed", "incomplete") else None
                        return counts.usage if counts else None
            await asyncio.sleep(_POLL_EVERY_S)
        return None
