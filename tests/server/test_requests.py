"""Ordinary requests: where they go, what the engine is told, and what the client is told."""

import asyncio
import gzip
import json

import pytest

from kvgate.routes.loose import with_fields
from kvgate.tokenize.estimator import Estimator
from tests.server.client import (
    CHAT,
    COMPLETIONS,
    SMALL_CARD,
    begin,
    chat,
    completion,
    generations,
    get,
    head,
    hog,
    ids,
    queued,
    raw,
    send,
    until_empty,
    wire,
)
from tests.support.gate import eventually

TRACE = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.also_with_workers
async def test_the_engine_gets_the_bytes_and_the_client_gets_the_answer(gate, engine, stream):
    body = json.dumps(chat(stream=stream, unknown_field=[1]), indent=3).encode()
    headers = {"x-request-id": "abc", "traceparent": TRACE, "x-other": "kept"}
    answer = await send(gate, CHAT + "?q=%2F1", body, headers=headers)
    seen = generations(engine)[-1]
    direct = await send(engine, CHAT, body, headers=headers)

    assert seen.body == (with_fields(body, {"stream_options": {"include_usage": True}}) if stream else body)
    assert {name: seen.headers[name] for name in headers} == headers
    assert answer.status == 200
    assert answer.headers["x-request-id"] == "abc"
    if stream:
        assert [e["choices"] for e in answer.events[:-1]] == [e["choices"] for e in direct.events[:-1]]
    else:
        assert answer.json["choices"] == direct.json["choices"]
    await until_empty(gate)
    assert [(record.ending, record.traceparent) for record in gate.records] == [("completed", TRACE)]


@pytest.mark.also_with_workers
async def test_headers_give_the_cost_the_wait_and_its_reason(start_full_gate):
    gate, engine, first = await start_full_gate()
    second = begin(gate, body=completion(2, ids(1500), n=2, temperature=1))
    await eventually(lambda: queued(gate) == 1)
    first.cancel()
    engine.resume()

    headers = (await second).headers
    assert headers["x-kvgate-price"] == "prompt_tokens=1500, answer_limit=2, sequences=2"
    assert headers["x-kvgate-reason"] == "memory"
    assert int(headers["x-kvgate-wait-ms"]) == round(gate.records[-1].wait_s * 1000)


async def test_headers_are_the_same_whether_or_not_the_prompt_was_cached(gate):
    def explained(answer):
        return {k: v for k, v in answer.headers.items() if k.startswith("x-kvgate") and "wait" not in k}

    cold, cached = [await send(gate, body=completion(prompt=ids(2000))) for _ in range(2)]
    assert explained(cold) == explained(cached) != {}


@pytest.mark.also_with_workers
async def test_a_bound_starts_the_request_and_the_exact_count_follows(gate, engine):
    engine.pause()
    request = begin(gate, body=completion(prompt=" word" * 20))
    await eventually(lambda: any(request.cost.exact for request in gate.driver.senders))
    assert [request.cost.prompt_tokens for request in gate.driver.senders] == [20]
    engine.resume()
    assert (await request).json["usage"]["prompt_tokens"] == 20


async def test_a_count_outlasts_a_reply_that_beats_it(gate, monkeypatch):
    replied, count = asyncio.Event(), Estimator.count

    async def slow_count(*arguments):
        await replied.wait()
        return await count(*arguments)

    monkeypatch.setattr(Estimator, "count", slow_count)
    assert "prompt_tokens_estimate" in (await send(gate)).headers["x-kvgate-price"]
    replied.set()
    await eventually(lambda: gate.records[0].cost.exact)


async def test_priority_reaches_the_engine(gate, engine):
    async def told(headers, **fields):
        await send(gate, body=completion(**fields), headers=headers)
        return generations(engine)[-1].headers.get("x-vllm-priority")

    classes = [int(await told({"x-priority": name})) for name in ("interactive", "Standard", "batch")]
    assert classes[0] < classes[1] < classes[2]
    assert int(await told({})) == classes[1]
    # With the engine's own key, its own ways to ask still work.
    assert await told({"x-vllm-priority": "-7"}) == "-7"
    assert await told({}, priority=-7) is None


async def test_data_parallel_engines_are_separate_pools(start_engine, start_gate):
    engine = await start_engine(SMALL_CARD, ranks=2)
    gate = await start_gate(engine, policy="strict")
    engine.pause()
    hogs = [begin(gate, body=hog(), headers={"x-data-parallel-rank": "0"}) for _ in range(3)]
    await engine.until(lambda: engine.waiting >= 2)
    await eventually(lambda: queued(gate) == 1)
    assert sorted(seen.headers["x-data-parallel-rank"] for seen in generations(engine)) == ["0", "1"]
    for each in hogs:
        each.cancel()
    await until_empty(gate)


@pytest.mark.also_with_workers
async def test_models_are_routed_by_name_and_listed_together(start_engine, start_gate):
    one, other = await start_engine(model="one"), await start_engine(model="other", adapters=["tuned"])
    gate = await start_gate(one, other)

    assert [card["id"] for card in (await get(gate, "/v1/models")).json["data"]] == ["one", "other", "tuned"]
    for model in ("one", "other", "tuned"):
        assert (await send(gate, body=completion(model=model))).json["model"] == model
        assert (await send(gate, "/tokenize", {"model": model, "prompt": " a b"})).json["count"] == 2
    assert (await send(gate)).json["model"] == "one"
    assert (await get(gate, "/version")).json == (await get(one, "/version")).json


