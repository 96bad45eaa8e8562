import asyncio
import json
from collections import Counter

import aiohttp

from kvgate_loadtest.traces.columns import Layout
from kvgate_loadtest.traces.reader import read_timed
from tests.support.gate import running_gate

TRACE = {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01", "tracestate": "vendor=1", "baggage": "user=7"}


async def complete(gate, prompt, headers=None):
    body = {"model": "simulated", "prompt": prompt, "max_tokens": 20, "ignore_eos": True, "stream": True}
    async with aiohttp.request("POST", f"{gate.url}/v1/completions", json=body, headers=headers) as reply:
        assert reply.status == 200
        await reply.read()


async def test_the_log_replays_shared_prefixes_and_keeps_no_secret(engine, tmp_path):
    log = tmp_path / "requests.jsonl"
    async with running_gate(engine, log={"file": str(log)}) as gate:
        for ending in (" one", " two"):
            await complete(gate, " secret" * 1100 + ending * 600, {"Authorization": "Bearer secret"})
    assert "secret" not in log.read_text()
    one, two = read_timed(log, Layout(), Counter())
    assert one.prompt_tokens == two.prompt_tokens == 1700
    assert [a == b for a, b in zip(one.spans, two.spans, strict=True)] == [True, True, False]
    assert 20 <= one.answer_tokens <= 21  # with no usage in the reply, events stand in for tokens


async def test_trace_context_reaches_the_engine_and_the_log(engine, tmp_path):
    log = tmp_path / "requests.jsonl"
    async with running_gate(engine, log={"file": str(log)}) as gate:
        await complete(gate, "Hello", TRACE)
    (sent,) = (request for request in engine.requests if request.path == "/v1/completions")
    assert {name: sent.headers[name] for name in TRACE} == TRACE
    assert json.loads(log.read_text())["trace_id"] == "ab" * 16


async def test_another_gates_requests_show_as_unexplained(engine):
    async with running_gate(engine) as first:
        engine.pause()
        answer = asyncio.create_task(complete(first, " word" * 2000))
        await engine.until(lambda: engine.waiting == 1)
        await engine.step(2)
        async with (
            running_gate(engine) as second,
            aiohttp.request("GET", f"{second.admin_url}/status") as reply,
        ):
            (pool,) = (await reply.json())["backends"][0]["pools"]
        assert 2000 <= pool["unexplained_tokens"] < 2200
        engine.resume()
        await answer
