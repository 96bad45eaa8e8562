"""The models that the backends serve, and which of them a request names."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import compress

import msgspec
from cachetools import LRUCache, TTLCache

from kvgate.backends.adapter import ServerInfo
from kvgate.backends.backend import Backend
from kvgate.backends.control import BackendError
from kvgate.backends.fleet import Fleet
from kvgate.backends.monitor import REFRESH_WAIT_S
from kvgate.backends.roster import model_cards
from kvgate.backends.settings import EngineKind
from kvgate.backends.status import State
from kvgate.protocol.refusals import no_backend, unknown_model
from kvgate.tokenize.cost_model import Model
from kvgate_policies.cost import hash_block_tokens_for

_MAX_ALIASES = 256
_LOAD_ADAPTER_S = 10.0
_UNKNOWN_S = 10.0


class ModelCatalog:
    def __init__(self, fleet: Fleet, publish: Callable[[], None]) -> None:
        self._fleet = fleet
        self._publish = publish
        self._servers: list[ServerInfo | None] = []
        self.listed: dict[str, Model] = {}
        self._passes_any_name = False
        self._aliases: LRUCache[str, Model] = LRUCache(_MAX_ALIASES)
        """Names that vLLM takes and does not list."""
        self._unknown: TTLCache[int, None] = TTLCache(_MAX_ALIASES, _UNKNOWN_S)
        """The hashes of names that it has just turned down."""
        self._awaited: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)

    def follow_fleet(self) -> None:
        """Catch up with what the fleet has discovered. Quick when that is nothing."""
        backends = self._fleet.configured
        if [backend.facts for backend in backends] != self._servers:
            self._list(backends)
        self._publish()
        for name in [name for name in self._awaited if any(each.up for each in self._fleet.serving(name))]:
            self._awaited.pop(name).set()

    def _list(self, backends: list[Backend]) -> None:
        self._servers = [backend.facts for backend in backends]
        self._aliases.clear()
        self._unknown.clear()
        names = [card["id"] for card in model_cards(backends)]
        self.listed = {name: model for name in names if (model := _model(name, self._fleet.serving(name)))}
        # Only vLLM is known to insist on a listed name. Where every backend is alike, the others may judge.
        self._passes_any_name = all(
            each and each.kind is not EngineKind.VLLM and each.models == self.listed.keys()
            for each in self._servers
        )

    def __contains__(self, name: str) -> bool:
        """Whether a new request that names it would be taken, if only to wait."""
        return name in self.listed or self._fleet.expects(name)

    async def find(self, name: str | None) -> Model:
        """The model of that name, or the default one. Raises a 404, or a 503 if there is no list to go by."""
        if model := self._known(name):
            return model
        await self._look_again()
        if model := self._known(name) or (await self._offer(name) if name else None):
            return model
        # A backend may show its model before a key lets the gate list it, or be scaled to none for now.
        if not self.listed or (name and self._fleet.expects(name)):
            raise no_backend()
        doubt = (
            " A backend has not been reached yet, and its models are not known." if self._starting() else ""
        )
        raise unknown_model(name or "", doubt)

    async def until_seen_up(self, name: str) -> None:
        """Wait for the next news of the fleet in which a backend of this model is up."""
        await self._awaited[name].wait()

    async def _offer(self, name: str) -> Model | None:
        """vLLM may load an adapter when it first meets its name, or be set to take any name at all."""
        if hash(name) in self._unknown:
            return None
        replicas: defaultdict[str | None, list[Backend]] = defaultdict(list)
        for backend in self._fleet.configured:
            if backend.up and backend.facts and backend.facts.kind is EngineKind.VLLM:
                replicas[backend.facts.model_path].append(backend)
        verdicts = await asyncio.gather(*(_takers(backends, name) for backends in replicas.values()))
        if not (takers := [backend for backends in verdicts for backend in backends]):
            self._unknown[hash(name)] = None
            return None
        await asyncio.wait([backend.monitor.refresh() for backend in takers], timeout=REFRESH_WAIT_S)
        self.follow_fleet()
        if name not in self.listed:
            # It stands for a model only if whichever backend of that model gets the request will take it.
            for model in self.listed.values():
                serving = {backend for backend in self._fleet.serving(model.name) if backend.up}
                if serving and serving.issubset(takers):
                    self._aliases[name] = model
                    break
        return self._known(name)

    async def _look_again(self) -> None:
        """An adapter may have been loaded, or a backend have come up, since the last look."""
        # With no model known, the answer is a 503, which clients retry. A 404 is final, and so worth a wait.
        if self.listed and (looks := [backend.monitor.refresh() for backend in self._starting()]):
            await asyncio.wait(looks, timeout=REFRESH_WAIT_S)
        await self._fleet.refresh_models()
        self.follow_fleet()

    def _starting(self) -> list[Backend]:
        return [backend for backend in self._fleet.configured if backend.health.state is State.STARTING]

    def _known(self, name: str | None) -> Model | None:
        if name and (name in self.listed or not self._passes_any_name):
            return self.listed.get(name) or self._aliases.get(name)
        return next(iter(self.listed.values()), None)


async def _takers(replicas: Sequence[Backend], name: str) -> list[Backend]:
    """One is asked first, so that a misspelt name does not go round the fleet."""
    first, *others = replicas
    if not await _takes_name(first, name):
        return []
    verdicts = await asyncio.gather(*(_takes_name(backend, name) for backend in others))
    return [first, *compress(others, verdicts)]


async def _takes_name(backend: Backend, name: str) -> bool:
    """`/tokenize` looks a name up as generation does, and needs no GPU."""
    if (adapter := backend.monitor.adapter) and backend.facts:
        with suppress(BackendError, TimeoutError):
            async with asyncio.timeout(_LOAD_ADAPTER_S):
                body = msgspec.json.encode({"model": name, "prompt": "."})
                return (
                    await adapter.tokenize(backend.facts, body, backend.settings.authorization)
                ).status == 200
    return False


def _model(name: str, backends: Sequence[Backend]) -> Model | None:
    servers = [backend.facts for backend in backends if backend.facts is not None]
    pools = [pool for each in servers for pool in each.pools.values()]
    if not pools:
        return None
    prompt_limits = [each.max_prompt_tokens or 0 for each in servers]
    return Model(
        name,
        next(filter(None, (each.model_location for each in servers)), None),
        max(pool.max_model_len for pool in pools),
        hash_block_tokens_for(pool.block_tokens for pool in pools),
        all(each.kind is EngineKind.VLLM for each in servers),
        frozenset().union(*(each.open_ended for each in servers)),
        max(prompt_limits) if all(prompt_limits) else None,
    )
