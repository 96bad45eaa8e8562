"""The requests that the benchmark sends. Every reply is checked, so that no failure passes for speed."""

import asyncio
import itertools
import json
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from pydoc_data.topics import topics
from random import Random
from time import monotonic

from bench.proxy.backend import MODEL
from bench.proxy.servers import BenchError, Server
from kvgate.transport.reply import Reply

CHAT = "/v1/chat/completions"

_HEADERS = {"Content-Type": "application/json", "Accept": "application/json", "User-Agent": "bench"}
# Python's reference manual: prose with some code, and on every machine that can run this.
_TEXT = " ".join(topics.values()).encode("ascii", "ignore").decode()
_serial, _rng = itertools.count(), Random(0)


def text(size_bytes: int) -> str:
    """Each opens differently, so that no cache of prefixes can help."""
    start = _rng.randrange(max(len(_TEXT) - size_bytes, 1))
    return f"{next(_serial)} {(_TEXT * (size_bytes // len(_TEXT) + 1))[start : start + size_bytes]}"


def chat(prompt_bytes: int, max_tokens: int, *, stream: bool = False) -> bytes:
    return conversation([{"role": "user", "content": text(prompt_bytes)}], max_tokens, stream=stream)


def conversation(messages: Sequence[object], max_tokens: int, *, stream: bool = False) -> bytes:
    return json.dumps(
        {"model": MODEL, "max_tokens": max_tokens, "stream": stream, "messages": messages}
    ).encode()


async def post(server: Server, body: bytes, path: str = CHAT, status: int = 200) -> Reply:
    reply = await server.client.send("POST", path, _HEADERS, body)
    if reply.status != status:
        raise BenchError(f"{server.name} answered {reply.status}: {(await reply.read())[:300]!r}")
    return reply


async def ask(server: Server, body: bytes) -> float:
    """Seconds for an unstreamed answer."""
    sent_s = monotonic()
    with await post(server, body) as reply:
        if b'"usage"' not in await reply.read():
            raise BenchError(f"{server.name} changed an answer")
    return monotonic() - sent_s


@dataclass
class Tally:
    streams: int = 0
    events: int = 0
    reads: int = 0

    def note(self, piece: bytes, now_s: float) -> bool:
        self.events += piece.count(b"\n\n")
        self.reads += 1
        return True


async def stream(server: Server, body: bytes, tally: Tally) -> None:
    with await post(server, body) as reply:
        reply.set_sink(tally.note)
        await reply.wait_until_paused()
    tally.streams += 1


async def in_parallel(
    bodies: Iterable[bytes], width: int, send: Callable[[bytes], Awaitable[object]]
) -> None:
    todo = iter(bodies)

    async def work() -> None:
        for body in todo:
            await send(body)

    await asyncio.gather(*(work() for _ in range(width)))


async def calls_to(backend: Server, path: str) -> int:
    with await backend.client.send("GET", "/version", {}) as reply:
        return int(json.loads(await reply.read())["calls"].get(path, 0))


async def settle_counting(
    gate: Server, backend: Server, body: Callable[[], bytes] = lambda: chat(1000, 1), width: int = 1
) -> None:
    """Wait until the gate has loaded its tokenizer and trusts it, as it would in service."""
    calls = None
    for _ in range(300):
        for _ in range(5):
            await asyncio.gather(*(ask(gate, body()) for _ in range(width)))
            await asyncio.sleep(0.03)  # The count goes on behind the reply.
        before, calls = calls, await calls_to(backend, "/tokenize")
        if calls and calls == before:
            return
    raise BenchError("the gate never came to count with its own tokenizer")
