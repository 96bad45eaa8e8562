import asyncio

import aiohttp
import pytest
from aiohttp import web

from kvgate_loadtest.agent import Agent, Turn
from kvgate_loadtest.call import Call, Result
from kvgate_loadtest.errors import LoadError
from kvgate_loadtest.live.client import AnswerLength, Completion, Endpoint
from kvgate_loadtest.live.probe import probe
from tests.loadtest.servers import LAST, ROLE, TOKEN, played, serving

KEEP_ALIVES = (
    'data: {"choices": [{"index": 0, "delta": {}, "finish_reason": null}]}\n\n'
    'data: {"choices": [{"delta": {"content": ""}}], "usage": null}\n\n'
    'data: {"choices": [{"text": ""}]}\n\n'
    'event: ping\ndata: {"type": "ping"}\n\n'
    'event: response.in_progress\ndata: {"type": "response.in_progress", "response": {}}\n\n'
)
SHUTDOWN = 'data: {"error": {"code": "shutting_down"}}\n\n'


async def check_lengths(url, answer_length):
    probed = await probe(Endpoint(url, answer_length=answer_length))
    async with aiohttp.ClientSession() as session:
        for call in Call(0, 100, 7), Call(0, 1500, 3, spans=(1, 2)), Call(0, 512, 1, (1,), streamed=False):
            completion = Completion(Result(call), lambda: 0.0)
            await completion.send(session, url, probed.endpoint.body(call, probed.prompts.messages(call, 0)))
            assert completion.result.answered
            assert completion.usage.prompt_tokens == call.prompt_tokens
            assert completion.result.received_tokens == call.answer_tokens


@pytest.mark.parametrize("answer_length", AnswerLength)
async def test_prompts_and_answers_have_the_stated_length(engine, answer_length):
    await check_lengths(engine.url, answer_length)


@pytest.mark.vllm
@pytest.mark.parametrize("answer_length", AnswerLength)
async def test_prompts_and_answers_have_the_stated_length_on_vllm(vllm_url, answer_length):
    await check_lengths(vllm_url, answer_length)


async def test_prompts_share_only_their_spans_and_nothing_across_runs(engine):
    calls = [Call(0, 600, 1, spans=(1,))] * 2 + [Call(0, 600, 1)]
    for _ in range(2):
        await played(calls, Endpoint(engine.url, engine.model, answer_length=AnswerLength.STOP_AFTER))
    texts = [request.json["messages"][0]["content"].split() for request in engine.requests]
    assert len({tuple(words[:512]) for words in texts}) == len({tuple(words[:16]) for words in texts}) == 4
    assert len({tuple(words) for words in texts}) == 6
    assert not any("max_tokens" in request.json for request in engine.requests)


@pytest.mark.parametrize("streamed", [True, False])
async def test_a_turn_repeats_the_real_answer_and_the_engine_has_it_cached(engine, streamed):
    endpoint = Endpoint(engine.url, engine.model, answer_length=AnswerLength.STOP_AFTER)
    run = await played(
        [Agent(0, [[Turn(0, 300, 200), Turn(0, 700, 1)]], trunk_tokens=100, streamed=streamed)], endpoint
    )
    first, second = (request.json["messages"] for request in engine.requests)
    assert [message["role"] for message in second] == ["system", "user", "assistant", "user"]
    assert (second[:2], second[2]["content"]) == (first, run.results.items[0].text)
    assert engine.process.ranks[0].engine.counters.cache_hit_tokens == 512


async def test_a_long_history_keeps_its_stated_length_through_cuts_and_forks(engine):
    turns = [Turn(0, 200 + 40 * n, 4) for n in range(30)]
    turns.append(Turn(0, 300, 4, kept_tokens=101, forks=[[Turn(0, 400, 4)]] * 2))
    run = await played([Agent(0, [turns])], Endpoint(engine.url, engine.model))
    assert run.sessions.turns == 33
    assert all(abs(r.counted_prompt_tokens - r.call.prompt_tokens) < 12 for r in run.results.items)
    opening, [cut] = engine.requests[0].json["messages"][0], engine.requests[30].json["messages"]
    assert cut["content"].split()[:101] == opening["content"].split()[:101]


