"""Requests that kill an engine, sent through the real gate."""

import asyncio
import json
import time

import aiohttp
import pytest

from kvgate.backends.quarantine import HOLD_S
from kvgate_loadtest.engine.card import Card
from tests.server.client import generations
from tests.support.gate import eventually, running_gate
from tests.support.vllm import FRAGILE, MODEL, WINDOWED

TOLD = {
    "max_num_batched_tokens": 2048,
    "vocab_size": 152_064,
    "scratch_bytes": 1_700_000_000,
    "logit_rows": 2048,
    "logit_bytes": 6,
}
TURNED_DOWN = {(429, "suspected_of_crash"), (400, "exceeds_scratch_memory")}
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"


def spellings(tokens):
    """Ways to ask for the logprobs of a prompt of about this many tokens."""
    text, ids = " word" * tokens, [1000] * tokens
    messages = [{"role": "user", "content": text}]
    hidden = {
        "messages": [{"role": "user", "content": "Hi"}],
        "kv_transfer_params": {"prompt_token_ids": ids},
    }
    return {
        "zero alternatives": (COMPLETIONS, {"prompt": text, "prompt_logprobs": 0}),
        "a float": (COMPLETIONS, {"prompt": text, "prompt_logprobs": 1.0}),
        "echo": (COMPLETIONS, {"prompt": text, "echo": True, "logprobs": 0}),
        "echo with no answer": (COMPLETIONS, {"prompt": text, "echo": True, "logprobs": 1, "max_tokens": 0}),
        "echo, streamed": (COMPLETIONS, {"prompt": text, "echo": True, "logprobs": 1, "stream": True}),
        "echo in words": (COMPLETIONS, {"prompt": text, "echo": "yes", "logprobs": 1}),
        "echo as a number": (COMPLETIONS, {"prompt": text, "echo": 1, "logprobs": 1.0}),
        "token ids": (COMPLETIONS, {"prompt": ids, "prompt_logprobs": 0}),
        "inside a list": (COMPLETIONS, {"prompt": ["Hi there", text, "Bye now"], "prompt_logprobs": 0}),
        "ids inside a list": (COMPLETIONS, {"prompt": [[5, 6], ids], "echo": True, "logprobs": 0}),
        "chat": (CHAT, {"messages": messages, "prompt_logprobs": 0}),
        "chat echo": (CHAT, {"messages": messages, "echo": True}),
        "chat echo in words": (CHAT, {"messages": messages, "echo": "on"}),
        "chat with hidden ids": (CHAT, hidden | {"prompt_logprobs": 0}),
    }


def long_shots(tokens):
    """Other routes and forms. Whether the gate or the engine turns one down, the engine must live."""
    text = " word" * tokens
    messages, asks = [{"role": "user", "content": text}], {"prompt_logprobs": 0, "echo": True}
    return [
        (COMPLETIONS, {"prompt": text, "prompt_logprobs": "0"}),
        (COMPLETIONS, {"prompt": text, "prompt_logprobs": False}),
        (COMPLETIONS, {"prompt": text, "echo": "true", "logprobs": "1"}),
        (COMPLETIONS, {"prompt": text, "echo": True, "max_tokens": 0}),
        (COMPLETIONS, {"prompt": text, "prompt_logprobs": 0, "truncate_prompt_tokens": -1}),
        (CHAT, {"messages": messages, "echo": True, "stream": True}),
        (CHAT, {"messages": messages, "echo": True, "top_logprobs": None}),
        (f"{CHAT}/batch", {"messages": [messages], "echo": True}),
        (f"{CHAT}/batch", {"messages": [messages], "prompt_logprobs": 0}),
        ("/v1/messages", {"messages": messages} | asks),
        ("/v1/responses", {"input": text, "max_output_tokens": 2} | asks),
        ("/invocations", {"prompt": text} | asks),
        ("/inference/v1/generate", {"token_ids": [1000] * tokens, "sampling_params": asks}),
    ]


@pytest.fixture
async def post():
    async with aiohttp.ClientSession() as session:

        async def send(url, path, body, model="simulated"):
            async with session.post(url + path, json={"model": model, "max_tokens": 2} | body) as reply:
                return reply.status, await reply.text()

        yield send


def code(reply):
    status, text = reply
    return status, json.loads(text)["error"]["code"] if status >= 400 else None


async def test_a_told_gate_refuses_the_killer_and_splits_a_list(start_engine, post):
    engine = await start_engine(Card(vocab_size=152_064))
    async with running_gate(engine, engine=TOLD) as gate:
        killer = await post(gate.url, *spellings(4000)["zero alternatives"])
        assert code(killer) == (400, "exceeds_scratch_memory")
        status, text = await post(
            gate.url, COMPLETIONS, {"prompt": [" word" * 1200] * 3, "prompt_logprobs": 0}
        )
        assert (status, len(json.loads(text)["choices"])) == (200, 3)
        assert [len(seen.json["prompt"]) for seen in generations(engine)] == [1, 1, 1]


