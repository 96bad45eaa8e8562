"""Turn one prompt into token ids: here where that is known to be right, else by the backend.

A kind of request is counted here only after its ids have several times equalled the backend's, and
is checked again now and then, since a server can be restarted with another template.
"""

import asyncio
import logging
import re
import threading
from array import array
from collections.abc import Awaitable, Callable, Hashable
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import msgspec
from cachetools import LRUCache

from kvgate.protocol.offload import INLINE_BYTES, in_process, is_light
from kvgate.routes.loose import encode, pack, parse_object
from kvgate.routes.parsed import ParsedRequest, Query, Source, TokenIds
from kvgate.tokenize.images import ImageTokens, load_image_tokens

if TYPE_CHECKING:
    from kvgate.tokenize.tokenizer import LocalTokenizer

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
Tokenize = Callable[[bytes], Awaitable[tuple[int, bytes]]]
"""Post a JSON body to a backend's `/tokenize`, and give the reply's status and body."""

AGREEMENTS_NEEDED = 3
CHECK_EVERY = 500
_DISTRUST_REQUESTS = 200
_MAX_KINDS = 1024
_INLINE_MESSAGES = 512
# Hardly any text is this sparse, so a longer one is over the context and not worth a count here.
_MOST_BYTES_PER_TOKEN = 12
_THREAD_REPLY_BYTES = 2 << 20
_CONTENT_FIELDS = frozenset(("messages", "tools", "documents", "response_format"))
# From the very start of the reply, since other errors repeat the client's own words.
_TOO_LONG = re.compile(
    rb'\{"error": ?\{"message": ?"This model\'s maximum context length is (\d{1,12}) tokens'
)
# Tokenizers that agree on prose differ on these, if they differ at all.
_PROBE: Query = {
    "prompt": " It's 12345.67%!\n\n\t  if (x_1>=2) {\r\n    DON'T; }   7  naïve e\u0301 ½ 日本語 да 🙂 ",
    "add_special_tokens": False,
}


class Count(NamedTuple):
    tokens: int
    ids: TokenIds | None = None
    sure: bool = False
    """The engine would count the same, or at least this many if that is over its context."""


class Loader:
    """A tokenizer that is loading, loaded or not to be had. Nothing ever waits for it."""

    def __init__(self, location: str) -> None:
        self.tokenizers: list[LocalTokenizer] = []
        """Each way to build it, until the backend has shown which is its own."""
        self.image_tokens: ImageTokens | None = None
        self.finished = threading.Event()
        # A daemon, so that a download that hangs cannot hold up the gate's exit.
        threading.Thread(target=self._load, args=(location,), name="kvgate-tokenizer", daemon=True).start()

    def _load(self, location: str) -> None:
        try:
            from kvgate.tokenize.tokenizer import load_tokenizers

            self.tokenizers = load_tokenizers(location)
            logger.info("Loaded the tokenizer of %r", location)
        except Exception as error:
            reason = type(error).__name__
            logger.info("Cannot load the tokenizer of %r (%s), so the backend will count", location, reason)
        finally:
            self.image_tokens = load_image_tokens(location)
            self.finished.set()


@dataclass(slots=True)
class _Record:
    agreements: int = 0
    """Below zero after a disagreement, when it counts the requests until the next try."""
    unchecked: int = 0
    checks_running: int = 0

    def spend_trust(self) -> bool:
        # While one request makes the check that is due, the others need not.
        most_unchecked = 2 * CHECK_EVERY if self.checks_running else CHECK_EVERY
        if self.agreements < AGREEMENTS_NEEDED or self.unchecked >= most_unchecked:
            return False
        self.unchecked += 1
        return True


