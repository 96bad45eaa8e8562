"""Bad input gets an error that names the cause, and never reaches the engine."""

import asyncio
import gzip
import json
import logging

import pytest

from tests.server.client import (
    COMPLETIONS,
    begin,
    completion,
    generations,
    head,
    ids,
    raw,
    send,
    until_empty,
    wire,
)
from tests.support.gate import eventually

LIMIT = 200_000
GZIP = {"Content-Encoding": "gzip"}
GOOD = json.dumps(completion()).encode()


async def test_each_bad_request_is_refused_with_its_cause(start_gate, engine):
    gate = await start_gate(engine, server={"max_body_bytes": LIMIT})
    cases = [
        (b'{"prompt": ', {}, 400, "JSON"),
        (b"", {}, 400, "JSON"),
        (b'{"prompt":' + b"[" * 50_000 + b"]" * 50_000 + b"}", {}, 400, "nest"),
        (completion(n=10**9), {}, 400, "n is"),
        (completion(model="<b>\ud800"), {}, 404, "does not exist"),
        (completion(), {"x-priority": "urgent"}, 400, "x-priority"),
        (b" " * (LIMIT + 1), {}, 413, str(LIMIT)),
        (b" " * (2 << 20), {}, 413, str(LIMIT)),  # Chunked, with no declared length.
        (gzip.compress(b" " * (50 << 20), 9), GZIP, 413, str(LIMIT)),
        (gzip.compress(GOOD)[:-9], GZIP, 400, "Content-Encoding"),
        (gzip.compress(GOOD) + b"more", GZIP, 400, "Content-Encoding"),
        (GOOD, GZIP, 400, "Content-Encoding"),
        (GOOD, {"Content-Encoding": "br"}, 415, "gzip"),
    ]
    for body, headers, status, cause in cases:
        answer = await send(gate, body=body, headers=headers)
        assert (answer.status, cause in answer.json["error"]["message"]) == (status, True), answer.body

    assert generations(engine) == []
    assert [record.ending for record in gate.records] == ["refused"] * len(cases)
    assert (await send(gate, body=GOOD.ljust(LIMIT))).status == 200
    await until_empty(gate)


async def test_a_request_that_can_never_fit_is_refused_for_good(start_gate, engine):
    gate = await start_gate(engine, engine={"pool_tokens": 1024})
    answer = await send(gate, body=completion(prompt=ids(2000), stream=True))
    assert (answer.status, answer.code) == (400, "exceeds_kv_pool")
    assert "Retry-After" not in answer.headers
    assert generations(engine) == []


async def test_a_refusal_uses_its_routes_envelope(gate):
    assert (await send(gate, "/v1/messages", b"{")).json["type"] == "error"


async def test_closed_routes_stay_closed_in_every_spelling(gate, engine):
    before = len(engine.requests)
    for path in ("/sleep", "/v1/../sleep", "/v1/%63ompletions", "/sleep/", "//v1/completions"):
        async with raw(gate, wire(completion(), path)) as (reader, _):
            assert await reader.readline() == b"HTTP/1.1 404 Not Found\r\n"
    assert len(engine.requests) == before


async def test_a_declared_length_over_the_limit_is_refused_before_the_body(gate):
    async with raw(gate, head((32 << 20) + 1, COMPLETIONS, "Expect: 100-continue")) as (reader, _):
        assert (await reader.readline()).startswith(b"HTTP/1.1 413")


async def test_a_body_that_trickles_in_meets_a_deadline(start_gate, engine):
    gate = await start_gate(engine, server={"body_timeout_s": 0.05})
    async with raw(gate, head(100) + b"{") as (reader, _):
        assert (await reader.readline()).startswith(b"HTTP/1.1 408")
        assert b"Connection: close" in await reader.readuntil(b"\r\n\r\n")


async def test_uploads_wait_for_room_and_all_finish(start_gate, engine):
    gate = await start_gate(engine, server={"max_body_bytes": 1 << 20, "max_reading_bytes": 1 << 20})
    uploads = [begin(gate, body=GOOD.ljust(1_000_000)) for _ in range(8)]
    assert [(await upload).status for upload in uploads] == [200] * 8
    await until_empty(gate)


async def test_few_big_bodies_are_parsed_at_once_and_no_small_one_waits(start_gate, engine, monkeypatch):
    gate = await start_gate(engine, server={"max_body_bytes": 1 << 20, "max_reading_bytes": 2 << 20})
    read, parsed, may_end = gate.workers[0]._estimator.read, [], asyncio.Event()

    async def read_slowly(route, body):
        if len(body) > 1000:
            parsed.append(body)
            await may_end.wait()
        return await read(route, body)

    monkeypatch.setattr(gate.workers[0]._estimator, "read", read_slowly)
    leaver, *others = (begin(gate, body=GOOD.ljust(400_000)) for _ in range(5))
    await eventually(lambda: len(parsed) > 1 and gate.workers[0].intake.held_bytes > 5 * 330_000)
    assert ((await send(gate)).status, len(parsed)) == (200, 2)
    leaver.cancel()
    may_end.set()
    assert [(await upload).status for upload in others] == [200] * 4
    await until_empty(gate)
    assert gate.workers[0].intake.parsed_bytes == 0


async def test_stalled_uploads_are_bounded_and_hold_up_no_small_request(start_gate, engine):
    room = 1 << 20
    gate = await start_gate(engine, server={"max_body_bytes": room, "max_reading_bytes": room})
    nearly_all = head(room) + b" " * (room - 1)
    async with raw(gate, nearly_all), raw(gate, nearly_all), raw(gate, nearly_all), raw(gate, nearly_all):
        await eventually(lambda: gate.workers[0].intake.held_bytes > room)
        for _ in range(3):
            assert (await send(gate)).status == 200
        assert gate.workers[0].intake.held_bytes < 3 * room
    await until_empty(gate)


@pytest.mark.parametrize("sent", [b"", b"POST /v1/completions HTTP/1.1\r\nHost: ga"])
async def test_idle_connections_and_slow_headers_are_closed(start_gate, engine, sent):
    gate = await start_gate(engine, server={"idle_timeout_s": 0.05})
    async with raw(gate, sent) as (reader, _):
        assert await reader.read() == b""


async def test_malformed_http_gets_400_and_is_not_quoted_in_the_log(gate, caplog):
    caplog.set_level(logging.DEBUG)
    async with raw(gate, b"POST / HTTP/1.1\r\nAuthorization : Bearer secret\r\n\r\n") as (reader, _):
        assert b" 400 " in await reader.readline()
    assert "secret" not in caplog.text


async def test_headers_that_are_not_text_do_no_harm(gate):
    odd = (
        b"x-tenant: \xff\xfe",
        b"x-request-id: \xc3\xa9",
        b"x-stainless-read-timeout: nan",
        b"traceparent: \xff",
    )
    request = wire(completion()).replace(b"Host: gate", b"\r\n".join((b"Host: gate", *odd)))
    async with raw(gate, request) as (reader, _):
        assert await reader.readline() == b"HTTP/1.1 200 OK\r\n"
    assert gate.records[0].tenant.isprintable()
    assert gate.records[0].request_id.isascii()