@pytest.mark.parametrize("spelling", ["zero alternatives", "echo, streamed", "chat"])
async def test_an_engine_without_the_cap_of_its_release_dies_only_once(
    start_engine, post, quick_monitor, monkeypatch, spelling
):
    engines = [await start_engine(Card(vocab_size=152_064)) for _ in range(2)]
    killer = spellings(4000)[spelling]
    async with running_gate(*engines) as gate:
        await post(gate.url, *killer)
        assert code(await post(gate.url, *killer)) in TURNED_DOWN
        (dead,) = [engine for engine in engines if engine.process.dead]
        await eventually(lambda: not gate.fleet.backends[dead.url].up)
        await dead.restart()
        await eventually(lambda: gate.fleet.backends[dead.url].up)
        assert gate.fleet.quarantined() == 1
        for tokens in 4000, 3500, 2044, 500:
            assert code(await post(gate.url, *spellings(tokens)[spelling])) in TURNED_DOWN

        monkeypatch.setattr("kvgate.backends.fleet.monotonic", lambda: time.monotonic() + HOLD_S)
        await asyncio.gather(*(backend.monitor.refresh() for backend in gate.fleet.configured))
        assert code(await post(gate.url, *spellings(2044)[spelling])) == (400, "exceeds_scratch_memory")
        assert (await post(gate.url, *spellings(500)[spelling]))[0] == 200
        assert (await post(gate.url, COMPLETIONS, {"prompt": " word" * 4000}))[0] == 200


async def test_a_retry_that_queued_before_the_death_is_held_back_too(start_engine, post, quick_monitor):
    engine = await start_engine(Card(vocab_size=152_064))
    killer = COMPLETIONS, {"prompt": [1000] * 4000, "prompt_logprobs": 0, "max_tokens": 25_000}
    async with running_gate(engine, policy="strict") as gate:
        engine.pause()
        sends = [asyncio.create_task(post(gate.url, *killer)) for _ in range(2)]
        await eventually(lambda: gate.scheduler.report(0).longest_waiters and engine.waiting)
        engine.resume()
        await eventually(lambda: not gate.fleet.ready)
        await engine.restart()
        retry, first = sorted(map(code, await asyncio.gather(*sends)))
        assert (retry in TURNED_DOWN, first[0]) == (True, 500)
        assert not engine.process.dead


async def retry_in_a_loop(post, url, killer, replies):
    while True:
        replies.append(code(await post(url, *killer, MODEL)))
        await asyncio.sleep(0.2)


@pytest.mark.vllm
async def test_real_vllm_dies_once_at_most(spare_vllm, post):
    """One story, since each start of the server is slow."""
    server = await asyncio.to_thread(spare_vllm.running, **FRAGILE)

    async with running_gate(server, engine=TOLD) as gate:
        for name, killer in spellings(4000).items():
            assert code(await post(gate.url, *killer, MODEL)) == (400, "exceeds_scratch_memory"), name
        for shot in long_shots(4000):
            status, text = await post(gate.url, *shot, MODEL)
            assert status < 500, (shot[0], text)
            assert "InternalServerError" not in text
        for name, harmless in spellings(1200).items():
            status, text = await post(gate.url, *harmless, MODEL)
            # More than the echoed prompt came back, so this spelling really is one.
            assert (status, len(text) > 20 * 1200) == (200, True), (name, text[:300])
        assert gate.fleet.status()[0].restarts == 0

    async with running_gate(server) as gate:
        (backend,), replies = gate.fleet.backends.values(), []
        killer = spellings(4000)["zero alternatives"]
        bystander = COMPLETIONS, {"prompt": "Hi", "max_tokens": 5000, "ignore_eos": True}
        standing_by = asyncio.create_task(post(gate.url, *bystander, MODEL))
        await eventually(lambda: backend.in_flight)
        retries = asyncio.create_task(retry_in_a_loop(post, gate.url, killer, replies))
        try:
            assert (await standing_by)[0] >= 500
            await eventually(lambda: not backend.up)
            assert "CUDA out of memory" in server.log_path.read_text()
            await asyncio.to_thread(server.restart, **WINDOWED)
            await eventually(lambda: backend.up)
            since_recovery = len(replies)
            await eventually(lambda: len(replies) > since_recovery + 25, timeout_s=120)
        finally:
            retries.cancel()
        assert set(replies[1:]) <= TURNED_DOWN
        assert (await post(gate.url, COMPLETIONS, {"prompt": "Hi"}, MODEL))[0] == 200
        assert code(await post(gate.url, *spellings(3000)["echo"], MODEL)) in TURNED_DOWN
        assert (backend.status().restarts, backend.facts.pools[0].full_context_blocks > 512) == (1, True)
