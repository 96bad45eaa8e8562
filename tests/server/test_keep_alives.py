"""A stream is never silent for long, and is the same stream for having been kept alive."""

import asyncio
import math
from contextlib import asynccontextmanager
from time import monotonic

import aiohttp
import pytest

from kvgate.protocol.dialect import Dialect
from kvgate.routes.keep_alives import COMMENT, Sequel
from kvgate.transport.errors import EngineFull
from kvgate.transport.progress import Progress
from kvgate.transport.reply import Reply
from kvgate_policies.admission import pacing
from tests.server.client import (
    CHAT,
    COMPLETIONS,
    SMALL_CARD,
    Answer,
    begin,
    chat,
    completion,
    generations,
    get,
    hog,
    ids,
    is_dry_run,
    queued,
    send,
    until_empty,
)
from tests.support.gate import eventually
from tests.support.sdks import FINAL_MESSAGES, MESSAGES, PROMPT, without_ids

QUICK = {"keep_alive_s": 0.02}
RESPONSES = "/v1/responses"
STREAMS = {
    CHAT: chat(8, messages=MESSAGES, stream=True),
    COMPLETIONS: completion(8, PROMPT, stream=True),
    RESPONSES: {"input": PROMPT, "max_output_tokens": 8, "stream": True},
    "/v1/messages": chat(8, messages=MESSAGES, stream=True),
}


@pytest.fixture
def streams(monkeypatch):
    """The engines' replies that the gate has begun to relay."""
    replies, set_sink = [], Reply.set_sink
    monkeypatch.setattr(Reply, "set_sink", lambda reply, sink: (replies.append(reply), set_sink(reply, sink)))
    return replies


@asynccontextmanager
async def listening(server, path, body, **options):
    """Gives an `Answer` with three events so far. When the block ends, the rest is read."""
    async with (
        aiohttp.ClientSession() as session,
        session.post(server.url + path, json=body, **options) as reply,
    ):
        answer = Answer(reply.status, reply.headers, b"")
        while len(answer.events) < 3:
            assert not reply.content.at_eof(), answer.body
            answer.body += await reply.content.readuntil(b"\n\n")
        yield answer
        answer.body += await reply.read()


@pytest.mark.parametrize("api", FINAL_MESSAGES)
async def test_the_sdks_build_the_same_message_from_a_queued_stream(start_full_gate, keep_alives, api):
    gate, engine, running = await start_full_gate(timeouts=QUICK)
    kept_alive = asyncio.create_task(FINAL_MESSAGES[api](gate.url, engine.model))
    await keep_alives.until_sent(streams=2)
    running.cancel()
    engine.resume()
    message = without_ids(await kept_alive)
    await engine.restart()  # So that neither finds the prompt cached.
    assert message == without_ids(await FINAL_MESSAGES[api](engine.url, engine.model))


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
async def test_every_chunk_has_a_choice_and_the_same_id(start_full_gate, path):
    gate, engine, running = await start_full_gate(timeouts=QUICK)
    async with listening(gate, path, STREAMS[path]) as answer:
        assert queued(gate) == 1
        running.cancel()
        engine.resume()
    *chunks, done = answer.events
    assert len({(chunk["id"], chunk["created"], chunk["object"], chunk["model"]) for chunk in chunks}) == 1
    assert {chunk["choices"][0]["index"] for chunk in chunks} == {0}
    assert (chunks[-1]["choices"][0]["finish_reason"], done) == ("length", "[DONE]")
    assert answer.headers["x-kvgate-reason"] == "memory"
    assert (gate.records[-1].ending, gate.records[-1].usage.answer_tokens) == ("completed", 8)


async def test_a_response_is_stored_under_the_id_that_its_client_was_told(start_engine, start_gate):
    engine = await start_engine(SMALL_CARD, speed=5000, store=True)
    gate = await start_gate(engine, policy="strict", timeouts=QUICK)
    engine.pause()
    running = begin(gate, body=hog())
    await engine.until(lambda: engine.waiting)
    async with listening(gate, RESPONSES, STREAMS[RESPONSES]) as answer:
        running.cancel()
        engine.resume()
    kinds = [event["type"] for event in answer.events]
    assert (kinds[:2], kinds.count("response.created")) == (["response.created", "keepalive"], 1)
    (told_id,) = {event["response"]["id"] for event in answer.events if "response" in event}
    assert (await get(gate, f"{RESPONSES}/{told_id}")).json["status"] == "incomplete"


