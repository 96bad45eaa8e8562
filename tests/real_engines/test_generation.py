"""The gate changes no greedy answer of real vLLM or real SGLang, whatever it does with the request."""

import asyncio
import re
from uuid import uuid4

import aiohttp
import pytest

from kvgate_policies.admission import pacing
from kvgate_policies.endpoint.state import Endpoint
from kvgate_policies.request import Wait
from tests.real_engines.answers import LONG, said, total
from tests.server.client import CHAT, COMPLETIONS, Answer, begin, queued, send, until_empty
from tests.support.gate import eventually
from tests.support.vllm import MODEL

pytestmark = pytest.mark.engines

GREEDY = {"model": MODEL, "temperature": 0, "max_tokens": 8}
ANIMALS = ["fox", "owl", "cat", "bear", "wolf", "hare", "crow", "seal", "mole", "swan", "toad", "deer"]


@pytest.fixture(scope="module", params=["sglang", "cpu_vllm"])
def url(request, serving):
    with serving(request.param) as url:
        yield url


def tale(animal, days, first_day=0):
    """Fourteen tokens a day, or so."""
    return " ".join(
        f"On day {day} the {animal} walked {day * 7 % 9} miles." for day in range(first_day, first_day + days)
    )


def asking(content):
    return GREEDY | {"messages": [{"role": "user", "content": content}]}


def uncached(body):
    """Under a salt of its own, so that the engine computes it all afresh."""
    return body | {"cache_salt": uuid4().hex}


def events_of(answer):
    return [each if each == "[DONE]" else each | {"id": None, "created": None} for each in answer.events]


def without_ids(body):
    return re.sub(rb"msg_\w+", b"", body)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_plain_answer(start_gate, url, stream):
    gate, body = await start_gate(url), asking("What is the capital of France?") | {"stream": stream}
    through = said(await send(gate, CHAT, uncached(body)))
    assert through == said(await send(url, CHAT, uncached(body)))
    assert "Paris" in through[0]


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
async def test_the_usage_that_the_gate_asks_for_does_not_show_in_a_stream(start_gate, url, path):
    gate = await start_gate(url)
    body = (asking("Hello") if path == CHAT else GREEDY | {"prompt": "Hello"}) | {
        "stream": True,
        "max_tokens": 4,
    }
    through, direct = await send(gate, path, uncached(body)), await send(url, path, uncached(body))
    assert events_of(through) == events_of(direct)
    assert "answer_tokens" not in gate.records[0].estimates


async def test_a_sliced_prompt(start_gate, url, monkeypatch):
    def next_chunk_end(candidate):
        cut = candidate.allocation.chunked_tokens // 128 * 128 + 129
        return (
            cut if candidate.request.cost.sliceable and cut < candidate.request.cost.prompt_tokens else None
        )

    monkeypatch.setattr(pacing, "next_chunk_end", next_chunk_end)
    gate, body = await start_gate(url), asking(tale("fox", 30) + " Who walked?")
    answer = await send(gate, CHAT, uncached(body))
    assert said(answer) == said(await send(url, CHAT, uncached(body)))
    record, usage = gate.records[0], answer.json["usage"]
    assert (record.cost.exact, record.cost.prompt_tokens) == (True, usage["prompt_tokens"])
    assert (usage["prompt_tokens_details"]["cached_tokens"], record.slices >= 2) == (0, True)


async def test_a_split_list(start_gate, url):
    gate = await start_gate(url, engine={"pool_tokens": 256})
    body = GREEDY | {"prompt": [tale(animal, 2) for animal in ANIMALS], "max_tokens": 4}
    whole = await send(url, COMPLETIONS, uncached(body))
    merged = await send(gate, COMPLETIONS, uncached(body), headers={"X-Request-Id": "one"})
    assert said(merged) == said(whole)
    assert merged.json["usage"]["total_tokens"] == whole.json["usage"]["total_tokens"]
    assert said(await send(gate, COMPLETIONS, uncached(body) | {"stream": True})) == said(whole)
    assert min(record.parts for record in gate.records) > 2


async def keep_diaries(server, animals, long_entry_days, *, pause_s):
    """Agents whose histories grow, once by a long entry. Gives each turn's body and answer, by request id."""
    salt, turns = uuid4().hex, {}

    async def converse(animal):
        history = [{"role": "system", "content": "You keep a diary of walks. " * 9}]
        for turn, days in enumerate([2, 2, 2, long_entry_days, 2, 2, 2, 2]):
            history = [*history, {"role": "user", "content": tale(animal, days, first_day=turn)}]
            body = GREEDY | {"messages": history, "max_tokens": 2, "cache_salt": salt}
            answer = await send(server, CHAT, body, headers={"X-Request-Id": f"{animal}{turn}"})
            turns[f"{animal}{turn}"] = body, answer
            history = [*history, {"role": "assistant", "content": said(answer)[0]}]
            await asyncio.sleep(pause_s)  # Its tool runs.

    await asyncio.gather(*map(converse, animals))
    return turns


