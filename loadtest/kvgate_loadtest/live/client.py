"""One completion, sent and timed."""

import asyncio
import errno
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import aiohttp
import msgspec
from aiohttp.http import HttpProcessingError

from kvgate_loadtest.call import CHAT_ROUTE, TIMEOUT, Call, Result, Written
from kvgate_policies.decisions import Reason
from kvgate_policies.request import Priority

OUT_OF_FILES = "the load generator ran out of open files"
_BUSY_STATUSES = (429, 503)
_PASSING_STATUSES = (408, 409, 429)
"""The client errors after which the SDKs try again."""
_CUT_BY_SHUTDOWN = "cut_by_shutdown"
_GATE_REASONS = frozenset({*Reason, _CUT_BY_SHUTDOWN})
_MOST_ERROR_BYTES = 1 << 16


class AnswerLength(StrEnum):
    """How a request makes the model stop where the workload says."""

    MAX_TOKENS = "max-tokens"
    """Any engine. But a gate can read the length, which in real chat it cannot."""
    STOP_AFTER = "stop-after"
    """An engine with a modelled forward pass, which takes it as the model's own choice."""


@dataclass(frozen=True)
class Endpoint:
    url: str
    """The base URL, without `/v1`."""
    model: str = ""
    api_key: str | None = field(default=None, repr=False)
    answer_length: AnswerLength = AnswerLength.MAX_TOKENS
    ignore_eos: bool = True
    timeout_s: float = 600.0
    tenant_keys: Mapping[str, str] = field(default_factory=dict, repr=False)
    """By tenant, in place of `api_key`."""
    sends_session_ids: bool = False
    flag_prefix: str = "--"
    """Of the flags that give this endpoint its keys, for messages to name."""

    def session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),  # vLLM closes idle ones at 5 s
            timeout=aiohttp.ClientTimeout(total=self.timeout_s),
            headers={"authorization": f"Bearer {self.api_key}"} if self.api_key else None,
        )

    def body(self, call: Call, messages: list[dict[str, str]]) -> bytes:
        body = self._envelope(call) | {"messages": messages}
        if call.prompt_logprobs is not None:
            body["prompt_logprobs"] = call.prompt_logprobs
        if self.answer_length is AnswerLength.STOP_AFTER:
            body["vllm_xargs"] = {"stop_after": call.answer_tokens}
            if call.max_tokens is not None:
                body["max_tokens"] = call.max_tokens
        else:
            body["max_tokens"] = call.answer_tokens
            if self.ignore_eos:
                body["ignore_eos"] = True
        return msgspec.json.encode(body)

    def written_body(self, call: Call, written: Written) -> bytes:
        return msgspec.json.encode(written.body | self._envelope(call))

    def _envelope(self, call: Call) -> dict[str, Any]:
        streaming = {"stream": True, "stream_options": {"include_usage": True}} if call.streamed else {}
        return {"model": self.model, **streaming}


