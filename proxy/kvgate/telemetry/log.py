"""The request log: one JSON line for each request, enough to explain it and to replay it.

No prompt text and no key is written. Shared prefixes show as equal hashes, under a key that dies
with the process, so that nobody can test a guess at a prompt against the log.
"""

import hashlib
import os
import re
import time
from functools import lru_cache
from typing import NamedTuple

import msgspec

from kvgate.telemetry.record import PRIORITY_NAMES, RequestRecord
from kvgate_policies.cost import Cost

FORMAT_VERSION = 1
MAX_TEXT_CHARS = 128
OTHERS = "(other)"
_MAX_PAYERS = 50_000
_SPAN_TOKENS = 512
_MAX_SPANS = 256
_REMEMBERED_SPANS = 16_384
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-([0-9a-f]{32})-")


class LogLine(msgspec.Struct, omit_defaults=True):
    """A field at its default is left out."""

    kvgate_log: int
    arrived_at: float
    """Unix time. Lines are written as requests end, so they are not in this order."""
    request_id: str
    route: str
    model: str
    tenant: str
    priority: str
    streamed: bool
    outcome: str
    prompt_tokens: int
    answer_tokens: int
    wait_s: float
    duration_s: float
    time: str | None = None
    """`arrived_at`, for people."""
    key_id: str | None = None
    cached_tokens: int = 0
    estimated: list[str] = []
    """The names of the counts that are not the engine's own."""
    status: int | None = None
    code: str | None = None
    retry_after_s: float | None = None
    predicted_wait_s: float | None = None
    queued_ahead: int | None = None
    running: int | None = None
    prefill_backlog_s: float | None = None
    pool_usage: float | None = None
    ttft_slo_s: float | None = None
    waits_s: dict[str, float] = {}
    waited_for: str | None = None
    would: str | None = None
    backend: str | None = None
    engine: int = 0
    session: str | None = None
    session_id: str | None = None
    resident: bool = False
    host_cached_tokens: int = 0
    first_token_s: float | None = None
    engine_s: float | None = None
    stall_s: float = 0.0
    on_time: bool | None = None
    slices: int = 0
    parts: int = 1
    trace_id: str | None = None
    offered_prompt_tokens: int | None = None
    """What the client sent, where that is not what an engine worked on."""
    answer_limit: int | None = None
    prompts: int = 1
    copies: int = 1
    prompt_logprobs: int | None = None
    span_tokens: int | None = None
    prefix: list[int] = []
    """One hash for each whole `span_tokens` of the first prompt. Each covers all before it."""


class Payer(NamedTuple):
    tenant: str
    key_id: str | None
    model: str


class SummaryLine(msgspec.Struct, omit_defaults=True):
    """Stands for the requests of one payer whose own lines found no room."""

    kvgate_log: int
    outcome: str
    arrived_at: float
    """That of the first."""
    time: str
    tenant: str
    model: str
    requests: int
    prompt_tokens: int
    answer_tokens: int
    cached_tokens: int = 0
    key_id: str | None = None


class Summaries:
    """Usage that is kept while the log has no room for lines."""

    def __init__(self) -> None:
        self._lines: dict[Payer, SummaryLine] = {}

    def __bool__(self) -> bool:
        return bool(self._lines)

    def add(self, record: RequestRecord) -> None:
        payer, used = Payer(printable(record.tenant), record.key_id, printable(record.model)), record.used
        if payer not in self._lines and len(self._lines) >= _MAX_PAYERS:  # Clients may name their own tenant.
            payer = Payer(OTHERS, None, OTHERS)
        if (line := self._lines.get(payer)) is None:
            at = _to_microsecond(record.arrived_at)
            line = SummaryLine(
                FORMAT_VERSION, "summary", at, _for_people(at), payer.tenant, payer.model, 0, 0, 0
            )
            line.key_id, self._lines[payer] = payer.key_id, line
        line.requests += 1
        line.prompt_tokens += used.prompt
        line.cached_tokens += used.cached
        line.answer_tokens += used.answer

    def take(self) -> bytes:
        lines, self._lines = self._lines, {}
        return msgspec.json.Encoder().encode_lines(lines.values())


