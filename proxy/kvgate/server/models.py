"""The models that the backends serve, and which of them a request names."""

import asyncio
from collections.abc import Sequence

from kvgate.backends.adapter import ServerInfo
from kvgate.backends.backend import Backend
from kvgate.backends.fleet import Fleet, model_cards
from kvgate.backends.monitor import REFRESH_WAIT_S
from kvgate.backends.settings import EngineKind
from kvgate.backends.status import State
from kvgate.protocol.errors import GateError
from kvgate.server.refusals import no_backend
from kvgate.tokenize.estimator import Estimator, Model
from kvgate_policies.cost import hash_block_tokens_for


class ModelCatalog:
    def __init__(self, fleet: Fleet, estimator: Estimator) -> None:
        self._fleet = fleet
        self._estimator = estimator
        self._servers: list[ServerInfo | None] = []
        self._models: dict[str, Model] = {}
        self._passes_any_name = False

    def follow_fleet(self) -> None:
        """Catch up with what the fleet has discovered. Quick when that is nothing."""
        backends = self._fleet.configured
        servers = [backend.facts for backend in backends]
        if servers == self._servers:
            return
        self._servers = servers
        names = [card["id"] for card in model_cards(backends)]
        self._models = {name: model for name in names if (model := _model(name, self._fleet.serving(name)))}
        # Only vLLM is known to insist on a listed name. Where every backend is alike, the others may judge.
        self._passes_any_name = all(
            each and each.kind is not EngineKind.VLLM and each.models == self._models.keys()
            for each in servers
        )
        for model in self._models.values():
            self._estimator.prepare(model)

    async def find(self, name: str | None) -> Model:
        """The model of that name, or the default one. Raises a 404, or a 503 if there is no list to go by."""
        if model := self._known(name):
            return model
        await self._look_again()
        if model := self._known(name):
            return model
        # A backend may show its model before a key lets the gate list it, or be scaled to none for now.
        if not self._models or (name and self._fleet.expects(name)):
            raise no_backend()
        message = f"The model `{(name or '')[:200]}` does not exist. GET /v1/models lists those that do."
        if self._starting():
            message += " A backend has not been reached yet, and its models are not known."
        raise GateError(404, "model_not_found", message)

    async def _look_again(self) -> None:
        """An adapter may have been loaded, or a backend have come up, since the last look."""
        # With no model known, the answer is a 503, which clients retry. A 404 is final, and so worth a wait.
        if self._models and (looks := [backend.monitor.refresh() for backend in self._starting()]):
            await asyncio.wait(looks, timeout=REFRESH_WAIT_S)
        await self._fleet.refresh_models()
        self.follow_fleet()

    def _starting(self) -> list[Backend]:
        return [backend for backend in self._fleet.configured if backend.health.state is State.STARTING]

    def _known(self, name: str | None) -> Model | None:
        if name and (name in self._models or not self._passes_any_name):
            return self._models.get(name)
        return next(iter(self._models.values()), None)


def _model(name: str, backends: Sequence[Backend]) -> Model | None:
    servers = [backend.facts for backend in backends if backend.facts is not None]
    pools = [pool for each in servers for pool in each.pools.values()]
    if not pools:
        return None
    return Model(
        name,
        next(filter(None, (each.model_location for each in servers)), None),
        max(pool.max_model_len for pool in pools),
        hash_block_tokens_for(pool.block_tokens for pool in pools),
        all(each.kind is EngineKind.VLLM for each in servers),
    )
