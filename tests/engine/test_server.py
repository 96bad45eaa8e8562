import asyncio
import json
import sys

import aiohttp
import anthropic
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvgate_loadtest.engine.card import Card

HELLO = [{"role": "user", "content": "hello there"}]
ENDLESS = {"prompt": "go on", "max_tokens": 30_000, "ignore_eos": True, "stream": True}


@pytest.fixture
async def http():
    async with aiohttp.ClientSession() as session:
        yield session


async def post(http, engine, path, body, status=200, headers=None):
    async with http.post(engine.url + path, json=body, headers=headers) as reply:
        assert reply.status == status, await reply.text()
        return await reply.json()


async def scrape(http, engine, name):
    async with http.get(f"{engine.url}/metrics") as reply:
        families = text_string_to_metric_families(await reply.text())
    return [sample for family in families for sample in family.samples if sample.name == name]


async def status_of(http, url):
    async with http.get(url) as reply:
        return reply.status


async def test_the_sdks_get_one_answer_from_every_route_streamed_or_not(engine):
    extra = {"model": engine.model, "extra_body": {"vllm_xargs": {"stop_after": 6}}}
    async with openai.AsyncOpenAI(base_url=f"{engine.url}/v1", api_key="none") as client:
        whole = await client.chat.completions.create(messages=HELLO, **extra)
        chunks = await client.chat.completions.create(messages=HELLO, stream=True, **extra)
        texts = ["".join([chunk.choices[0].delta.content async for chunk in chunks])]
        async with client.responses.stream(input="hello there", **extra) as stream:
            texts.append((await stream.get_final_response()).output_text)
    async with (
        anthropic.AsyncAnthropic(base_url=engine.url, api_key="none") as client,
        client.messages.stream(messages=HELLO, max_tokens=50, **extra) as stream,
    ):
        texts.append(await stream.get_final_text())
    assert whole.usage.completion_tokens == 6
    assert len(whole.choices[0].message.content.split()) == 5
    assert texts == [whole.choices[0].message.content] * 3


async def test_an_answer_depends_on_the_whole_prompt_and_nothing_else(http, engine):
    text = " word" * 200
    ids = (await post(http, engine, "/tokenize", {"prompt": text}))["tokens"]
    body = {"prompt": [text, "first" + text, text + " last"], "max_tokens": 8, "ignore_eos": True, "n": 2}
    reply = await post(http, engine, "/v1/completions", body)
    by_ids = await post(http, engine, "/v1/completions", body | {"prompt": ids, "n": 1})
    assert len({choice["text"] for choice in reply["choices"]}) == 3
    assert by_ids["choices"][0]["text"] == reply["choices"][1]["text"]
    assert reply["usage"] == {"prompt_tokens": 602, "completion_tokens": 48, "total_tokens": 650}


@pytest.mark.parametrize("text", ["plain words, and 123", "日本語 🙂", "a" * 100, "\n\t  <|im_end|>"])
async def test_tokens_decode_to_their_text_and_never_outnumber_its_bytes(http, engine, text):
    ids = (await post(http, engine, "/tokenize", {"prompt": text}))["tokens"]
    assert 0 < len(ids) <= len(text.encode())
    assert await post(http, engine, "/detokenize", {"tokens": ids}) == {"prompt": text}


@pytest.mark.parametrize(
    ("change", "cached_tokens"), [({}, 128), ({"cache_salt": "s"}, 0), ({"model": "lora"}, 0)]
)
async def test_a_slice_warms_the_cache_for_the_same_model_and_salt(http, start_engine, change, cached_tokens):
    engine = await start_engine(cached_tokens=True, adapters=["lora"])
    chat = {"messages": [{"role": "user", "content": " word" * 300}], "max_tokens": 1}
    ids = (await post(http, engine, "/tokenize", chat))["tokens"]
    await post(http, engine, "/v1/completions", {"prompt": ids[:129], "max_tokens": 1})
    usage = (await post(http, engine, "/v1/chat/completions", chat | change))["usage"]
    assert (usage["prompt_tokens"], usage["prompt_tokens_details"]) == (
        len(ids),
        {"cached_tokens": cached_tokens},
    )


async def test_pooling_routes_only_prefill(http, engine):
    embedded = await post(http, engine, "/v1/embeddings", {"input": ["one", "two", "one"]})
    first, second, third = (item["embedding"] for item in embedded["data"])
    assert first == third != second
    scored = await post(http, engine, "/v1/score", {"text_1": "ask", "text_2": ["a", "b", "c"]})
    ranked = await post(
        http, engine, "/v1/rerank", {"query": "ask", "documents": ["a", "b", "c"], "top_n": 2}
    )
    best = sorted((item["score"] for item in scored["data"]), reverse=True)[:2]
    assert [result["relevance_score"] for result in ranked["results"]] == best
    assert (await scrape(http, engine, "vllm:generation_tokens_total"))[0].value == 0


async def test_a_stored_response_hides_its_history(http, start_engine):
    engine = await start_engine(store=True)
    first = await post(http, engine, "/v1/responses", {"input": " word" * 100, "max_output_tokens": 5})
    follow_up = {"input": "more", "previous_response_id": first["id"], "max_output_tokens": 5}
    assert (await post(http, engine, "/v1/responses", follow_up))["usage"]["input_tokens"] > 105
    await engine.restart()
    async with aiohttp.ClientSession() as fresh:
        await post(fresh, engine, "/v1/responses", follow_up, 404)


