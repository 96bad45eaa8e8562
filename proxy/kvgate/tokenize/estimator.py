"""Works out what requests cost: at once where that is cheap or a bound will do, and exactly by `await`."""

import asyncio
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from cachetools import LRUCache

from kvgate.protocol.offload import in_process, is_light, is_quick
from kvgate.routes.parsed import ParsedRequest, TokenIds
from kvgate.routes.reader import read_model, read_request
from kvgate.routes.table import Route
from kvgate.tokenize.cost_model import CostModel, Model
from kvgate.tokenize.counter import Count, Counter, Loader, Tokenize
from kvgate.tokenize.settings import PricingSettings
from kvgate_policies.cost import Cost
from kvgate_policies.request import Usage

Result = TypeVar("Result")

_THREADS = 4
_MAX_MODELS = 1024
_MAX_TOKENIZERS = 16
_MAX_HISTORIES = 10_000
_COUNTS_AT_ONCE = 8
_MAX_BACKEND_COUNTS = 2048
_MAX_INLINE_PROMPTS = 1024
_PROMPT_COST_BYTES = 256
_INLINE_HASH_TOKENS = 256_000
_MAX_KEPT_IDS = 4 << 20


class _Learned(NamedTuple):
    counter: Counter
    cost_model: CostModel


class Estimator:
    def __init__(self, settings: PricingSettings) -> None:
        self._settings = settings
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="kvgate-estimator")
        self._models: LRUCache[Model, _Learned] = LRUCache(_MAX_MODELS)
        self._loaders: LRUCache[str, Loader] = LRUCache(_MAX_TOKENIZERS)
        self._history_tokens: LRUCache[str, int] = LRUCache(_MAX_HISTORIES)
        self._kept_ids = 0

    def configure(self, settings: PricingSettings) -> None:
        if settings != self._settings:
            self._settings = settings
            self._models.clear()
            self._loaders.clear()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def prepare(self, model: Model) -> Loader | None:
        """Start to load the model's tokenizer, which its first request would otherwise do."""
        return self._learned(model).counter.loader

    async def read(self, route: Route, body: bytes) -> ParsedRequest:
        """Raises `GateError` for a body that must not be forwarded. A small one does not suspend."""
        parse, most = route.parse, self._settings.max_fan_out
        assert parse is not None, "only scheduled routes are read"
        if is_quick(body):
            request = read_request(parse, body, most)
            request.is_quick = True
            return request
        light = await self._in_thread(lambda: is_light(body) and read_request(parse, body, most))
        return light or await in_process(read_request, parse, body, most, True)

    async def read_model(self, body: bytes) -> str | None:
        """The model that a request that is not scheduled names, if it names one."""
        if is_quick(body):
            return read_model(body)
        light = await self._in_thread(is_light, body)
        return await (self._in_thread if light else in_process)(read_model, body)

    def estimate(self, request: ParsedRequest, model: Model) -> Cost | None:
        """The exact cost if that takes no time, else an upper bound, or None if none holds."""
        learned, sources = self._learned(model), request.sources
        if len(sources) > _MAX_INLINE_PROMPTS:
            return None
        work_bytes = 0
        for source in sources:
            if source.guesses:
                return None
            work_bytes += source.most_tokens + _PROMPT_COST_BYTES
        counts: list[Count | None] = [None] * len(sources)
        if work_bytes <= learned.counter.inline_bytes:
            counts = [learned.counter.count_now(source, request.cache_salt) for source in sources]
        cost = learned.cost_model.cost(request, counts)
        if cost.exact:
            _drop_text(request)
        return cost

    def bound(self, request: ParsedRequest, model: Model) -> Cost | None:
        """With no count at all, for the log of a request that may be refused before it has one."""
        if len(request.sources) > _MAX_INLINE_PROMPTS:
            return None
        return self._learned(model).cost_model.cost(request, [None] * len(request.sources))

    async def count(self, request: ParsedRequest, model: Model, tokenize: Tokenize | None) -> Cost:
        """The exact cost, or the best estimate. A backend that cannot count causes no error.

        Ids take about as much memory as their text, so only so many are kept for chunks. See `recount`.
        """
        cost = await self._count(request, model, tokenize)
        if request.token_ids is not None:
            request.token_ids = self._keep_if_room(request.token_ids)
        return cost

    async def recount(self, route: Route, body: bytes, model: Model, tokenize: Tokenize) -> TokenIds | None:
        """The ids of a sliceable request that `count` had no room to keep, if they can be had again."""
        request = await self.read(route, body)
        await self._count(request, model, tokenize)
        return request.token_ids

    def _keep_if_room(self, ids: TokenIds) -> TokenIds | None:
        if self._kept_ids + len(ids) > _MAX_KEPT_IDS:
            return None
        self._note_kept(len(ids))
        weakref.finalize(ids, self._note_kept, -len(ids))
        return ids

    def _note_kept(self, ids: int) -> None:
        self._kept_ids += ids

    async def _count(self, request: ParsedRequest, model: Model, tokenize: Tokenize | None) -> Cost:
        learned = self._learned(model)
        counts = await _count_all(learned.counter, request, tokenize)
        history = self._known_history(request)
        tokens = sum(count.tokens for count in counts if count)
        if tokens <= _INLINE_HASH_TOKENS and len(counts) <= _MAX_INLINE_PROMPTS:
            cost = learned.cost_model.cost(request, counts, history)
        else:
            cost = await self._in_thread(learned.cost_model.cost, request, counts, history)
        _drop_text(request)
        return cost

    def note_history(self, response_id: str, tokens: int) -> None:
        """The length of a stored conversation, for the request that continues it."""
        self._history_tokens[response_id] = tokens

    def learn(self, request: ParsedRequest, model: Model, usage: Usage) -> None:
        """Take the engine's count for a whole request that has ended well."""
        if request.counted_tokens is not None and self._known_history(request) is None:
            guesses = [guess for source in request.sources for guess in source.guesses]
            self._learned(model).cost_model.guesser.correct(
                guesses, usage.prompt_tokens - request.counted_tokens
            )

    def _known_history(self, request: ParsedRequest) -> int | None:
        return (
            self._history_tokens.get(request.previous_response_id) if request.previous_response_id else None
        )

    def _learned(self, model: Model) -> _Learned:
        if learned := self._models.get(model):
            return learned
        counter = Counter(model.name, model.max_model_len, self._loader(model), self._threads)
        cost_model = CostModel(model, lambda: counter.loader.image_tokens if counter.loader else None)
        learned = self._models[model] = _Learned(counter, cost_model)
        return learned

    def _loader(self, model: Model) -> Loader | None:
        location = self._settings.tokenizer or model.root
        if not self._settings.local_tokenizer or location is None:
            return None
        if location not in self._loaders:
            self._loaders[location] = Loader(location)
        return self._loaders[location]

    async def _in_thread(self, function: Callable[..., Result], *args: object) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *args)


