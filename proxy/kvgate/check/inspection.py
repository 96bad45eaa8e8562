"""Looking at a live deployment. It reads, and sends one small request; it changes nothing."""

import asyncio
import contextlib
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import aiohttp
from msgspec import Struct

from kvgate.backends.adapter import Adapter, Load, ServerInfo
from kvgate.backends.control import BackendError, Control, new_session
from kvgate.backends.discovery import adapter_for
from kvgate.backends.guard import gpu_source
from kvgate.backends.settings import BackendSettings, EngineKind, EngineSettings
from kvgate.backends.trust import Trust
from kvgate.check.prefix_cache import CacheWatch, watch_cache
from kvgate.gpu import nvml
from kvgate.gpu.memory import GpuError, GpuMemory, GpuProcess
from kvgate.routes.chat import template_options
from kvgate.routes.parsed import Query
from kvgate.tokenize.counter import Loader
from kvgate.tokenize.settings import PricingSettings
from kvgate_policies.endpoint.info import EndpointMetrics

_REQUEST_TIMEOUT_S = 60.0
_TOKENIZER_TIMEOUT_S = 30.0
_TEXT = "Reply with one word.\n\tif (x_1 >= 2.5) { naïve: 日本語 }"
_MESSAGES = [{"role": "user", "content": _TEXT}]

# A base model has no chat template, and an embedding model generates nothing. Each request comes
# with the query that counts its prompt.
_TRIALS: tuple[tuple[str, dict[str, object], Query], ...] = (
    (
        "/v1/chat/completions",
        {"messages": _MESSAGES, "max_tokens": 4},
        {"messages": _MESSAGES, **template_options({})},
    ),
    ("/v1/completions", {"prompt": _TEXT, "max_tokens": 4}, {"prompt": _TEXT, "add_special_tokens": True}),
    ("/v1/embeddings", {"input": _TEXT}, {"prompt": _TEXT, "add_special_tokens": True}),
)


class _Usage(Struct):
    prompt_tokens: int | None = None


class _TokenIds(Struct):
    tokens: list[int]


class _Answer(Struct):
    usage: _Usage | None = None
    system_fingerprint: str | None = None


@dataclass(frozen=True, slots=True)
class Trial:
    """The test request."""

    route: str
    query: Query
    error: BackendError | None = None
    elapsed_s: float = 0
    prompt_tokens: int | None = None
    fingerprint: str = ""


@dataclass(frozen=True, slots=True)
class Observation:
    facts: ServerInfo
    engine: EngineSettings
    trial: Trial
    backend_ids: Sequence[int] | None = None
    local_ids: Sequence[int] | None = None
    gpus: Sequence[GpuMemory] = ()
    why_no_gpus: str = ""
    processes: Mapping[str, Sequence[GpuProcess]] = field(default_factory=dict)
    """By GPU, where the driver lists them."""
    cache_watch: CacheWatch | None = None
    load: Load | None = None
    """Read after the test request, since vLLM states its tier only once it has run a step."""

    @property
    def readings(self) -> list[EndpointMetrics]:
        return list(self.load.readings.values()) if self.load else []

    @property
    def host_tokens(self) -> int | None:
        """Over all data-parallel ranks."""
        at_first = sum(pool.host_tokens or 0 for pool in self.facts.pools.values())
        return at_first or (sum(self.load.host_tokens.values()) if self.load else 0) or None

    @property
    def has_tier(self) -> bool:
        return bool(self.host_tokens) or any(each.host_hit_tokens is not None for each in self.readings)

    @property
    def engine_gpus(self) -> Sequence[GpuMemory]:
        """Unless they are named: those that are mostly taken, as an engine's are."""
        taken = [gpu for gpu in self.gpus if gpu.free_bytes < gpu.total_bytes / 2]
        return self.gpus if self.engine.gpus or not taken else taken


async def observe(
    backend: BackendSettings, engine: EngineSettings, pricing: PricingSettings, watch_s: float
) -> Observation:
    """Raises `BackendError` if the engine cannot be reached or measured."""
    try:
        tls = Trust.read(backend).context
    except ValueError as error:
        raise BackendError(str(error)) from None
    async with new_session() as session:
        control = Control(session, backend.base_url, tls)
        control.authorization = backend.authorization
        adapter = await adapter_for(control, engine)
        facts = await adapter.discover()
        location = pricing.tokenizer or facts.model_location
        loader = Loader(location) if pricing.local_tokenizer and location else None
        try:
            gpus, why_no_gpus = await _read_gpus(session, backend.base_url, engine), ""
        except GpuError as error:
            gpus, why_no_gpus = [], str(error)
        cache_watch = await watch_cache(control, watch_s) if facts.kind is EngineKind.VLLM else None
        model = facts.cards[0]["id"] if facts.cards else min(facts.models)
        trial = await _try_one_request(control, model)
        ids = await _backend_ids(control, {"model": model, **trial.query})
        return Observation(
            facts,
            engine,
            trial,
            backend_ids=ids,
            local_ids=await asyncio.to_thread(_local_ids, loader, trial.query, ids) if loader else None,
            gpus=gpus,
            why_no_gpus=why_no_gpus,
            processes={} if engine.dcgm_url else await asyncio.to_thread(_read_processes, gpus),
            cache_watch=cache_watch,
            load=await _read_load(adapter),
        )


async def _read_load(adapter: Adapter) -> Load | None:
    try:
        return await adapter.read_load()
    except BackendError:
        return None


async def _try_one_request(control: Control, model: str) -> Trial:
    """The first route that the model has. If it has none, the chat route's refusal says most."""
    refused = []
    for route, body, query in _TRIALS:
        started_s = time.monotonic()
        try:
            answer = (await control.post(route, {"model": model, **body}, _REQUEST_TIMEOUT_S)).decoded(
                _Answer
            )
        except BackendError as error:
            if error.status not in (400, 404, 405, 422, 501):
                return Trial(route, query, error)
            refused.append(Trial(route, query, error))
        else:
            tokens = answer.usage.prompt_tokens if answer.usage else None
            return Trial(
                route, query, None, time.monotonic() - started_s, tokens, answer.system_fingerprint or ""
            )
    return refused[0]


async def _backend_ids(control: Control, query: Query) -> Sequence[int] | None:
    try:
        return (await control.post("/tokenize", query)).decoded(_TokenIds).tokens
    except BackendError:
        return None


def _local_ids(loader: Loader, query: Query, wanted: Sequence[int] | None) -> Sequence[int] | None:
    """A tokenizer's files can be read in more than one way, and the gate uses the one that agrees."""
    loader.finished.wait(_TOKENIZER_TIMEOUT_S)
    readings = [list(ids) for tokenizer in loader.tokenizers if (ids := tokenizer.ids(query))]
    return wanted if wanted in readings else next(iter(readings), None)


async def _read_gpus(session: aiohttp.ClientSession, url: str, engine: EngineSettings) -> list[GpuMemory]:
    source = gpu_source(session, url, engine)
    if source is None:
        raise GpuError("the engine is on another host")
    if isinstance(source, nvml.NvmlSource):  # The gate will not guess among several GPUs, but a report may.
        return await asyncio.to_thread(nvml.read_local_gpus, engine.gpu_uuids)
    return await source.read()


def _read_processes(gpus: Sequence[GpuMemory]) -> dict[str, Sequence[GpuProcess]]:
    processes: dict[str, Sequence[GpuProcess]] = {}
    for gpu in gpus:
        with contextlib.suppress(GpuError):
            processes[gpu.uuid] = nvml.read_processes(gpu.uuid)
    return processes