class Usage(msgspec.Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0


class _Choice(msgspec.Struct):
    delta: dict[str, Any] | None = None
    message: dict[str, Any] | None = None
    completion: str | None = msgspec.field(default=None, name="text")
    finish_reason: str | None = None

    @property
    def text(self) -> str:
        content = (self.delta or self.message or {}).get("content")
        return content if isinstance(content, str) else ""

    def has_token(self) -> bool:
        """Before it has prefilled anything, a server may announce the role or send empty keep-alives."""
        delta = self.delta or {}
        return bool(self.finish_reason or self.completion) or any(
            value for key, value in delta.items() if key != "role"
        )


class _Reply(msgspec.Struct):
    choices: list[_Choice] = []
    usage: Usage | None = None
    error: dict[str, Any] | str | None = None


_decode = msgspec.json.Decoder(_Reply).decode


@dataclass
class Completion:
    """Sends one call, and fills in its result as the reply comes."""

    result: Result
    now_s: Callable[[], float]
    session_id: str | None = None
    usage: Usage | None = None
    status: int | None = None
    detail: str = ""
    """The server's own words for a refusal or an error."""
    from_gate: bool = False
    _first_token_timer: asyncio.Timeout = field(init=False)

    async def send(
        self, session: aiohttp.ClientSession, url: str, body: bytes, key: str | None = None
    ) -> None:
        call = self.result.call
        headers = {"content-type": "application/json"}
        if key:
            headers["authorization"] = f"Bearer {key}"
        if self.session_id:
            headers["x-session-id"] = self.session_id
        if call.tenant != "default":
            headers["x-tenant"] = "".join(filter(str.isprintable, call.tenant))
        if call.priority is not Priority.STANDARD:
            headers["x-priority"] = call.priority.name.lower()
        self._first_token_timer = asyncio.timeout(call.timeout_s)
        # A turn that begins just in time may still finish, as with the SDKs, which time each read.
        timeout = aiohttp.ClientTimeout(sock_read=call.timeout_s) if call.timeout_s else session.timeout
        route = url + (call.written.route if call.written else CHAT_ROUTE)
        try:
            async with (
                self._first_token_timer,
                session.post(
                    route, data=body, headers=headers, allow_redirects=False, timeout=timeout
                ) as reply,
            ):
                await self._read(reply)
        except TimeoutError:
            self.result.error = TIMEOUT
        except (aiohttp.ClientError, HttpProcessingError, ValueError) as error:
            self.result.error, self.detail = _cause(error), str(error)

    async def _read(self, reply: aiohttp.ClientResponse) -> None:
        self.status, self.from_gate = reply.status, "x-kvgate-price" in reply.headers
        if reply.status != 200:
            self.result.retry_after_s = _seconds(reply.headers.get("retry-after", ""))
            self._fail(reply.status, _error_in(await reply.content.read(_MOST_ERROR_BYTES)))
        elif self.result.call.streamed:
            await self._follow(reply)
        elif (whole := _decode(await reply.read())).choices:
            self.usage = whole.usage
            self._receive(whole.choices[0], self.result.call.answer_tokens)
        else:
            self._fail(reply.status, whole.error or "the reply has no choices")
        if self.usage and self.usage.completion_tokens:
            self.result.received_tokens = self.usage.completion_tokens  # an event may carry several
            self.result.counted_prompt_tokens = self.usage.prompt_tokens

    async def _follow(self, reply: aiohttp.ClientResponse) -> None:
        finished = False
        async for line in reply.content:
            if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                continue
            event = _decode(line[5:])
            if event.error is not None:
                self._fail(reply.status, event.error)
                return
            self.usage = event.usage or self.usage
            for choice in event.choices:
                if choice.has_token():
                    self._receive(choice, 1)
                finished = finished or choice.finish_reason not in (None, "abort", "error")
        if not finished:
            self.result.error = "the stream ended early"

    def _receive(self, choice: _Choice, tokens: int) -> None:
        result = self.result
        if result.first_token_s is None and not self._first_token_timer.expired():
            self._first_token_timer.reschedule(None)
        result.saw_tokens(self.now_s(), tokens)
        if result.call.messages:
            result.text = (result.text or "") + choice.text

    def _fail(self, status: int, error: dict[str, Any] | str) -> None:
        fields = error if isinstance(error, dict) else {"message": error}
        code = fields.get("code")
        self.detail = str(fields.get("message"))[:300]
        is_promise_broken = status == 200 and code == Reason.SHUTTING_DOWN
        was_cut = self.result.received_tokens or code == _CUT_BY_SHUTDOWN or is_promise_broken
        if status == 200 and isinstance(code, int):
            status = code  # vLLM's late checks fail inside a stream that has begun
        self.result.retryable = status in _PASSING_STATUSES or not 300 <= status < 500
        if isinstance(code, str) and code in _GATE_REASONS:
            self.result.refusal, self.result.error = (None, code) if was_cut else (code, None)
        elif status in _BUSY_STATUSES and not was_cut:
            self.result.refusal = f"HTTP {status}"
        else:
            self.result.error = "an error inside a 200" if status == 200 else f"HTTP {status}"


def _seconds(retry_after: str) -> float | None:
    return float(retry_after) if retry_after.isdecimal() else None


def _error_in(body: bytes) -> dict[str, Any] | str:
    try:
        error = _decode(body).error
    except ValueError:
        error = None
    return error or body.decode(errors="replace")


def _cause(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
        return OUT_OF_FILES
    if isinstance(error, aiohttp.ClientConnectorError):
        return "could not connect"
    return "the connection broke" if isinstance(error, aiohttp.ClientError) else "an unreadable reply"