async def test_a_background_response_runs_until_cancelled(http, start_engine):
    engine = await start_engine(store=True)
    queued = await post(
        http, engine, "/v1/responses", {"input": "go", "background": True, "ignore_eos": True}
    )
    await engine.until(lambda: engine.running == 1)
    assert (await post(http, engine, f"/v1/responses/{queued['id']}/cancel", {}))["status"] == "cancelled"
    assert engine.running == 0


@pytest.mark.parametrize(
    "body",
    [
        {},
        [],
        {"prompt": ""},
        {"prompt": []},
        {"prompt": [1, "a"]},
        {"prompt": [None]},
        {"prompt": [-1]},
        {"prompt": "a", "n": 0},
        {"prompt": "a", "max_tokens": 0},
        {"prompt": "a", "max_tokens": "many"},
        {"prompt": [5] * 32_768},
    ],
)
async def test_a_bad_request_is_a_400(http, engine, body):
    assert (await post(http, engine, "/v1/completions", body, 400))["error"]["code"] == 400


async def test_the_key_guards_only_versioned_routes(http, start_engine):
    engine = await start_engine(api_key="k")
    await post(http, engine, "/v1/completions", {"prompt": "a"}, 401)
    await post(http, engine, "/v1/completions", {"prompt": "a"}, headers={"authorization": "Bearer k"})
    await post(http, engine, "/tokenize", {"prompt": "a"})
    assert [seen.path for seen in engine.requests] == ["/v1/completions", "/v1/completions", "/tokenize"]


@pytest.mark.parametrize("stream", [True, False])
async def test_hanging_up_aborts(http, engine, stream):
    async def ask():
        async with http.post(f"{engine.url}/v1/completions", json=ENDLESS | {"stream": stream}) as reply:
            await reply.read()

    client = asyncio.create_task(ask())
    await engine.until(lambda: engine.running == 1)
    engine.pause()
    client.cancel()
    await engine.until(lambda: engine.running == 0)
    assert engine.usage == 0


async def test_a_paused_engine_looks_healthy_and_moves_only_when_stepped(http, start_engine):
    engine = await start_engine(ranks=2)
    engine.pause()
    pinned = {"x-data-parallel-rank": "1"}
    async with http.post(f"{engine.url}/v1/completions", json=ENDLESS | {"n": 2}, headers=pinned):
        assert await status_of(http, f"{engine.url}/health") == 200
        assert (engine.running, engine.waiting) == (0, 2)
        await engine.step(3)
        assert [sample.value for sample in await scrape(http, engine, "vllm:generation_tokens_total")] == [
            0,
            6,
        ]
        engine.freeze_metrics()
        await engine.step()
        assert [sample.value for sample in await scrape(http, engine, "vllm:generation_tokens_total")] == [
            0,
            6,
        ]


async def test_one_request_for_prompt_logprobs_kills_everything(http, start_engine):
    engine = await start_engine(Card(vocab_size=152_064))
    await post(http, engine, "/v1/completions", {"prompt": [7] * 1500, "prompt_logprobs": 0, "max_tokens": 1})
    async with http.post(f"{engine.url}/v1/completions", json=ENDLESS) as bystander:
        await post(http, engine, "/v1/completions", {"prompt": [7] * 4000, "prompt_logprobs": 0}, 500)
        *_, error, done, _ = (await bystander.text()).split("\n\n")
    assert (json.loads(error.removeprefix("data: "))["error"]["code"], done) == (500, "data: [DONE]")
    assert await status_of(http, f"{engine.url}/health") == 503


async def test_echo_on_chat_asks_for_prompt_logprobs_too(http, start_engine):
    engine = await start_engine(Card(vocab_size=152_064))
    body = {"messages": [{"role": "user", "content": " word" * 4000}], "echo": True}
    await post(http, engine, "/v1/chat/completions", body, 500)


async def test_stopping_cuts_streams_and_a_restart_can_change_the_pool(http, engine):
    async with http.post(f"{engine.url}/v1/completions", json=ENDLESS) as reply:
        await engine.stop()
        with pytest.raises(aiohttp.ClientPayloadError):
            await reply.read()
    with pytest.raises(aiohttp.ClientConnectorError):
        await status_of(http, f"{engine.url}/health")
    await engine.restart(Card(pool_tokens=64_000))
    assert (await scrape(http, engine, "vllm:cache_config_info"))[0].labels["num_gpu_blocks"] == "1000"


async def test_its_own_queue_limit_and_an_injected_fault_answer_503(http, start_engine):
    engine = await start_engine(Card(max_queued_requests=2))
    await post(http, engine, "/v1/completions", {"prompt": "a", "n": 3}, 503)
    await post(http, engine, "/v1/completions", {"prompt": "a", "n": 2})
    engine.faults.status = 503
    await post(http, engine, "/v1/completions", {"prompt": "a"}, 503)
    assert await status_of(http, f"{engine.url}/health") == 200


async def test_it_runs_from_the_command_line(http):
    command = [sys.executable, "-m", "kvgate_loadtest.engine", "--port", "0", "--preset", "fast"]
    child = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    try:
        url = (await child.stdout.readline()).decode().strip()
        assert await status_of(http, f"{url}/v1/models") == 200
    finally:
        child.terminate()
    assert await child.wait() == 0