async def test_a_turn_is_sent_again_after_a_refusal_or_a_timeout_but_not_a_bad_request(monkeypatch):
    monkeypatch.setattr("kvgate_loadtest.agent.RETRY_PAUSE_S", 0)
    statuses, bodies = iter([429, None, 200, 400]), []

    async def answer(request):
        bodies.append(await request.read())
        if (status := next(statuses)) is None:
            stream = web.StreamResponse()
            await stream.prepare(request)
            await stream.write(ROLE.encode())
            await asyncio.Event().wait()
        return web.Response(status=status, text=TOKEN + LAST, headers={"retry-after": "0"})

    async with serving(answer) as endpoint:
        run = await played([Agent(0, [[Turn(0, 10 * n, 2) for n in (1, 2, 3)]], timeout_s=1)], endpoint)
    sessions = run.sessions
    assert (sessions.refused_first, sessions.timeouts, sessions.turns, sessions.abandoned) == (1, 1, 1, 1)
    assert run.results.items[0].retry_after_s == 0
    assert bodies[0] == bodies[1] == bodies[2] != bodies[3]


async def test_every_request_is_sent_though_none_has_been_answered():
    everyone = asyncio.Barrier(150)

    async def answer(request):
        await everyone.wait()
        return web.Response(text=TOKEN + LAST)

    async with serving(answer) as endpoint:
        run = await played([Call(0, 10, 2)] * 150, endpoint)
    assert run.all.answered == 150


async def test_a_late_send_counts_in_latency_and_brings_a_warning(engine):
    run = await played([Call(-60, 10, 1)], Endpoint(engine.url, engine.model))
    assert run.all.first_token_s.items[0] > 60
    assert "fell behind" in run.warnings[0]


@pytest.mark.parametrize(
    ("status", "text", "tokens", "refusal", "error"),
    [
        (200, ROLE + ": keep-alive\n\n" + TOKEN + LAST, 2, None, None),
        (200, KEEP_ALIVES + ROLE + TOKEN + LAST, 2, None, None),
        (200, KEEP_ALIVES, 0, None, "the stream ended early"),
        (503, '{"error": {"code": "shutting_down"}}', 0, "shutting_down", None),
        (200, TOKEN + SHUTDOWN, 1, None, "shutting_down"),
        (200, KEEP_ALIVES + SHUTDOWN, 0, None, "shutting_down"),
        (200, ROLE + TOKEN, 1, None, "the stream ended early"),
        (200, ROLE + 'data: {"error": {"code": 503}}\n\n', 0, "HTTP 503", None),
        (200, TOKEN + 'data: {"error": {"code": 500}}\n\n', 1, None, "HTTP 500"),
        (200, "data: {broken\n\n", 0, None, "an unreadable reply"),
        (429, '{"error": {"code": "queue_full"}}', 0, "queue_full", None),
        (400, '{"error": {"code": "exceeds_kv_pool"}}', 0, "exceeds_kv_pool", None),
        (503, "<html>busy</html>", 0, "HTTP 503", None),
        (401, '{"error": "Unauthorized"}', 0, None, "HTTP 401"),
    ],
)
async def test_replies_are_told_apart(status, text, tokens, refusal, error):
    async def answer(request):
        return web.Response(status=status, text=text)

    async with serving(answer) as endpoint:
        [result] = (await played([Call(0, 10, 2)], endpoint)).results.items
    assert (result.received_tokens, result.refusal, result.error) == (tokens, refusal, error)


async def test_a_server_without_extensions_is_still_driven_and_the_limits_are_said():
    async def answer(request):
        if "ignore_eos" in await request.json():
            return web.json_response({"error": {"message": "unknown field"}}, status=400)
        return web.Response(text=TOKEN + LAST)

    async with serving(answer) as endpoint:
        probed = await probe(endpoint)
        with pytest.raises(LoadError, match="ignores stop_after"):
            await probe(Endpoint(endpoint.url, "any", answer_length=AnswerLength.STOP_AFTER))
    assert not probed.endpoint.ignore_eos
    for topic in "context limit", "ignore_eos", "no usage":
        assert topic in " ".join(probed.warnings)


async def test_a_missing_key_is_named(start_engine):
    engine = await start_engine(api_key="secret")
    with pytest.raises(LoadError, match="--api-key"):
        await probe(Endpoint(engine.url))
    assert (await probe(Endpoint(engine.url, api_key="secret"))).endpoint.model == engine.model
