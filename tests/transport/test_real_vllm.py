import asyncio
import json

import pytest

from kvgate.protocol.dialect import Dialect
from kvgate.routes.usage import find_counts
from kvgate.transport.upstream import Upstream
from tests.support.vllm import MODEL

pytestmark = pytest.mark.vllm

MESSAGES = [{"role": "user", "content": "Hello"}]


@pytest.fixture
async def upstream(vllm_url):
    upstream = Upstream(vllm_url)
    yield upstream
    upstream.close()


@pytest.mark.parametrize(
    ("path", "dialect", "body"),
    [
        (
            "/v1/chat/completions",
            Dialect.OPENAI,
            {"messages": MESSAGES, "max_tokens": 8, "stream_options": {"include_usage": True}},
        ),
        ("/v1/responses", Dialect.RESPONSES, {"input": "Hello", "max_output_tokens": 8}),
        ("/v1/messages", Dialect.ANTHROPIC, {"messages": MESSAGES, "max_tokens": 8}),
    ],
)
async def test_each_dialect_has_a_first_token_and_usage_in_its_tail(client, proxy, path, dialect, body):
    proxy.dialect = dialect
    response = await client.post(path, json={"model": MODEL, "stream": True, **body})
    stream = await response.read()
    assert (proxy.first_tokens, dialect.has_ended(proxy.relay.tail)) == (1, True)
    assert proxy.progress.counter[0] > 0
    assert find_counts(proxy.relay.tail).usage == find_counts(stream).usage


async def test_requests_spaced_at_the_engines_keep_alive_all_succeed(vllm_url):
    async def twice(gap_s):
        upstream = Upstream(vllm_url)
        for wait_s in (0, gap_s):
            await asyncio.sleep(wait_s)
            with await upstream.send("GET", "/version", {}) as reply:
                assert "version" in json.loads(await reply.read())
        upstream.close()

    await asyncio.gather(*(twice(4.99 + step / 1000) for step in range(20)))