def cached_tokens(answer):
    return (answer.json["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)


async def test_the_turns_of_sessions_that_were_paused(start_gate, url, monkeypatch):
    """Four histories outgrow the pool that the gate is told of, so they take it in turns."""
    # Where a busy CPU makes every step slow, histories this short would not be worth a wait.
    monkeypatch.setattr(Endpoint, "is_quick", lambda *_: False)
    gate = await start_gate(url, engine={"pool_tokens": 1024})
    turns = await keep_diaries(gate, ANIMALS[:4], 12, pause_s=0)
    paused = [record for record in gate.records if Wait.SESSION in record.waits_s]
    body, answer = turns[max(paused, key=lambda record: record.wait_s).request_id]
    assert cached_tokens(answer) > 0
    assert said(answer) == said(await send(url, CHAT, uncached(body)))
    await until_empty(gate)


@LONG
async def test_sessions_that_outgrow_the_real_pool_are_prefilled_less(start_gate, url):
    async def prefilled(server):
        turns = await keep_diaries(server, ANIMALS[:6], 22, pause_s=1)
        return sum(each.json["usage"]["prompt_tokens"] - cached_tokens(each) for _, each in turns.values())

    bare, through = await prefilled(url), await prefilled(await start_gate(url))
    print(f"Prefilled {bare} tokens bare, and {through} through the gate")
    assert through < 0.75 * bare


async def test_a_rejection_waits_for_nothing_and_costs_no_prefill(start_gate, url):
    gate = await start_gate(url, policy="strict")
    hog = begin(gate, body=GREEDY | {"prompt": "Hi", "max_tokens": 1900, "ignore_eos": True, "stream": True})
    await eventually(lambda: any(request.events for request in gate.driver.senders))
    counters = "sglang:prompt_tokens_total", "vllm:prompt_tokens_total"
    before = await total(url, *counters)
    story = [{"role": "user", "content": tale("owl", 60)}]
    for path, fields in [
        ("/v1/messages", {"messages": story, "max_tokens": 64_000}),
        ("/v1/messages", {"messages": story, "max_tokens": 64_000, "stream": True}),
        ("/v1/responses", {"input": story, "max_output_tokens": 64_000}),
        (CHAT, {"messages": story, "temperature": -1, "stream": True}),
        (COMPLETIONS, {"prompt": tale("owl", 60), "max_tokens": 64_000}),
    ]:
        body = {"model": MODEL} | fields
        answer, direct = await send(gate, path, body), await send(url, path, body)
        assert (answer.status, without_ids(answer.body)) == (direct.status, without_ids(direct.body))
        assert gate.records[-1].ending == "invalid"

    valid = begin(gate, CHAT, asking(tale("owl", 60)))
    await eventually(lambda: queued(gate) == 1)
    assert await total(url, *counters) == before
    assert not hog.done()
    valid.cancel()
    await eventually(lambda: queued(gate) == 0)
    hog.cancel()
    await until_empty(gate)


@pytest.mark.parametrize("url", ["sglang", pytest.param("cpu_vllm", marks=LONG)], indirect=True)
async def test_a_burst_of_long_answers_is_not_preempted(start_gate, url):
    """The end-of-text token is banned, so neither the engine nor the gate is told that they will be long."""
    body = GREEDY | {"max_tokens": 100, "logit_bias": {"0": -100, "2": -100}, "stream": True}
    counters = "sglang:num_retracted_requests_total", "vllm:num_preemptions_total"
    gate = await start_gate(url)

    async def burst(server):
        """In two waves, as SGLang keeps less room for answers that are under way than for new ones."""
        before, under_way = await total(url, *counters), asyncio.Event()

        async def story(number):
            if number >= 15:
                await under_way.wait()
            fields = uncached(body | {"prompt": f"Story {number}. Once upon a time"})
            async with aiohttp.request("POST", server + COMPLETIONS, json=fields) as reply:
                opening = await reply.content.readline()
                under_way.set()
                return said(Answer(reply.status, reply.headers, opening + await reply.content.read()))

        return await asyncio.gather(*map(story, range(30))), await total(url, *counters) - before

    (bare_texts, bare), (texts, through) = await burst(url), await burst(gate.url)
    print(f"Preempted {bare:g} times bare, and {through:g} times through the gate")
    assert bare > 0
    assert through <= bare / 10
    assert texts == bare_texts
    counted = await total(url, *counters)
    await eventually(lambda: gate.fleet.status()[0].readings[0].preemptions == counted)


async def test_a_message_is_priced_as_its_engine_builds_the_prompt(start_gate, url):
    """vLLM drops the billing line and joins system blocks as they are. SGLang keeps it, and adds newlines."""
    texts = "x-anthropic-billing-header: cc_version=2.1; cch=1a2b3;", "Be brief.", "Be kind."
    body = asking(tale("owl", 30)) | {"system": [{"type": "text", "text": text} for text in texts]}
    gate = await start_gate(url)
    assert (await send(gate, "/v1/messages", body)).status == 200
    (record,) = gate.records
    await eventually(lambda: record.cost.exact)
    assert record.cost.prompt_tokens == record.usage.prompt_tokens
