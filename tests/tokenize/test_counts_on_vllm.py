"""The estimator's counts against what real vLLM says that it ran."""

import asyncio
import json
import uuid
from array import array

import pytest

from kvgate.routes.parsed import ParsedRequest
from kvgate.routes.responses import find_response_id
from kvgate.routes.table import find_route
from kvgate.routes.usage import TAIL_BYTES, find_counts
from kvgate.tokenize.cost_model import Model
from kvgate.tokenize.counter import AGREEMENTS_NEEDED
from kvgate.tokenize.estimator import Estimator
from kvgate.tokenize.settings import PricingSettings
from tests.support.vllm import MODEL
from tests.tokenize import shapes

pytestmark = pytest.mark.vllm

SMOL = Model(MODEL, MODEL, max_model_len=32768, hash_block_tokens=64)
CASES = [("stock", name) for name in shapes.SERVED] + [
    ("tools", name) for name in shapes.SERVED | shapes.NEEDS_TOOL_PARSER
]


class Server:
    def __init__(self, session, url):
        self.session, self.url, self.counts = session, url, 0

    async def post(self, path, body):
        async with self.session.post(self.url + path, data=body) as reply:
            return reply.status, await reply.read()

    async def tokenize(self, body):
        self.counts += 1
        return await self.post("/tokenize", body)

    async def cost(self, estimator, path, body):
        request = await estimator.read(find_route("POST", path), body)
        return request, await estimator.count(request, SMOL, self.tokenize)


def encoded(fields):
    return json.dumps({"model": MODEL} | fields).encode()


@pytest.fixture(scope="module")
def local_estimators(tools_tokenizer_folder):
    estimators = {
        "stock": Estimator(PricingSettings()),
        "tools": Estimator(PricingSettings(tokenizer=tools_tokenizer_folder)),
    }
    for estimator in estimators.values():
        estimator.prepare(SMOL).finished.wait()
    yield estimators
    for estimator in estimators.values():
        estimator.close()


@pytest.mark.parametrize(("template", "name"), CASES)
async def test_count_equals_usage(
    template, name, session, vllm_url, tools_vllm_url, make_estimator, local_estimators
):
    server = Server(session, vllm_url if template == "stock" else tools_vllm_url)
    path, fields = (shapes.SERVED | shapes.NEEDS_TOOL_PARSER)[name]
    route, body = find_route("POST", path), encoded(fields)
    # A stream has usage only if asked for it.
    asking = fields | shapes.WITH_USAGE if fields.get("stream") is True and path == shapes.CHAT else fields
    status, reply = await server.post(path, encoded(asking))
    assert status == 200, reply
    if fields.get("stream") is True:
        assert route.dialect.first_token_mark in reply
        assert route.dialect.has_ended(reply[-TAIL_BYTES:])
    usage = find_counts(reply).usage

    remote = make_estimator(local_tokenizer=False)
    bound = remote.estimate(await remote.read(route, body), SMOL)
    assert bound.prompt_tokens >= usage.prompt_tokens
    _, by_backend = await server.cost(remote, path, body)
    assert (by_backend.exact, by_backend.prompt_tokens) == (True, usage.prompt_tokens)
    assert usage.answer_tokens <= by_backend.sequences * by_backend.max_tokens

    for _ in range(AGREEMENTS_NEEDED + 1):
        await server.cost(local_estimators[template], path, body)
    server.counts = 0
    _, by_local = await server.cost(local_estimators[template], path, body)
    assert by_local == by_backend
    assert server.counts == ("far too long" in name)


@pytest.mark.parametrize(
    "name", [name for name in shapes.REJECTED if "over the" in name and "limit over" not in name]
)
async def test_a_prompt_that_vllm_rejects_costs_nothing(name, session, vllm_url, local_estimators):
    server = Server(session, vllm_url)
    path, fields = shapes.REJECTED[name]
    request, cost = await server.cost(local_estimators["stock"], path, encoded(fields))
    assert request.will_be_rejected
    assert cost.longest_prompt_tokens > SMOL.max_model_len
    assert (await server.post(path, encoded(fields)))[0] == 400


async def test_the_stock_template_is_not_trusted_for_a_server_with_another(
    session, tools_vllm_url, make_estimator
):
    server, estimator = Server(session, tools_vllm_url), make_estimator()
    await asyncio.to_thread(estimator.prepare(SMOL).finished.wait)
    path, fields = shapes.SERVED["chat"]
    usage = find_counts((await server.post(path, encoded(fields)))[1]).usage
    for _ in range(2 * AGREEMENTS_NEEDED):
        _, cost = await server.cost(estimator, path, encoded(fields))
        assert cost.prompt_tokens == usage.prompt_tokens
    assert server.counts >= 2 * AGREEMENTS_NEEDED


@pytest.mark.parametrize(
    "shape", [shapes.chat, shapes.message, lambda *turns, **more: shapes.response(list(turns), **more)]
)
async def test_a_chunk_fills_the_cache_for_its_request(shape, session, tools_vllm_url, local_estimators):
    server = Server(session, tools_vllm_url)
    path, fields = shape(shapes.say("user", shapes.PROSE * 20), cache_salt=uuid.uuid4().hex)
    request, cost = await server.cost(local_estimators["tools"], path, encoded(fields))
    assert cost.sliceable
    assert (await server.post(shapes.COMPLETIONS, request.chunk_body(513)))[0] == 200
    assert find_counts((await server.post(path, encoded(fields)))[1]).cached_tokens == 512


async def test_a_probe_tells_its_hit_with_no_flag_set(session, vllm_url):
    server = Server(session, vllm_url)
    request = ParsedRequest(model=MODEL, cache_salt=uuid.uuid4().hex, token_ids=array("I", range(100, 3100)))
    assert (await server.post(shapes.COMPLETIONS, request.chunk_body(1025)))[0] == 200
    replies = [await server.post("/v1/responses", request.probe_body(tokens)) for tokens in (257, 2049, 2049)]
    counts = [find_counts(reply) for _, reply in replies]
    assert counts == [((257, 1), 256), ((2049, 1), 1024), ((2049, 1), 2048)]


async def test_stored_history_is_counted_from_the_earlier_usage(session, tools_vllm_url, local_estimators):
    server, estimator = Server(session, tools_vllm_url), local_estimators["tools"]
    path, fields = shapes.response(shapes.PROSE * 20)
    _, reply = await server.post(path, encoded(fields))
    estimator.note_history(find_response_id(reply), sum(find_counts(reply).usage))

    body = encoded(shapes.response("And?", previous_response_id=find_response_id(reply))[1])
    _, cost = await server.cost(estimator, path, body)
    usage = find_counts((await server.post(path, body))[1]).usage
    assert cost.prompt_tokens == pytest.approx(usage.prompt_tokens, abs=8)
