import ssl
from pathlib import Path

import pytest
import trustme
from hypothesis import given, settings
from hypothesis import strategies as st

from kvgate.backends.control import BackendError, Control, new_session
from kvgate.backends.discovery import adapter_for
from kvgate.backends.exposition import Exposition, MetricSample
from kvgate.backends.settings import BackendSettings, EngineKind, EngineSettings
from kvgate.backends.trust import Trust
from kvgate_loadtest.engine.card import Card
from kvgate_policies.admission.scratch import OLDER_VLLM_LOGITS, SGLANG_LOGITS, VLLM_LOGITS
from kvgate_policies.endpoint.info import CacheConfig, EndpointMetrics
from tests.backends import servers
from tests.support.vllm import MODEL, free_port

NAMES = frozenset({servers.MODEL})


async def discover(url, api_key=None, ca_file=None, engine=None):
    settings = BackendSettings(url, api_key, ca_file)
    async with new_session() as session:
        control = Control(session, settings.base_url, Trust.read(settings).context)
        control.authorization = settings.authorization
        return await (await adapter_for(control, engine or EngineSettings())).discover()


def recorded(name):
    path = Path(__file__).parents[3] / "shared/data/scrapes" / f"{name}.prom"
    if not path.exists():
        pytest.skip(f"the recorded scrape {name} is not on this machine")
    return path.read_text()


def cache_config(**labels):
    return "vllm:cache_config_info{" + ",".join(f'{k}="{v}"' for k, v in labels.items()) + "} 1.0\n"


@pytest.mark.parametrize(
    ("scrape", "version", "pool", "logits", "reading"),
    [
        (
            "vllm-0.35.0",
            "0.35.0",
            CacheConfig(NAMES, 780, 64, 32_768),
            VLLM_LOGITS,
            EndpointMetrics(0, 0, 0, 0, 10, 65, 0),
        ),
        (
            "vllm-v1-2025-11-qwen1.5-0.5b-idle",
            "0.11.0",
            CacheConfig(NAMES, 2451, 16, 32_768),
            OLDER_VLLM_LOGITS,
            EndpointMetrics(0, 0, 0, 0, 0, 0, 0),
        ),
    ],
)
async def test_recorded_vllm(serve, watch, scrape, version, pool, logits, reading):
    watched = await watch((await serve(servers.vllm(recorded(scrape), version))).url)
    info = watched.backend.facts
    assert (info.kind, info.version, info.pools, info.scratch.logits) == (
        "vllm",
        version,
        {0: pool},
        logits,
    )
    assert watched.status.readings == {0: reading}


@pytest.mark.parametrize(("scrape", "usage"), [("sglang-docs-2024-11", 0.01), ("sglang-docs-2025-06", 0)])
async def test_recorded_sglang_of_before_the_loads_route(serve, watch, scrape, usage):
    stub = servers.sglang()
    del stub.pages["/v1/loads"]
    stub.pages["/get_server_info"] = stub.pages.pop("/server_info")
    stub.pages |= {"/metrics": recorded(scrape), "/v1/models": servers.models("someone", 8192)}
    watched = await watch((await serve(stub)).url)
    assert (watched.status.kind, watched.status.readings) == ("sglang", {0: EndpointMetrics(usage, 0, 0)})


async def test_v0_has_older_names_and_no_null_block(serve, watch):
    page = cache_config(block_size=16, num_gpu_blocks=3000, enable_prefix_caching=False)
    page += 'vllm:gpu_cache_usage_perc{model_name="m"} 0.5\nvllm:num_requests_running{model_name="m"} 3.0\n'
    watched = await watch((await serve(servers.vllm(page, "0.6.3"))).url)
    assert watched.backend.facts.pools == {0: CacheConfig(NAMES, 3000, 16, 32_768, prefix_caching=False)}
    assert watched.status.readings == {0: EndpointMetrics(0.5, 3, 0)}


async def test_data_parallel_engines_divide_the_sum(start_engine):
    info = await discover((await start_engine(ranks=3)).url)
    assert {
        rank: (pool.blocks, pool.full_context_blocks) for rank, pool in info.pools.items()
    } == dict.fromkeys(range(3), (780, None))


async def test_a_hybrids_cost_comes_from_its_concurrency(start_engine):
    card = Card(window_tokens=1024, block_tokens=16)
    info = await discover((await start_engine(card)).url + "/v1/")
    assert info.pools[0].full_context_blocks == card.full_context_blocks > 32_768 / 16


@pytest.mark.parametrize(
    ("context_tokens", "concurrency", "cost"),
    [(1000, 1000 / 63, None), (32_768, 1000, 1), (32_768, "nan", None)],
)
async def test_only_a_cache_that_is_not_linear_has_a_cost(serve, context_tokens, concurrency, cost):
    page = cache_config(engine=0, block_size=16, num_gpu_blocks=1000, kv_cache_max_concurrency=concurrency)
    stub = await serve(servers.vllm(page, context_tokens=context_tokens))
    assert (await discover(stub.url)).pools[0].full_context_blocks == cost


@pytest.mark.parametrize(
    ("metrics", "why"),
    [
        (404, "/metrics answered 404"),
        ("python_info 1\n", "--disable-log-stats"),
        (cache_config(engine=0, block_size=16, num_gpu_blocks="None"), "no num_gpu_blocks"),
    ],
)
async def test_an_unreadable_pool_says_why_and_can_be_typed_in(serve, metrics, why):
    stub = await serve(servers.vllm(metrics))
    with pytest.raises(BackendError, match=rf"{why}.*engine\.pool_tokens"):
        await discover(stub.url)
    typed_in = EngineSettings(pool_tokens=64_000, max_num_seqs=8, max_num_batched_tokens=512)
    pool = (await discover(stub.url, engine=typed_in)).pools[0]
    assert (pool.tokens, pool.max_num_seqs, pool.max_num_batched_tokens) == (64_000, 8, 512)


