"""Every endpoint that the scheduler knows, and which of them may serve a request."""

from collections import defaultdict
from collections.abc import Iterator
from copy import deepcopy

from kvgate_policies.admission.scratch import ScratchBudget
from kvgate_policies.endpoint.info import CacheConfig, EndpointId
from kvgate_policies.endpoint.state import Endpoint
from kvgate_policies.predictors.latency import LatencyPredictor
from kvgate_policies.request import Request
from kvgate_policies.settings import Settings


class Endpoints:
    def __init__(self) -> None:
        self.by_id: dict[EndpointId, Endpoint] = {}
        self.scratch: defaultdict[EndpointId, ScratchBudget] = defaultdict(ScratchBudget)
        """Apart from the endpoints, as its limits may be known before the pool is."""
        self._open_by_model: dict[str, list[Endpoint]] = {}
        self.pools: dict[str, EndpointId] = {}
        """For each model, the first of the endpoints that it shares with others, such as its adapters."""
        self.silent_backends: set[str] = set()
        """Those that may have frozen. They get new work only if no other endpoint could take it."""
        self._contexts_differ = False
        self._removed: set[EndpointId] = set()

    def __iter__(self) -> Iterator[Endpoint]:
        return iter(self.by_id.values())

    def serving(self, model: str) -> list[Endpoint]:
        return self._open_by_model.get(model, [])

    def open_for(self, request: Request) -> list[Endpoint]:
        endpoints = self.serving(request.model)
        if request.backend is not None:
            return [endpoint for endpoint in endpoints if endpoint.id.backend == request.backend]
        if self._contexts_differ:  # if it is too long for all, any of them can say so
            tokens = request.cost.longest_prompt_tokens + (request.cost.max_tokens or 0)
            endpoints = [each for each in endpoints if each.config.max_model_len >= tokens] or endpoints
        if self.silent_backends:
            endpoints = [
                each for each in endpoints if each.id.backend not in self.silent_backends
            ] or endpoints
        if request.session_endpoint and (home := self.by_id.get(request.session_endpoint)) in endpoints:
            return [home]
        return endpoints

    def known_for(self, request: Request) -> Iterator[Endpoint]:
        """With those that are down for now."""
        return (
            endpoint
            for endpoint in self
            if request.model in endpoint.config.models
            and request.backend in (None, endpoint.id.backend)
            and endpoint.id not in self._removed
        )

    def open(self, id: EndpointId, config: CacheConfig, settings: Settings) -> None:
        self._removed.discard(id)
        if (endpoint := self.by_id.get(id)) is None:
            self.by_id[id] = Endpoint(id, config, settings, self.scratch[id], self._speeds_for(config))
        elif endpoint.is_open:
            endpoint.update(config)
        else:
            endpoint.open(config)
        self._index()

    def close(self, id: EndpointId) -> None:
        if endpoint := self.by_id.get(id):
            endpoint.is_open = False
            endpoint.cache.leases.clear()
            self._index()

    def remove(self, id: EndpointId) -> None:
        self.close(id)
        self._removed.add(id)
        self.forget_drained()

    def is_busy(self, id: EndpointId) -> bool:
        return id in self.by_id and bool(self.by_id[id].kv_cache.allocations)

    def forget_drained(self) -> None:
        for id in list(self._removed):
            if not self.is_busy(id):
                self._removed.remove(id)
                self.by_id.pop(id, None)
                self.scratch.pop(id, None)
                self._index()

    def _speeds_for(self, config: CacheConfig) -> LatencyPredictor:
        """A peer's. Of those with the model, the nearest in pool size is likeliest to have the same card."""
        peers = (each for each in self if each.config.models & config.models and each.latency.is_trusted)
        peer = min(peers, key=lambda each: abs(each.config.tokens - config.tokens), default=None)
        return deepcopy(peer.latency) if peer else LatencyPredictor()

    def _index(self) -> None:
        self._open_by_model, self.pools = {}, {}
        self._contexts_differ = len({endpoint.config.max_model_len for endpoint in self}) > 1
        for endpoint in self:
            models = endpoint.config.models
            pool = min((self.pools[each] for each in models if each in self.pools), default=endpoint.id)
            self.pools = dict.fromkeys(models, pool) | self.pools
            for model in models if endpoint.is_open else ():
                self._open_by_model.setdefault(model, []).append(endpoint)