@pytest.mark.parametrize("path", STREAMS)
async def test_a_stream_is_kept_alive_while_its_engine_prefills(engine, start_gate, path):
    gate = await start_gate(engine, timeouts=QUICK)
    engine.pause()
    async with listening(gate, path, STREAMS[path]) as answer:
        await engine.until(lambda: engine.waiting)
        engine.resume()
    assert "error" not in answer.body.decode()
    assert (gate.records[0].ending, gate.records[0].usage.answer_tokens) == ("completed", 8)


async def test_a_stall_after_the_first_token_gets_chunks_with_the_engines_id(engine, start_gate, keep_alives):
    gate = await start_gate(engine, timeouts={"keep_alive_s": 0.2})
    async with listening(gate, CHAT, chat(4000, stream=True, ignore_eos=True)) as answer:
        engine.pause()
        await keep_alives.until_sent(streams=1)
        engine.crash()
    *chunks, _error, _done = answer.events
    assert {chunk["id"] for chunk in chunks if not chunk["choices"][0]["delta"]} == {chunks[0]["id"]}


async def test_a_stream_is_kept_alive_during_its_slices(engine, start_gate, monkeypatch):
    cuts = iter([513])
    monkeypatch.setattr(pacing, "next_chunk_end", lambda candidate: next(cuts, None))
    gate = await start_gate(engine, timeouts=QUICK)
    engine.pause()
    async with listening(gate, CHAT, STREAMS[CHAT]) as answer:
        assert [seen.path for seen in generations(engine)] in ([], [COMPLETIONS])
        engine.resume()
    assert (answer.events[-1], gate.records[0].slices) == ("[DONE]", 1)


async def test_a_split_list_is_kept_alive_and_is_one_stream(start_full_gate):
    gate, engine, running = await start_full_gate(timeouts=QUICK)
    prompts = [ids(500, seed) for seed in range(20)]
    body = completion(6, prompts, stream=True, stream_options={"include_usage": True})

    def texts(answer):
        choices = [choice for chunk in answer.events[:-1] for choice in chunk["choices"]]
        return ["".join(each["text"] for each in choices if each["index"] == n) for n in range(20)]

    async with listening(gate, COMPLETIONS, body) as answer:
        running.cancel()
        engine.resume()
    assert len({chunk["id"] for chunk in answer.events[:-1]}) == 1
    assert texts(answer) == texts(await send(engine, body=body))


@pytest.mark.also_with_workers
async def test_a_fault_in_the_prompt_is_found_before_the_stream_is_opened(start_full_gate):
    gate, engine, _ = await start_full_gate(timeouts={"keep_alive_s": 0.2})
    valid = begin(gate, body=hog(prompt=ids(9)))
    await eventually(lambda: any(map(is_dry_run, engine.requests)))
    body = hog(prompt=[*ids(8), 10**8])
    answer, direct = await send(gate, body=body), await send(engine, body=body)
    assert (answer.status, answer.body) == (400, direct.body)
    valid.cancel()


async def test_a_request_that_the_scheduler_will_not_promise_gets_a_real_status(start_full_gate):
    gate, _, _ = await start_full_gate(timeouts=QUICK)
    gate.driver.promise = lambda request: bool(gate.driver.refuse_unsent())
    answer = await send(gate, body=hog())
    assert (answer.status, answer.code, gate.records[0].ending) == (503, "shutting_down", "refused")


async def test_an_opened_stream_that_a_shutdown_ends_gets_an_event_and_has_failed(start_full_gate):
    gate, _, _ = await start_full_gate(timeouts=QUICK)
    async with listening(gate, COMPLETIONS, hog()) as answer:
        gate.driver.refuse_unsent(even_committed=True)
    assert answer.events[-2]["error"]["code"] == gate.records[0].failure_code == "shutting_down"
    assert gate.records[0].ending == "failed"


async def test_an_engines_error_after_the_opening_comes_in_its_own_words(start_full_gate):
    gate, engine, running = await start_full_gate(timeouts=QUICK)
    async with listening(gate, COMPLETIONS, hog()) as answer:
        engine.faults.status = 400
        running.cancel()
    assert answer.events[-2]["error"]["message"] == "The engine was told to fail."
    assert gate.records[-1].ending == "invalid"