async def _count_all(
    counter: Counter, request: ParsedRequest, tokenize: Tokenize | None
) -> list[Count | None]:
    sources = request.sources
    if len(sources) == 1:
        return [await counter.count(request, sources[0], tokenize)]
    counts: list[Count | None] = [None] * len(sources)
    todo = iter(enumerate(sources))
    asks_left = _MAX_BACKEND_COUNTS

    async def rationed(body: bytes) -> tuple[int, bytes]:
        nonlocal asks_left
        assert tokenize is not None
        asks_left -= 1
        try:
            return await tokenize(body)
        except Exception:
            # Do not wait for a dead backend once for each prompt.
            asks_left = 0
            raise

    async def work() -> None:
        for index, source in todo:
            counts[index] = await counter.count(
                request, source, rationed if tokenize and asks_left > 0 else None
            )
            # A count that was made inline gave nobody else a turn.
            await asyncio.sleep(0)

    async with asyncio.TaskGroup() as group:
        for _ in range(min(_COUNTS_AT_ONCE, len(sources))):
            group.create_task(work())
    return counts


def _drop_text(request: ParsedRequest) -> None:
    for source in request.sources:
        source.ids = source.second_query = None
        # Not None, which would pass its bound off as its count.
        source.query = None if source.query is None else b""
