"""An engine that is merely full is waited for, and a reply that it cut short is not passed as whole."""

import asyncio
import json

import pytest
from aiohttp import web

from kvgate.backends.backend import Backend
from kvgate_loadtest.engine.api import Api
from kvgate_loadtest.engine.bodies import ApiError
from kvgate_loadtest.engine.job import Job
from tests.backends import servers
from tests.server.client import CHAT, SMALL_CARD, begin, chat, completion, generations, ids, send, until_empty
from tests.support.gate import eventually

BUSY = ApiError(503, "Service Unavailable", "The engine is currently busy and cannot accept new requests.")


@pytest.fixture
def faults(monkeypatch):
    reported = []
    monkeypatch.setattr(Backend, "report", lambda backend, fault: reported.append(fault))
    return reported


def limit_queue(monkeypatch, is_full):
    """As vLLM's --max-num-queued-reqs does, before the reply's head."""
    start = Api._start

    def limited(api, request, job):
        if is_full() and not request.headers.get("x-data-parallel-rank", "0").startswith("9"):
            raise BUSY
        start(api, request, job)

    monkeypatch.setattr(Api, "_start", limited)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_burst_at_an_engine_with_a_queue_limit_is_all_served(
    gate, engine, monkeypatch, faults, stream
):
    limit_queue(monkeypatch, lambda: engine.running + engine.waiting >= 2)
    answers = await asyncio.gather(*(send(gate, body=completion(20, stream=stream)) for _ in range(20)))
    assert len(generations(engine)) > 20
    assert ({answer.status for answer in answers}, faults) == ({200}, [])
    assert [(each.ending, each.answer_tokens) for each in gate.records] == [("completed", 20)] * 20
    await until_empty(gate, engine)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, chat()),
        ("/v1/messages", chat()),
        ("/v1/completions", completion(6, [ids(500, n) for n in range(20)])),
    ],
)
async def test_a_stream_that_meets_the_limit_after_its_200_is_sent_again(
    start_engine, start_gate, monkeypatch, faults, path, body
):
    monkeypatch.setattr("kvgate.coordinator.vacancies._FIRST_PAUSE_S", 0.01)
    gate = await start_gate(await start_engine(SMALL_CARD, speed=2000))
    tokens, errors = Job.tokens, [BUSY]

    async def once_too_late(job):
        if errors:
            raise errors.pop()
        async for each in tokens(job):
            yield each

    monkeypatch.setattr(Job, "tokens", once_too_late)
    answer = await send(gate, path, body | {"stream": True})
    assert (b"error" in answer.body, errors, faults, gate.records[0].ending) == (False, [], [], "completed")


@pytest.mark.also_with_workers
async def test_an_engine_that_stays_full_gets_its_client_a_429(start_gate, engine, monkeypatch, faults):
    gate = await start_gate(engine, queue={"max_wait_s": 0.2})
    limit_queue(monkeypatch, lambda: True)
    answer = await send(gate)
    assert (answer.status, faults, gate.records[0].was_served) == (429, [], False)
    assert (list(gate.records[0].waits_s), gate.records[0].engine_s) == (["retry"], None)
    await until_empty(gate, engine)


async def test_a_client_that_leaves_meanwhile_was_not_served(gate, engine, monkeypatch):
    limit_queue(monkeypatch, lambda: True)
    waiting = begin(gate)
    await eventually(lambda: gate._coordinator.vacancies._waiting)
    waiting.cancel()
    await until_empty(gate, engine)
    assert (gate.records[0].status, gate.records[0].was_served) == (None, False)


@pytest.mark.parametrize(
    ("policy", "fields"), [("observe", {}), ("forecast", {"kv_transfer_params": {"do_remote_prefill": True}})]
)
async def test_what_may_not_be_sent_again_gets_the_engines_503(
    start_gate, engine, monkeypatch, faults, policy, fields
):
    gate = await start_gate(engine, policy=policy)
    limit_queue(monkeypatch, lambda: True)
    assert ((await send(gate, body=completion(**fields))).status, faults) == (503, [])


@pytest.fixture
async def generic(start_gate, monkeypatch):
    """`await generic(content_type, body)` is what a client gets of a reply that only a close ends."""
    handle = servers.Stub._handle

    async def ask(content_type, body, path=CHAT):
        nonlocal reply
        reply = b"HTTP/1.1 200 OK\r\nContent-Type: %b\r\n\r\n%b" % (content_type, body)
        return await send(gate, path, chat(stream=b"stream" in content_type))

    async def unframed(stub, request):
        if not (reply and request.method == "POST" and request.path.startswith("/v1/")):
            return await handle(stub, request)
        await request.read()
        request.transport.write(reply)
        request.transport.close()
        return web.Response()

    reply = b""
    monkeypatch.setattr(servers.Stub, "_handle", unframed)
    async with servers.tensorrt_llm() as stub:
        gate = await start_gate(stub, engine={"pool_tokens": 40_000, "context_tokens": 4096})
        yield ask


@pytest.mark.parametrize("words", [1, 100_000])
async def test_json_that_a_close_cuts_short_is_a_502(generic, words):
    body = json.dumps({"choices": [{"message": {"content": " word" * words}}]}).encode()
    assert (await generic(b"application/json", body)).body == body
    assert (await generic(b"application/json", body[:-2])).code == "backend_failed"


@pytest.mark.parametrize(
    ("path", "first", "last"),
    [
        (
            CHAT,
            b'data: {"choices":[{"finish_reason":null}]}\n\n',
            b'data: {"choices":[{"finish_reason":"stop"}]}\n',
        ),
        ("/v1/messages", b"event: message_start\ndata: {}\n\n", b"event: message_stop\ndata: {}\n"),
    ],
)
async def test_a_stream_with_no_sign_of_an_end_gets_an_error_event(generic, path, first, last):
    assert (await generic(b"text/event-stream", first + last, path)).body == first + last
    assert b"backend_failed" in (await generic(b"text/event-stream", first + last[:12], path)).body
