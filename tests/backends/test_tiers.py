"""Cache tiers below the GPU, and requests that wait for something other than room."""

from pathlib import Path

import pytest

from kvgate.backends.pulse import Pulse
from kvgate_policies.endpoint.info import EndpointId, EndpointMetrics
from tests.backends import servers

SCRAPES = Path(__file__).parents[3] / "shared/data/scrapes"
NATIVE = 'vllm:kv_offload_config_info{engine="%d",cpu_kv_cache_size_tokens="%s",tier="%s"} 1\n'
SIMPLE = 'vllm:simple_kv_offload_info{engine="0",backend="%s",capacity_blocks="3000"} 1\n'


def page(more="", ranks=(0,), **config):
    config = {"kv_cache_size_tokens": 16_000, "kv_offloading_size": None} | config
    return servers.vllm_page(ranks, **config) + more


def hits(**by_source):
    line = 'vllm:prompt_tokens_cached_by_source_total{engine="0",source="%s"} %d\n'
    return "".join(line % pair for pair in by_source.items())


@pytest.mark.skipif(not SCRAPES.exists(), reason="needs the shared scrapes")
@pytest.mark.parametrize(
    ("name", "size", "host_hits", "load_s"),
    [("vllm-0.35.0-host-tier", 839_936, 48_082_880, pytest.approx(38.467584)), ("vllm-0.35.0", *[None] * 3)],
)
async def test_real_pages(measure, name, size, host_hits, load_s):
    adapter, info = await measure(servers.vllm((SCRAPES / f"{name}.prom").read_text()))
    reading = (await adapter.read_load()).readings[0]
    assert (info.pools[0].host_tokens, reading.host_hit_tokens, reading.host_load_s) == (
        size,
        host_hits,
        load_s,
    )


@pytest.mark.skipif(not SCRAPES.exists(), reason="needs the shared scrapes")
async def test_a_real_page_gives_the_means_of_all_that_was_served(measure):
    adapter, _ = await measure(servers.vllm((SCRAPES / "vllm-0.35.0-host-tier.prom").read_text()))
    means = (await adapter.read_load()).readings[0].means
    assert means == pytest.approx((0.04687, 0.1032, 865.3, 10_137), rel=0.01)


@pytest.mark.parametrize(
    ("metrics", "sizes"),
    [
        (page(NATIVE % (0, 48_000, "") + NATIVE % (1, 50_000, ""), (0, 1)), [48_000, 50_000]),
        (page(NATIVE % (0, "None", "")), [None]),
        (page(NATIVE % (0, 48_000, "0:primary") + NATIVE % (0, "", "1:fs")), [None]),
        (page(SIMPLE % "cpu", (0, 1)), [48_000, None]),
        (page(SIMPLE % "cpu", kv_cache_size_tokens=8000), [24_000]),
        (page(SIMPLE % "disk"), [None]),
        (page(kv_offloading_size=8, kv_offloading_backend="lmcache"), [None]),
    ],
)
async def test_only_a_lowest_tier_in_host_memory_has_a_size(measure, metrics, sizes):
    _, info = await measure(servers.vllm(metrics))
    assert [pool.host_tokens for pool in info.pools.values()] == sizes


@pytest.mark.parametrize(
    ("metrics", "host_hits"),
    [
        (page(hits(device=9, host=0, p2p=70)), None),
        (page('vllm:external_prefix_cache_hits_total{engine="0"} 70\n'), None),
        (page('vllm:external_prefix_cache_hits_total{engine="0"} 70\n', kv_offloading_size=8), 70),
        (page(hits(device=9, host=0), kv_offloading_size=8), 0),
        (page("# TYPE vllm:kv_offload_config_info gauge\n"), 0),
        (page("# TYPE vllm:simple_kv_offload_info gauge\n"), 0),
        (page(hits(device=9, host=1, disk=20, external_unspecified=300, p2p=4000)), 321),
    ],
)
async def test_hits_below_the_gpu_are_a_number_once_there_is_a_sign_of_a_tier(measure, metrics, host_hits):
    adapter, _ = await measure(servers.vllm(metrics))
    assert (await adapter.read_load()).readings[0].host_hit_tokens == host_hits


async def test_a_size_that_appears_with_the_first_step_reaches_the_scheduler(serve, watch):
    stub = await serve(servers.vllm(page()))
    watched = await watch(stub.url)
    stub.pages["/metrics"] = page(NATIVE % (0, 48_000, ""))
    await watched.until(lambda: watched.scheduler.opened[EndpointId(stub.url)].host_tokens == 48_000)
    assert watched.status.restarts == 0


async def test_deferred_requests_do_not_wait_for_room(measure):
    waiting = (
        'vllm:num_requests_waiting{engine="0"} 5\n'
        'vllm:num_requests_waiting_by_reason{engine="0",reason="capacity"} 2\n'
        'vllm:num_requests_waiting_by_reason{engine="0",reason="deferred"} 3\n'
    )
    adapter, _ = await measure(servers.vllm(page(waiting)))
    reading = (await adapter.read_load()).readings[0]
    assert (reading.waiting, reading.deferred) == (2, 3)


def test_deferred_requests_are_work_and_their_arrival_is_no_step():
    pulse = Pulse(0)
    for now_s, deferred in enumerate([1, 2]):
        pulse.fresh({0: EndpointMetrics(0, 0, 0, deferred=deferred)}, now_s, gate_has_work=False)
    assert pulse.still_s(9) == 9
    assert not pulse.fresh({0: EndpointMetrics(0, 0, 0, deferred=2)}, 9, gate_has_work=False)


def sglang_hits(device, host, storage):
    line = 'sglang:prefill_effective_tokens_total{dp_rank="0",tp_rank="%d",mode="%s_hit"} %d\n'
    modes = {"device": device, "host": host, "storage": storage}
    return "".join(line % (tp_rank, *pair) for tp_rank in (0, 1) for pair in modes.items())


@pytest.mark.parametrize(
    ("has_tier", "metrics", "expected"),
    [
        (False, sglang_hits(9, 0, 0), (9, None, None)),
        (True, sglang_hits(9, 0, 0), (9, 0, None)),
        (True, sglang_hits(9, 20, 300) + "sglang:load_back_duration_seconds_sum 1.5\n", (9, 320, 1.5)),
        (True, 404, (None, 0, None)),
    ],
)
async def test_sglangs_hits_by_tier(measure, has_tier, metrics, expected):
    stub = servers.sglang(enable_hierarchical_cache=has_tier)
    stub.pages["/metrics"] = metrics
    adapter, _ = await measure(stub)
    reading = (await adapter.read_load()).readings[0]
    assert (reading.cache_hit_tokens, reading.host_hit_tokens, reading.host_load_s) == expected