def printable(text: str) -> str:
    """Client text cut to length, and without the lone surrogates that undecodable headers leave."""
    text = text[:MAX_TEXT_CHARS]
    return text if text.isascii() else text.encode(errors="replace").decode()


class LineFormat:
    def __init__(self) -> None:
        self._encode = msgspec.json.Encoder().encode
        # BLAKE2 may take its key as a prefix, which saves a block. 48 bits survive any JSON reader.
        self._keyed = hashlib.blake2s(os.urandom(32), digest_size=6)
        # Each turn of a session repeats the spans of the last.
        self._disguise = lru_cache(_REMEMBERED_SPANS)(self._keyed_hash)

    def line(self, record: RequestRecord, on_time: bool | None) -> bytes:
        used = record.used
        line = LogLine(
            FORMAT_VERSION,
            _to_microsecond(record.arrived_at),
            printable(record.request_id),
            record.route,
            printable(record.model),
            printable(record.tenant),
            PRIORITY_NAMES[record.priority],
            record.streamed,
            record.ending,
            used.prompt,
            used.answer,
            _to_microsecond(record.wait_s),
            _to_microsecond(record.duration_s),
            time=_for_people(record.arrived_at),
            key_id=record.key_id,
            session_id=record.session_id,
            status=record.status,
            code=record.refusal_code or record.failure_code,
            would=record.would,
            on_time=on_time,
            slices=record.slices,
            parts=record.parts,
        )
        if record.was_served:
            line.cached_tokens, line.estimated = used.cached, record.estimates
            line.host_cached_tokens = min(record.host_cached_tokens, used.cached)
        if (offered_tokens := record.offered_prompt_tokens) != used.prompt:
            line.offered_prompt_tokens = offered_tokens
        if record.refusal_code is not None:
            _explain_refusal(line, record)
        if record.waits_s:
            line.waits_s = {wait: _to_microsecond(seconds) for wait, seconds in record.waits_s.items()}
            line.waited_for = record.waited_for
        if record.pool is not None:
            line.backend, line.engine = record.pool
        if record.session_serial is not None:
            line.session, line.resident = f"{self._disguise(record.session_serial):012x}", record.is_resident
        if record.first_token_s is not None:
            line.first_token_s = _to_microsecond(record.first_token_s)
            line.stall_s = _to_microsecond(record.stall_s)
        if (engine_s := record.engine_s) is not None:
            line.engine_s = _to_microsecond(engine_s)
        if record.span is not None:
            line.trace_id = f"{record.span.trace_id:032x}"
        elif record.traceparent and (trace := _TRACEPARENT.match(record.traceparent)):
            line.trace_id = trace[1]
        if record.cost is not None:
            self._add_cost(line, record.cost)
        return self._encode(line) + b"\n"

    def _add_cost(self, line: LogLine, cost: Cost) -> None:
        line.answer_limit = cost.max_tokens
        line.prompts = len(cost.prompts)
        line.copies = cost.n
        line.prompt_logprobs = cost.prompt_logprobs
        stride = -(-_SPAN_TOKENS // cost.hash_block_tokens)
        if cost.prompts and len(prefix := cost.prompts[0].block_hashes) >= stride:
            line.span_tokens = stride * cost.hash_block_tokens
            line.prefix = list(map(self._disguise, prefix[stride - 1 : stride * _MAX_SPANS : stride]))

    def _keyed_hash(self, number: int) -> int:
        keyed = self._keyed.copy()
        keyed.update(b"%d" % number)
        return int.from_bytes(keyed.digest())


def _explain_refusal(line: LogLine, record: RequestRecord) -> None:
    if record.retry_after_s is not None:
        line.retry_after_s = round(record.retry_after_s, 3)
    if record.slo.ttft_s is not None:
        line.ttft_slo_s = round(record.slo.first_token_s(record.prompt_tokens), 3)
    if record.congestion is not None:
        for name, figure in record.congestion._asdict().items():
            setattr(line, name, round(figure, 3))


def _for_people(at: float) -> str:
    return f"{_to_the_second(int(at))}.{int(at % 1 * 1000):03}+00:00"


@lru_cache(maxsize=1024)
def _to_the_second(at: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(at))


def _to_microsecond(seconds: float) -> float:
    return int(seconds * 1e6 + 0.5) / 1e6  # a third of the cost of round(seconds, 6)