class Counter:
    """Counts for one model."""

    def __init__(self, model: str, max_model_len: int, loader: Loader | None, threads: Executor) -> None:
        self.loader = loader
        self._model_field = b'{"model":%b,' % encode(model)
        self._max_model_len = max_model_len
        self._threads = threads
        self._records: LRUCache[Hashable, _Record] = LRUCache(_MAX_KINDS)

    @property
    def inline_bytes(self) -> int:
        local = self._local
        return local.inline_bytes if local else INLINE_BYTES

    def count_now(self, source: Source, cache_salt: str | None) -> Count | None:
        """A sure count of a small source, if one can be had without waiting."""
        if source.is_counted:
            return Count(source.most_tokens, source.ids, sure=True)
        local = self._local
        if local is None or not isinstance(source.query, dict):
            return None
        examined = _examine(source.query)
        record = examined and self._records.get(examined[1])
        ids = local.ids(source.query, cache_salt) if record and record.spend_trust() else None
        return Count(len(ids), ids, sure=True) if ids is not None and self._is_plain(ids) else None

    async def count(self, request: ParsedRequest, source: Source, tokenize: Tokenize | None) -> Count | None:
        """The best count to be had of one of a request's sources, or None."""
        if source.is_counted:
            return Count(source.most_tokens, source.ids, sure=True)
        unsure = None  # The backend's template may refuse a query that the local one takes.
        for query in filter(None, (source.query, source.second_query)):
            ids, record = await self._count_here(request, query, source.most_tokens)
            if ids is not None and record and self._is_plain(ids) and record.spend_trust():
                return Count(len(ids), ids, sure=True)
            if ids is not None and record:
                count = await self._check(query, source.most_tokens, ids, record, tokenize)
            else:
                count = await self._ask(query, source.most_tokens, tokenize)
            if count is not None:
                return count
            if ids is not None and unsure is None:
                unsure = Count(len(ids), ids)
        return unsure

    @property
    def _local(self) -> "LocalTokenizer | None":
        return self.loader.tokenizers[0] if self.loader and self.loader.tokenizers else None

    def _is_plain(self, ids: TokenIds) -> bool:
        # A prompt over the context is let through at no cost, so only the backend may say that it is.
        return len(ids) < self._max_model_len

    async def _count_here(
        self, request: ParsedRequest, query: Query | bytes, size: int
    ) -> tuple[TokenIds | None, _Record | None]:
        local = self._local
        if local is None or size > self._max_model_len * _MOST_BYTES_PER_TOKEN:
            return None, None
        is_short = isinstance(query, dict) and len(query.get("messages", ())) <= _INLINE_MESSAGES
        examined = await self._run(is_short or size <= INLINE_BYTES, _examine, query)
        if examined is None:
            return None, None
        query, kind = examined
        record = self._records.setdefault(kind, _Record())
        if record.agreements < 0:
            record.agreements += 1
            return None, None
        if not (is_short and request.is_quick):
            return await self._run(size <= local.inline_bytes, local.ids, query, request.cache_salt), record
        text = local.resume(query, request.cache_salt)
        is_little = text is None or text.new_chars <= local.inline_bytes
        return await self._run(is_little, local.finish, query, text), record

    async def _check(
        self, query: Query | bytes, size: int, ids: TokenIds, record: _Record, tokenize: Tokenize | None
    ) -> Count | None:
        record.checks_running += 1
        try:
            count = await self._ask(query, size, tokenize)
        finally:
            record.checks_running -= 1
        if count is not None and count.ids is not None:
            await self._compare(record, ids == count.ids, tokenize)
        return count

    async def _compare(self, record: _Record, agreed: bool, tokenize: Tokenize | None) -> None:
        if record.agreements == 0:
            probed = await self._ask(_PROBE, 0, tokenize)
            if probed is None:
                return
            assert self.loader
            builds = self.loader.tokenizers
            match = next((local for local in builds if local.ids(_PROBE) == probed.ids), None)
            if match and len(builds) > 1:
                self.loader.tokenizers = [match]
                # This comparison may have been made with the other one.
                return
            agreed = agreed and match is not None
        if not agreed:
            record.agreements = -_DISTRUST_REQUESTS
        elif record.agreements >= 0:
            record.agreements += 1
            record.unchecked = 0

    async def _ask(self, query: Query | bytes, size: int, tokenize: Tokenize | None) -> Count | None:
        if tokenize is None:
            return None
        try:
            status, reply = await tokenize(await self._run(size <= INLINE_BYTES, self._body, query))
            if status != 200:
                too_long = _TOO_LONG.match(reply) if status == 400 else None
                over = too_long and int(too_long[1]) >= self._max_model_len
                return Count(self._max_model_len + 1, sure=True) if over else None
            if len(reply) <= _THREAD_REPLY_BYTES:
                ids = await self._run(len(reply) <= INLINE_BYTES, _read_ids, reply)
            else:
                ids = await in_process(_read_ids, reply)
        except Exception as error:
            # However the backend failed, the request still has its bound.
            logger.debug("The backend could not count a prompt (%s)", type(error).__name__)
            return None
        return Count(len(ids), ids, sure=True)

    async def _run(self, inline: bool, function: Callable[..., Result], *args: object) -> Result:
        if inline:
            return function(*args)
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *args)

    def _body(self, query: Query | bytes) -> bytes:
        # Joining big `bytes` lets go of the GIL, where adding them does not.
        return b"".join((self._model_field, query if isinstance(query, bytes) else pack(query)))


class _TokenIdsReply(msgspec.Struct):
    tokens: list[int]


_decode_tokenized = msgspec.json.Decoder(_TokenIdsReply).decode


def _read_ids(reply: bytes) -> TokenIds:
    return array("I", _decode_tokenized(reply).tokens)


def _examine(query: Query | bytes) -> tuple[Query, Hashable] | None:
    try:
        if isinstance(query, bytes):
            if not is_light(query):
                return None
            query = parse_object(b"{" + query)[0]
        return query, _kind(query)
    except RecursionError:
        return None


def _kind(query: Query) -> Hashable:
    """What might lead the backend to treat a query differently, whatever its text."""
    if "prompt" in query:
        return bool(query["add_special_tokens"])
    shapes = frozenset(
        [(str(message.get("role")), type(message.get("content")), *message) for message in query["messages"]]
    )
    settings = [value for name, value in query.items() if name not in _CONTENT_FIELDS]
    return hash((shapes, *query, encode(settings)))
