"""The little that the gate needs of an engine. The defaults suit any OpenAI-compatible server."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, ClassVar, NamedTuple

from msgspec import Meta, Struct

from kvgate.backends.control import BackendError, Control, ControlReply
from kvgate.backends.settings import EngineKind, EngineSettings
from kvgate_policies.admission.scratch import ScratchLimits
from kvgate_policies.endpoint.info import CacheConfig, EndpointMetrics
from kvgate_policies.request import Priority

STEERING_HEADERS = frozenset({"x-data-parallel-rank", "x-vllm-priority"})
"""Request headers that the gate sets itself, so a client's own must not pass."""

Card = dict[str, Any]
"""One entry of `/v1/models`, kept whole so that it can be served again."""

DRY_RUN_MARK = 987_654_321
"""A value that is out of range for whatever it is given as, and that the engine's error repeats."""

_TOKENIZE_TIMEOUT_S = 60.0
_PLAIN_TEXT = b'{"prompt":"Hi"}'
_PLAIN_CHAT = b'{"messages":[{"role":"user","content":"Hi"}]}'
CANNOT_COUNT = ControlReply("/tokenize", 501, b"")
_NOT_UNDERSTOOD = (400, 404, 405, 422)
_LEAST_WORK = (
    ("/v1/completions", {"prompt": "Hi", "max_tokens": 1}),
    ("/v1/embeddings", {"input": "Hi"}),
    ("/v1/rerank", {"query": "Hi", "documents": ["Hi"]}),
    ("/classify", {"input": "Hi"}),
)
_RELEASE = re.compile(r"v?(\d{1,4})\.(\d{1,4})")
_FOLDER_OR_REPOSITORY = re.compile(r"[/.~].*|[\w.-]+/[\w./-]+")


@dataclass(frozen=True)
class ServerInfo:
    """What holds from an engine's start to its end."""

    kind: EngineKind
    pools: Mapping[int, CacheConfig]
    """By data-parallel rank."""
    cards: Sequence[Card] = ()
    """Empty while the backend wants a key and the gate has none."""
    version: str | None = None
    model_path: str | None = None
    """The hub id or folder that the engine loaded."""
    scratch: ScratchLimits = field(default_factory=ScratchLimits)
    """How this engine spends memory outside the pool. The headroom is not its to tell."""
    chunked_prefill: bool = True
    cache_config: Mapping[str, str] = field(default_factory=dict)
    """The engine's own words for its cache settings, such as `gpu_memory_utilization`."""
    has_kv_cache: bool = True
    """An encoder has none, and its `pools` are nominal: too large to hold anything back."""
    probes_by_responses: bool = False
    """Its `/v1/responses` takes token ids, and tells their cache hit, for which other routes need a flag."""
    open_ended: frozenset[str] = frozenset()
    """Which of an `absent` and a `null` limit let a completion run to the end of the context."""
    max_prompt_tokens: int | None = None
    """It rejects a longer prompt, if it states such a limit beside its context."""

    @cached_property
    def models(self) -> frozenset[str]:
        return frozenset().union(*(pool.models for pool in self.pools.values()))

    @property
    def model_location(self) -> str | None:
        """`model_path`, unless it is a bare word: a name to serve it under, not worth a call to the Hub."""
        return self.model_path if _FOLDER_OR_REPOSITORY.fullmatch(self.model_path or "") else None


@dataclass(frozen=True, slots=True)
class Load:
    readings: Mapping[int, EndpointMetrics]
    """By data-parallel rank."""
    started_s: float | None = None
    """When the process that answered began. This and the other times are by the engine's clock."""
    answered_s: float | None = None
    taken_s: Mapping[int, float] = field(default_factory=dict)
    """By rank, where a reading is a snapshot that the engine renews only now and then."""
    host_tokens: Mapping[int, int] = field(default_factory=dict)
    """By rank, the size of a tier in host memory. An engine may state it only after its first step."""

    def restarted_since(self, earlier: "Load") -> bool:
        # One of several HTTP workers has a start of its own, but it is older than the last reply.
        is_another = self.started_s and earlier.started_s and self.started_s != earlier.started_s
        if is_another and (self.started_s or 0) > (earlier.answered_s or 0):
            return True
        return any(_fell(earlier.readings.get(rank), reading) for rank, reading in self.readings.items())

    def repeats(self, earlier: "Load | None") -> set[int]:
        """The busy ranks whose snapshot has not been renewed, and so is no second witness to their load."""
        return {
            rank
            for rank, taken_s in self.taken_s.items()
            if earlier and earlier.taken_s.get(rank) == taken_s
            if requests_in(self.readings[rank])
        }


def requests_in(reading: EndpointMetrics) -> int:
    return reading.running + reading.waiting + reading.deferred


class DryRun(NamedTuple):
    """What makes an engine turn a request down at the end of its checks, before any GPU work."""

    rank: int | None = None
    fields: Mapping[str, int] = {}


OUT_OF_RANGE_TOP_P = DryRun(fields={"top_p": DRY_RUN_MARK})


