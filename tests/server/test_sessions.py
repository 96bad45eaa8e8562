"""Sessions are recognised in each dialect, over HTTP, and the log says so."""

import json

import aiohttp
import pytest

from tests.support.gate import running_gate

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
CHAT = ("/v1/chat/completions", "messages", "max_tokens")


async def converse(gate, route, first_content, turns=6, **fields):
    path, history_key, limit_key = route
    history = [{"role": "user", "content": first_content}]
    for turn in range(turns):
        history += [{"role": "assistant", "content": "ok"}, {"role": "user", "content": f" step{turn}" * 200}]
        body = {"model": "simulated", history_key: history, limit_key: 16, "stream": True, **fields}
        async with aiohttp.request("POST", gate.url + path, json=body) as reply:
            assert reply.status == 200, await reply.text()
            await reply.read()


def lines_of(log):
    return [json.loads(line) for line in log.read_text().splitlines()]


@pytest.mark.parametrize(
    ("route", "first_content"),
    [
        (CHAT, "Fix the build"),
        (CHAT, [{"type": "text", "text": "Fix this page"}, IMAGE]),
        (("/v1/messages", "messages", "max_tokens"), "Fix the build"),
        (("/v1/responses", "input", "max_output_tokens"), "Fix the build"),
    ],
    ids=["chat", "image", "messages", "responses"],
)
async def test_a_conversations_turns_are_one_session(engine, tmp_path, route, first_content):
    log = tmp_path / "requests.jsonl"
    async with running_gate(engine, log={"file": str(log)}) as gate:
        await converse(gate, route, first_content)
    assert len({line["session"] for line in lines_of(log)[-3:]}) == 1


async def test_the_same_history_under_another_cache_salt_is_another_session(engine, tmp_path):
    log = tmp_path / "requests.jsonl"
    async with running_gate(engine, log={"file": str(log)}) as gate:
        for salt in ("one", "two", "one"):
            # So long that it is counted before it starts, or the reply might beat the count.
            await converse(gate, CHAT, " word" * 6000, turns=1, cache_salt=salt)
    first, other, again = (line["session"] for line in lines_of(log))
    assert first == again != other
