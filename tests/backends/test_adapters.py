"""Where engines and their releases differ: ranks, caches, snapshots and what they can count."""

import json

import pytest

from kvgate.backends.adapter import Load, is_older
from kvgate_policies.endpoint.info import EndpointMetrics
from kvgate_policies.request import Priority
from tests.backends import servers
from tests.backends.servers import vllm_page
from tests.server.client import begin, ids, send
from tests.support.gate import eventually, running_gate

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}


async def test_a_later_node_is_sent_its_local_rank(measure):
    adapter, info = await measure(servers.vllm(vllm_page(ranks=(9, 10))))
    sent = [adapter.headers(info, rank, Priority.STANDARD)["X-data-parallel-rank"] for rank in (9, 10)]
    assert sent == ["0", "1"]


@pytest.mark.parametrize("ranks", [(0,), (0, 1)])
async def test_an_encoder_has_no_pool_to_fill(measure, ranks):
    _, info = await measure(servers.vllm(vllm_page(ranks, blocks=1), context_tokens=256))
    assert not info.has_kv_cache
    assert all(pool.tokens > 10_000 * 256 and not pool.prefix_caching for pool in info.pools.values())


@pytest.mark.parametrize(
    ("stub", "shares"),
    [
        (lambda: servers.vllm(vllm_page((0, 1)), "0.10.2"), False),
        (lambda: servers.vllm(vllm_page((0,)), "0.10.2"), True),
        (lambda: servers.vllm(vllm_page((0, 1)), "0.13.0"), True),
        (lambda: servers.sglang(ranks=2, version="0.5.9"), False),
        (lambda: servers.sglang(ranks=2), True),
    ],
)
async def test_a_prefix_is_shared_only_where_a_request_finds_its_cache(measure, stub, shares):
    _, info = await measure(stub())
    assert {pool.prefix_caching for pool in info.pools.values()} == {shares}


async def test_sglangs_requests_are_pinned_to_the_rank_that_was_booked(serve):
    stub = await serve(servers.sglang(ranks=2))
    async with running_gate(stub) as gate:
        await send(gate, "/v1/chat/completions", CHAT, headers={"X-Data-Parallel-Rank": "7"})
    assert stub.header("/v1/chat/completions", "x-data-parallel-rank") in (["0"], ["1"])


@pytest.mark.parametrize(
    ("metrics", "counts"),
    [
        (404, [None, None]),
        ("sglang:num_running_reqs 0\n", [0, 0]),
        ('sglang:num_retracted_requests_total{dp_rank="1"} 4\n', [0, 4]),
    ],
)
async def test_sglangs_retractions_are_its_preemptions(measure, metrics, counts):
    stub = servers.sglang(ranks=2)
    stub.pages["/metrics"] = metrics
    adapter, _ = await measure(stub)
    assert [each.preemptions for each in (await adapter.read_load()).readings.values()] == counts


@pytest.mark.parametrize(("started_s", "restarted"), [(1000.4, False), (999.7, False), (2001.0, True)])
async def test_another_http_worker_of_sglang_is_no_restart(measure, started_s, restarted):
    stub = servers.sglang()
    stub.pages["/v1/loads"]["timestamp"] = "1970-01-01T00:33:20+00:00"
    adapter, _ = await measure(stub)
    before = await adapter.read_load()
    stub.pages["/v1/loads"]["process_start_time"] = started_s
    assert (await adapter.read_load()).restarted_since(before) is restarted


def test_a_snapshot_that_was_not_renewed_is_told_from_an_equal_one_that_was():
    busy, idle = EndpointMetrics(0.5, 3, 0), EndpointMetrics(0, 0, 0)
    readings = {0: busy, 1: busy, 2: idle}
    before = Load(readings, taken_s={0: 10.0, 1: 10.0, 2: 10.0})
    assert before.repeats(None) == set()
    assert Load(readings, taken_s={0: 10.0, 1: 10.3, 2: 10.0}).repeats(before) == {0}


@pytest.mark.parametrize(("version", "status"), [("0.8.5.post1", 501), ("0.10.2", 200)])
async def test_a_count_that_would_leave_out_the_tools_is_not_asked_for(measure, version, status):
    stub = servers.vllm(vllm_page(), version)
    stub.pages["/tokenize"] = {"tokens": [1]}
    adapter, info = await measure(stub)
    assert (await adapter.tokenize(info, json.dumps(CHAT | {"tools": [{}]}).encode(), None)).status == status
    assert (await adapter.tokenize(info, json.dumps(CHAT).encode(), None)).status == 200


@pytest.mark.parametrize(("takes_chats", "calls"), [(False, 2), (True, 6)])
async def test_only_an_engine_that_counts_no_chat_is_left_alone(measure, takes_chats, calls):
    async def tokenize(stub, body):
        return {"tokens": [1]} if "prompt" in body or (takes_chats and body["messages"]) else 400

    stub = servers.sglang()
    stub.pages["/tokenize"] = tokenize
    adapter, info = await measure(stub)
    for _ in range(5):
        assert (await adapter.tokenize(info, b'{"messages":[]}', None)).status != 200
    assert len(stub.bodies("/tokenize")) == calls
    assert (await adapter.tokenize(info, b'{"prompt":"a"}', None)).status == 200


@pytest.mark.parametrize(
    ("version", "older"),
    [("0.9.2", True), ("0.10.0rc1", False), ("0.1.dev9+gabc", False), ("nightly", False), (None, False)],
)
def test_only_a_numbered_release_is_taken_for_an_old_one(version, older):
    assert is_older(version, (0, 10)) is older


@pytest.mark.parametrize(
    ("config", "blocks"),
    [
        pytest.param({"kv_cache_max_concurrency": 1000 / 465, "mamba_block_size": 576}, 465, id="qwen3-next"),
        pytest.param({"kv_cache_max_concurrency": 1000 / 457, "mamba_block_size": 576}, 457, id="one-state"),
        pytest.param({"mamba_block_size": 262_144}, 459, id="older-release"),
        pytest.param({"kv_cache_max_concurrency": 1000 / 460}, 460, id="small-window"),
        pytest.param({"kv_cache_max_concurrency": 1000 / 456, "mamba_block_size": None}, None, id="linear"),
    ],
)
async def test_a_little_state_beside_a_long_context_makes_a_hybrid(measure, config, blocks):
    _, info = await measure(servers.vllm(vllm_page(block_size=576, **config), context_tokens=262_144))
    assert info.pools[0].full_context_blocks == blocks


@pytest.mark.parametrize(
    ("tokens", "truncates", "is_free"), [(995, False, False), (996, False, True), (996, True, False)]
)
async def test_a_prompt_that_sglang_will_reject_takes_no_room(serve, tokens, truncates, is_free):
    stub = await serve(servers.sglang(max_req_len=1001, max_req_input_len=995, allow_auto_truncate=truncates))
    stub.may_finish.clear()
    async with running_gate(stub, pricing={"local_tokenizer": False}) as gate:
        sent = begin(gate, body={"prompt": ids(tokens), "max_tokens": 1})
        await eventually(lambda: stub.running)
        (request,) = gate.fleet.configured[0].in_flight
        assert request.cost.prompt_tokens == (1 if is_free else tokens)
        stub.may_finish.set()
        await sent