def _fell(before: EndpointMetrics | None, after: EndpointMetrics) -> bool:
    if before is None:
        return False
    pairs = (before.generated_tokens, after.generated_tokens), (before.prompt_tokens, after.prompt_tokens)
    return any(old is not None and new is not None and new < old for old, new in pairs)


class _ModelList(Struct):
    data: Annotated[list[Card], Meta(max_length=10_000)]


class Adapter(ABC):
    kind: ClassVar[EngineKind]
    health_interval_s: ClassVar[float] = 1.0

    def __init__(self, control: Control, engine: EngineSettings) -> None:
        self.control = control
        self.engine = engine
        self._counts: dict[bytes, bool] = {}
        """Whether `/tokenize` takes the plainest query of each form, once a failure has raised the doubt."""

    @abstractmethod
    async def discover(self) -> ServerInfo:
        """Measure the engine, or raise a `BackendError` that says why not and which key to set."""

    @abstractmethod
    async def read_load(self) -> Load | None:
        """None if this kind of engine never tells."""

    def headers(self, info: ServerInfo, rank: int, priority: Priority) -> dict[str, str]:
        """What to add to a request so that it runs on this rank, at this priority."""
        return {}

    def dry_run(self, info: ServerInfo) -> DryRun | None:
        """None if the engine is not known to check a request before it queues it."""
        return None

    async def model_cards(self) -> list[Card]:
        listed = (await self.control.get("/v1/models")).decoded(_ModelList).data
        if cards := [card for card in listed if isinstance(card.get("id"), str)]:
            return cards
        raise BackendError("/v1/models lists no model")

    async def tokenize(self, info: ServerInfo, body: bytes, authorization: str | None) -> ControlReply:
        """An engine that cannot count chats, or texts, is not asked again until it is next measured."""
        form = _PLAIN_CHAT if b'"messages":' in body else _PLAIN_TEXT
        if self._counts.get(form) is False:
            return CANNOT_COUNT
        reply = await self.control.call_as(authorization, "/tokenize", body, _TOKENIZE_TIMEOUT_S)
        if reply.status == 200:
            self._counts[form] = True
        elif form not in self._counts and reply.status in _NOT_UNDERSTOOD:
            plain = await self.control.call_as(authorization, "/tokenize", form)
            self._counts[form] = plain.status not in _NOT_UNDERSTOOD
        return reply

    async def try_one_token(self, model: str, timeout_s: float, headers: Mapping[str, str] = {}) -> int:
        """Give the engine the least work that it will take, and return the status of its reply."""
        for path, fields in _LEAST_WORK:
            reply = await self.control.post(path, {"model": model, **fields}, timeout_s, headers)
            if not 400 <= reply.status < 500:
                break
        return reply.status

    def pool(
        self,
        *,
        models: frozenset[str],
        tokens: int | None,
        block_tokens: int | None,
        context_tokens: int | None,
        why_no_pool: str,
        **more: Any,
    ) -> CacheConfig:
        """A pool from what was discovered, and from the operator's figures where there are any."""
        engine = self.engine
        tokens = engine.pool_tokens or tokens
        block_tokens = engine.block_tokens or block_tokens or 16
        # Costs stop at the context, so a limit below the engine's own would let long prompts in cheaply.
        context_tokens = max(engine.context_tokens or 0, context_tokens or 0)
        if not tokens or tokens < block_tokens:
            raise BackendError(f"cannot read the KV pool: {why_no_pool}. Set engine.pool_tokens by hand")
        if not context_tokens:
            raise BackendError("cannot read the context limit. Set engine.context_tokens by hand")
        stated = {
            "max_num_seqs": engine.max_num_seqs,
            "max_num_batched_tokens": engine.max_num_batched_tokens,
        }
        more |= {name: value for name, value in stated.items() if value is not None}
        return CacheConfig(models, tokens // block_tokens, block_tokens, context_tokens, **more)


async def accepts_key(control: Control, authorization: str | None) -> bool:
    """Every engine guards its model list with the key that guards generation."""
    reply = await control.call_as(authorization, "/v1/models")
    if reply.status in (401, 403):
        return False
    reply.checked()
    return True


def is_older(version: str | None, than: tuple[int, int]) -> bool:
    """False if that cannot be told, as for a build from source, which calls itself 0.0 or 0.1."""
    match = _RELEASE.match(version or "")
    return match is not None and (0, 1) < (int(match[1]), int(match[2])) < than


def names_on(cards: Sequence[Card]) -> frozenset[str]:
    return frozenset(card["id"] for card in cards)


def context_on(cards: Sequence[Card]) -> int | None:
    """Adapters' cards leave it out."""
    return next((limit for card in cards if (limit := positive(card.get("max_model_len")))), None)


def model_path_on(cards: Sequence[Card]) -> str | None:
    base = next((card for card in cards if not card.get("parent")), {})
    path = base.get("root") or base.get("id")
    return path if isinstance(path, str) else None


def positive(value: object) -> int | None:
    """A count from a reply or a label, where a missing one may be null, "None" or -1."""
    if isinstance(value, str) and value.isdecimal() and len(value) < 16:
        value = int(value)
    return value if type(value) is int and 0 < value < 1 << 53 else None