async def test_an_opened_stream_that_a_full_engine_turns_away_is_promised(engine, start_gate, streams):
    gate = await start_gate(engine)
    engine.pause()
    async with aiohttp.ClientSession() as session, session.post(gate.url + CHAT, json=STREAMS[CHAT]) as reply:
        (request,) = gate.driver.senders
        streams[-1].fail(EngineFull())
        await eventually(lambda: request.attempts)
        assert request.is_promised
        engine.resume()
        assert b"error" not in await reply.read()


async def test_an_opened_stream_keeps_its_promise_when_it_is_priced_afresh(start_full_gate):
    gate, engine, running = await start_full_gate(timeouts=QUICK)
    async with listening(gate, CHAT, STREAMS[CHAT]) as answer:
        before = set(gate.driver.senders)
        gate.driver.promise = lambda request: bool(gate.driver.refuse_unsent())
        gate.driver.refuse_other_models(lambda _: False)
        await eventually(lambda: set(gate.driver.senders) - before)
        assert all(request.is_promised for request in set(gate.driver.senders) - before)
        running.cancel()
        engine.resume()
    assert b"error" not in answer.body


async def test_a_queued_stream_gets_the_interval_of_its_engines_comments(
    start_full_gate, streams, monkeypatch
):
    monkeypatch.setattr("kvgate.backends.backend._MIN_KEEP_ALIVE_S", 0.02)
    gate, engine, running = await start_full_gate(timeouts={"keep_alive_s": 3600})
    (backend,) = gate.fleet.backends.values()
    await eventually(lambda: streams)
    for _ in range(2):
        streams[-1].sink(COMMENT, monotonic())
    async with listening(gate, CHAT, STREAMS[CHAT]):
        assert queued(gate) == 1
        running.cancel()
        engine.resume()
    backend.health.restarts += 1
    assert backend.view().keep_alive_s == math.inf


def test_an_engines_comment_is_timed_from_whatever_came_before_it():
    silences, progress = [], Progress(Dialect.OPENAI, lambda _: None)
    progress.time_keep_alives(100, silences.append)
    token = b'data: {"choices":[{"delta":{"content":"a"}}]}\n\n'
    for now_s, events in [(105, COMMENT), (107, token), (112, COMMENT), (117, COMMENT), (127, COMMENT * 2)]:
        progress.note(events, now_s)
    assert silences == [5, 5, 5]


async def test_a_client_that_leaves_an_opened_stream_frees_its_place(start_full_gate, keep_alives):
    gate, engine, running = await start_full_gate(timeouts=QUICK)
    waiting = begin(gate, "/v1/messages", STREAMS["/v1/messages"])
    await keep_alives.until_sent(streams=2)
    waiting.cancel()
    running.cancel()
    await eventually(lambda: len(gate.records) == 2)
    engine.resume()
    await until_empty(gate, engine)


async def test_a_page_may_read_an_opened_stream_if_it_may_read_the_engines(start_full_gate):
    gate, _, _ = await start_full_gate(timeouts=QUICK)
    gate.workers[0]._handler._origins._grants["https://app.example"] = {"Access-Control-Allow-Origin": "*"}
    async with listening(gate, COMPLETIONS, hog(), headers={"Origin": "https://app.example"}) as answer:
        gate.driver.refuse_unsent(even_committed=True)
    assert answer.headers["Access-Control-Allow-Origin"] == "*"


def test_a_sequel_renames_no_generated_text():
    first = b'data: {"id":"b","created":22,"choices":[{"delta":{"content":"\\"id\\":\\"b\\""}}]}\n\n'
    edited = Sequel(b'data: {"id":"a","created":11,', first)(first)
    assert edited == first.replace(b'{"id":"b","created":22', b'{"id":"a","created":11')


@pytest.mark.also_with_workers
async def test_an_opened_stream_outlasts_a_drain(start_full_gate):
    gate, engine, running = await start_full_gate(timeouts=QUICK)
    async with listening(gate, CHAT, STREAMS[CHAT]) as answer:
        gate.driver.refuse_unsent()
        running.cancel()
        engine.resume()
    assert b"error" not in answer.body
