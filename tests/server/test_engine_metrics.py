"""What a sidecar shows a router."""

import msgspec
import pytest

from kvgate.backends.exposition import Exposition
from kvgate.coordinator.engine_metrics import corrected
from kvgate_policies import tuning
from tests.server.client import CHAT, begin, get, hog, queued, send
from tests.support.gate import eventually, gate_config

SIDECAR = {"engine_metrics": True}
WAITING, USAGE = "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc"


async def gauge(server, name):
    (sample,) = Exposition((await get(server, "/metrics")).body).samples(name)
    return sample.value


async def test_it_is_closed_unless_asked_for(gate):
    assert (await get(gate, "/metrics")).code == "route_closed"


async def test_an_idle_pair_shows_the_engines_own_page(start_gate, engine):
    gate = await start_gate(engine, server=SIDECAR)
    assert (await get(gate, "/metrics")).body == (await get(engine, "/metrics")).body
    await engine.stop()
    assert (await get(gate, "/metrics")).status == 503


async def test_requests_held_in_the_gate_count_as_waiting(start_full_gate):
    gate, engine, _ = await start_full_gate(server=SIDECAR)
    waiters = [begin(gate, body=hog()) for _ in range(3)]
    await eventually(lambda: queued(gate) == 3)
    assert (await gauge(engine, WAITING), await gauge(gate, WAITING)) == (0, 3)
    for waiter in waiters:
        waiter.cancel()


async def test_room_kept_for_a_session_counts_as_used(start_gate, start_engine, monkeypatch):
    monkeypatch.setattr(tuning, "PAUSE_MARGIN", 1e6)  # so that it stays resident until it has been read
    engine = await start_engine(speed=20)
    gate = await start_gate(engine, server=SIDECAR)
    history = [{"role": "user", "content": " word" * 10_000}]
    for _ in range(8):
        history += [{"role": "assistant", "content": "ok"}, {"role": "user", "content": " more" * 100}]
        assert (await send(gate, CHAT, {"messages": history, "max_tokens": 2, "stream": True})).status == 200
    assert await gauge(gate, USAGE) == pytest.approx(10_900 / engine.card.pool_tokens, abs=0.02)
    assert await gauge(engine, USAGE) == 0


def test_ranks_share_the_queue_and_nothing_else_is_touched():
    page = """vllm:num_requests_waiting{engine="0",model_name="a} 7"} %s
vllm:num_requests_waiting{engine="1",model_name="a} 7"} %s
vllm:num_requests_waiting_by_reason{engine="0",reason="capacity"} 1.0
# HELP vllm:kv_cache_usage_perc 1 means 100 percent usage.
vllm:kv_cache_usage_perc{engine="0"} %s 1700000000
vllm:kv_cache_usage_perc{engine="1"} 0.9
vllm:gpu_cache_usage_perc NaN
"""
    before, after = page % (1.0, 0.0, 1e-05), page % (4.0, 2.0, 1.0)
    assert corrected(before.encode(), 5, {0: 1.2, 1: 0.5}).decode() == after


def test_sglangs_repeated_lines_agree():
    page = """sglang:num_queue_reqs{priority="",tp_rank="0"} %s
sglang:num_queue_reqs{priority="",tp_rank="1"} %s
sglang:num_queue_reqs{priority="2",tp_rank="0"} 1.0
sglang:token_usage{tp_rank="0"} %s
"""
    assert corrected((page % (1.0, 1.0, 0.1)).encode(), 3, {0: 0.5}).decode() == page % (4.0, 4.0, 0.5)


@pytest.mark.parametrize("backends", [("http://a", "http://b"), ("dns+http://a",)])
def test_only_a_sidecar_can_look_like_its_engine(backends):
    with pytest.raises(msgspec.ValidationError, match="is for a sidecar"):
        gate_config(*backends, server=SIDECAR)