async def test_sglang(serve):
    info = await discover((await serve(servers.sglang("secret", ranks=2))).url, "secret")
    pool = CacheConfig(NAMES, 40_000, 1, 32_767, max_num_seqs=48, max_num_batched_tokens=8192)
    assert info.pools == {0: pool, 1: pool}
    assert (info.scratch.logits, info.scratch.reserve_flag) == (SGLANG_LOGITS, "--mem-fraction-static")
    assert "secret" not in repr(info)


async def test_sglang_does_not_chunk_gathered_logits(serve):
    info = await discover((await serve(servers.sglang(ranks=2, attn_dp_size=2))).url)
    assert info.scratch.logits.rows == 2 * 8192


async def test_sglang_tells_when_prefill_is_not_chunked(serve):
    assert not (await discover((await serve(servers.sglang(chunked_prefill_size=-1))).url)).chunked_prefill


async def test_older_tgi_states_its_pool(serve):
    info = await discover((await serve(servers.tgi(max_batch_total_tokens=16_000))).url)
    assert (info.kind, info.pools) == (
        "generic",
        {0: CacheConfig(NAMES, 1000, 16, 4096, prefix_caching=False)},
    )


@pytest.mark.parametrize("make", [servers.tgi, servers.tensorrt_llm])
async def test_other_engines_need_a_typed_in_pool(serve, make):
    stub = await serve(make())
    with pytest.raises(BackendError, match=r"engine\.pool_tokens"):
        await discover(stub.url)
    info = await discover(stub.url, engine=EngineSettings(pool_tokens=32_000, context_tokens=8192))
    assert (info.pools[0].tokens, info.pools[0].max_model_len) == (32_000, 8192)


async def test_a_typed_in_context_is_never_below_the_engines_own(engine):
    info = await discover(engine.url, engine=EngineSettings(context_tokens=100))
    assert info.pools[0].max_model_len == engine.card.context_tokens


@pytest.mark.parametrize(
    ("path", "is_location"),
    [("simulated", False), ("my model/2", False), ("org/model", True), ("/models/a", True), ("./a", True)],
)
async def test_a_bare_name_is_no_place_to_look_for_files(serve, path, is_location):
    info = await discover((await serve(servers.sglang(model_path=path))).url)
    assert info.model_location == (path if is_location else None)


async def test_tensorrt_llms_records_are_left_for_their_readers(serve):
    stub = await serve(servers.tensorrt_llm())
    await discover(stub.url, engine=EngineSettings(pool_tokens=32_000))
    assert not stub.bodies("/metrics")


async def test_a_stated_kind_is_not_second_guessed(engine):
    info = await discover(engine.url, engine=EngineSettings(kind=EngineKind.GENERIC, pool_tokens=1600))
    assert info.kind == "generic"


@pytest.mark.parametrize(
    "page", ["<html>", "[" * 100_000, {"data": []}, {"data": [{"id": 3}]}, {"data": 1}, 302]
)
async def test_something_that_is_no_engine(serve, page):
    with pytest.raises(BackendError, match="/v1/models"):
        await discover((await serve(servers.Stub({"/v1/models": page}))).url)


async def test_nothing_there():
    with pytest.raises(BackendError, match="connection refused"):
        await discover(f"http://127.0.0.1:{free_port()}")


async def test_tls_is_verified_against_the_ca_file(start_engine, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    engine = await start_engine(ssl=context)
    assert (await discover(engine.url, ca_file=str(tmp_path / "ca.pem"))).kind == "vllm"
    with pytest.raises(BackendError, match=r"certificate was rejected.*ca_file"):
        await discover(engine.url)
    with pytest.raises(ValueError, match="not a readable PEM file"):
        await discover(engine.url, ca_file=str(tmp_path))


@pytest.mark.parametrize(
    "url",
    ["localhost:8000", "ftp://h", "http://", "http://h:x", "http://u:hunter2@h", "http://h?key=hunter2"],
)
def test_a_bad_url_is_refused_without_being_quoted(url):
    with pytest.raises(ValueError, match="must look like") as caught:
        BackendSettings(url)
    assert "hunter2" not in str(caught.value)


def test_samples_match_whole_names_and_survive_odd_labels():
    page = b'# HELP a x\na_b 9\na{m="q\\"} 5,z",n="2"} 1.5 1700000000\r\na NaN\na -1\na +Inf\na 2'
    assert Exposition(page).samples("gone", "a") == [
        MetricSample({"m": 'q"} 5,z', "n": "2"}, 1.5),
        MetricSample({}, 2),
    ]


@settings(max_examples=100, deadline=None)
@given(
    st.lists(st.sampled_from([b"a", b"\n", b"{", b"}", b'"', b"\\", b"=", b" ", b"1", b"e", b"\xff", b"-"]))
)
def test_any_page_gives_only_sane_samples(pieces):
    assert all(0 <= sample.value < 2**62 for sample in Exposition(b"a" + b"".join(pieces)).samples("a"))


@pytest.mark.vllm
async def test_real_vllm(vllm_url):
    info = await discover(vllm_url)
    assert info.pools == {0: CacheConfig(frozenset({MODEL}), 780, 64, 32_768)}
    assert (info.model_path, info.scratch.logits) == (MODEL, VLLM_LOGITS)