async def test_a_stored_response_goes_back_to_its_backend_even_through_another_gate(start_engine, start_gate):
    engines = [await start_engine(store=True) for _ in range(3)]
    gate = await start_gate(*engines)
    request = {"input": "Hello", "max_output_tokens": 3}
    made = [(await send(server, "/v1/responses", request)).json["id"] for server in (*engines, gate)]

    for response_id in made:
        assert (await get(gate, f"/v1/responses/{response_id}")).json["id"] == response_id
        follow_up = await send(gate, "/v1/responses", request | {"previous_response_id": response_id})
        assert follow_up.status == 200
    assert (await get(gate, "/v1/responses/resp_none")).status == 404


@pytest.mark.also_with_workers
async def test_a_background_response_keeps_its_blocks_until_the_engine_is_done(start_engine, start_gate):
    engine = await start_engine(store=True)
    gate = await start_gate(engine)
    engine.pause()
    answer = await send(gate, "/v1/responses", {"input": "Hi", "max_output_tokens": 3, "background": True})
    await engine.until(lambda: any(seen.path.endswith(answer.json["id"]) for seen in engine.requests))
    assert len(gate.driver.senders) == 1
    engine.resume()
    await until_empty(gate, engine)


@pytest.mark.also_with_workers
async def test_the_clients_timeout_bounds_its_wait(start_full_gate):
    gate, _, _ = await start_full_gate()
    answer = await send(gate, body=hog(), headers={"x-stainless-read-timeout": "0.05"})
    assert (answer.status, answer.code) == (429, "queue_timeout")
    assert 1 <= int(answer.headers["Retry-After"]) <= 60


@pytest.mark.also_with_workers
async def test_the_queue_is_bounded_in_bytes(start_full_gate):
    gate, _, _ = await start_full_gate(queue={"max_bytes": 1000})
    answer = await send(gate, body=hog(padding="x" * 1000))
    assert (answer.status, answer.code) == (429, "queue_full")


@pytest.mark.also_with_workers
async def test_observe_admits_everything_and_says_what_it_would_have_done(start_engine, start_gate):
    engine = await start_engine(SMALL_CARD)
    gate = await start_gate(engine, policy="observe", engine={"max_prompt_tokens": 100})

    over_the_ceiling = await send(gate, body=completion(prompt=ids(200)), headers={"x-priority": "high"})
    assert over_the_ceiling.status == 200
    assert "x-kvgate-would" in over_the_ceiling.headers
    for body in (b"{broken", completion(model="unknown")):
        assert (await send(gate, body=body)).body == (await send(engine, body=body)).body
    assert not any(record.refusal_code for record in gate.records)


async def test_a_compressed_body_reaches_the_engine_plain(gate, engine):
    body = json.dumps(completion(padding="x" * 3_000_000)).encode()
    assert (await send(gate, body=gzip.compress(body), headers={"Content-Encoding": "gzip"})).status == 200
    assert generations(engine)[-1].body == body
    assert "Content-Encoding" not in generations(engine)[-1].headers


async def test_a_charset_given_as_the_encoding_is_ignored(gate):
    assert (await send(gate, headers={"Content-Encoding": "UTF-8"})).status == 200


async def test_a_trailing_slash_is_redirected(gate, engine):
    answer = await send(gate, f"{COMPLETIONS}/?a=%26", allow_redirects=False)
    assert (answer.status, answer.headers["Location"]) == (307, f"{COMPLETIONS}?a=%26")
    assert not generations(engine)


@pytest.mark.parametrize("prompt", [ids(5000), " word" * 5000])
async def test_a_prompt_over_the_context_waits_for_no_room_and_is_logged_at_its_size(start_full_gate, prompt):
    gate, _, _ = await start_full_gate()
    answer = await send(gate, body=completion(7, prompt))
    assert (answer.status, answer.code) == (400, 400)
    assert answer.headers["x-kvgate-price"] == "prompt_tokens=5000, answer_limit=7, sequences=1"
    assert gate.records[0].prompt_tokens == 5000


async def test_a_client_that_expects_100_continue_gets_it(gate):
    body = json.dumps(completion()).encode()
    async with raw(gate, head(len(body), COMPLETIONS, "Expect: 100-continue")) as (reader, writer):
        assert await reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
        writer.write(body)
        assert await reader.readline() == b"HTTP/1.1 200 OK\r\n"


async def test_a_browsers_preflight_reaches_the_engine_only_for_an_open_route(gate, engine):
    asking = {"Origin": "http://page", "Access-Control-Request-Method": "POST"}
    for path in (CHAT, "/sleep"):
        await send(gate, path, method="OPTIONS", headers=asking)
    assert [seen.path for seen in engine.requests if seen.method == "OPTIONS"] == [CHAT]


async def test_immediate_admission_makes_no_task_and_no_timer(gate):
    loop, made = asyncio.get_running_loop(), []

    def task_factory(loop, coroutine, **options):
        made.append(coroutine.cr_code.co_filename)
        return asyncio.Task(coroutine, loop=loop, **options)

    request = wire(completion(prompt=ids(10)))
    async with raw(gate) as (reader, writer):
        loop.set_task_factory(task_factory)
        writer.write(request)
        assert await reader.readline() == b"HTTP/1.1 200 OK\r\n"
        loop.set_task_factory(None)
    assert made
    assert not [file for file in made if "/kvgate/server/" in file]
    assert gate.scheduler.wake_s is None
