"""A client that shows what is on the wire, and a few requests to send with it."""

import asyncio
import json
from contextlib import asynccontextmanager
from dataclasses import dataclass
from urllib.parse import urlsplit

import aiohttp

from kvgate.backends.adapter import DRY_RUN_MARK
from kvgate.worker.worker import Worker
from kvgate_loadtest.engine.card import Card
from tests.support.gate import eventually

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
SMALL_CARD = Card(pool_tokens=4160, context_tokens=4096)
"""Under `strict`, it has room for one `hog` at a time."""


def completion(max_tokens=4, prompt="Hello", **fields):
    return {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True} | fields


def chat(max_tokens=4, **fields):
    return {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": max_tokens} | fields


def hog(**fields):
    return completion(3000, stream=True) | fields


def ids(count, seed=0):
    return [100 + (seed * 7919 + index * 31) % 20_000 for index in range(count)]


@dataclass
class Answer:
    status: int
    headers: object
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def code(self):
        return self.json["error"]["code"]

    @property
    def events(self):
        data = [line[6:] for line in self.body.decode().splitlines() if line.startswith("data: ")]
        return [each if each == "[DONE]" else json.loads(each) for each in data]


async def send(server, path=COMPLETIONS, body=None, *, method="POST", headers=None, **options):
    """`body` is JSON unless it is bytes."""
    body = completion() if body is None and method == "POST" else body
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    headers = {"Content-Type": "application/json"} | (headers or {})
    url = getattr(server, "url", server) + path
    async with aiohttp.ClientSession() as session:
        payload = aiohttp.BytesPayload(data) if data and len(data) < 1 << 20 else data and _whole(data)
        async with session.request(method, url, data=payload, headers=headers, **options) as reply:
            answer = Answer(reply.status, reply.headers, await reply.read())
    # A worker's record of a request can reach the main process after its reply has reached the client.
    reporting = server.workers if getattr(server, "is_awaited", False) else ()
    await asyncio.gather(*(worker.catch_up() for worker in reporting), return_exceptions=True)
    return answer


async def _whole(data):
    yield data


async def get(server, path, **options):
    return await send(server, path, method="GET", **options)


def begin(*args, **options):
    """`send` in the background. Cancelling it hangs up."""
    return asyncio.create_task(send(*args, **options))


@asynccontextmanager
async def raw(server, data=b""):
    """A socket to the server, on which `data` has been sent."""
    address = urlsplit(server.url)
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    writer.write(data)
    try:
        yield reader, writer
    finally:
        writer.transport.abort()


def head(length, path=COMPLETIONS, *more):
    lines = [f"POST {path} HTTP/1.1", "Host: gate", "Content-Type: application/json", *more]
    return "\r\n".join([*lines, f"Content-Length: {length}", "", ""]).encode()


def wire(body, path=COMPLETIONS, *more):
    data = json.dumps(body).encode()
    return head(len(data), path, *more) + data


def generations(engine):
    """The requests for GPU work that reached the engine."""
    posts = (seen for seen in engine.requests if seen.method == "POST" and seen.path != "/tokenize")
    return [seen for seen in posts if not is_dry_run(seen)]


def is_dry_run(seen):
    return seen.headers.get("x-data-parallel-rank") == str(DRY_RUN_MARK)


def report(gate):
    return gate.scheduler.report(asyncio.get_running_loop().time())


def queued(gate):
    return sum(each.requests for each in report(gate).queue.values())


def held_bytes(gate):
    """Of bodies that are being read. Those of other processes cannot be seen."""
    return sum(worker.intake.held_bytes for worker in gate.workers if isinstance(worker, Worker))


async def until_empty(gate, *engines):
    await eventually(lambda: not gate.driver.senders and not held_bytes(gate))
    assert queued(gate) == 0
    assert all(pool.reserved_tokens == pool.running_requests == 0 for pool in report(gate).pools)
    assert not any(backend.in_flight for backend in gate.fleet.backends.values())
    for engine in engines:
        await engine.until(lambda engine=engine: engine.running == engine.waiting == 0)
