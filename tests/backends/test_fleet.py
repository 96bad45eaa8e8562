import asyncio
import json
import logging
from dataclasses import replace

import pytest

from kvgate.backends import monitor
from kvgate.backends.backend import Fault
from kvgate.backends.roster import model_cards
from kvgate.backends.settings import BackendSettings, EngineOverrides, EngineSettings
from kvgate.backends.status import State
from kvgate_loadtest.engine.card import Card
from kvgate_policies.endpoint.info import EndpointId, EndpointMetrics
from kvgate_policies.request import Outcome, Priority
from tests.backends import servers
from tests.backends.traffic import page, request
from tests.support.gate import eventually


async def test_it_starts_before_the_backend_does(engine, watch):
    await engine.stop()
    watched = await watch(engine.url, wait=False)
    await watched.looks_until(lambda: "refused" in watched.status.reason)
    assert (watched.status.state, watched.fleet.ready) == (State.STARTING, False)
    await engine.start()
    await watched.until(lambda: watched.fleet.ready)
    assert watched.scheduler.opened[EndpointId(engine.url)].tokens == 780 * 64


async def test_a_restart_is_measured_again(engine, watch):
    watched = await watch(engine.url)
    await engine.stop()
    await watched.until(lambda: not watched.scheduler.opened)
    assert watched.fleet.serving("simulated") == [watched.backend]
    await engine.restart(Card(pool_tokens=64_000))
    await watched.until(lambda: watched.scheduler.opened)
    assert (watched.scheduler.opened[EndpointId(engine.url)].blocks, watched.status.restarts) == (999, 1)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"generated": 500}, {"generated": 3}),
        ({"extra": "process_start_time_seconds 100"}, {"extra": "process_start_time_seconds 200"}),
    ],
)
async def test_a_restart_between_two_scrapes_is_noticed(serve, watch, before, after):
    stub = await serve(servers.vllm(page(8000, ranks=2, **before)))
    watched = await watch(stub.url)
    stub.pages["/metrics"] = page(3000, **after)
    await watched.until(lambda: watched.status.restarts)
    assert {key.engine: pool.blocks for key, pool in watched.scheduler.opened.items()} == {0: 2999}


async def test_readings_reach_the_scheduler(start_engine, watch, occupy):
    engine = await start_engine(speed=5)
    watched = await watch(engine.url)
    await occupy(engine, watched)
    await watched.until(lambda: watched.scheduler.readings[-1][1].generated_tokens)
    reading = watched.scheduler.readings[-1][1]
    assert (reading.running, reading.usage > 0) == (1, True)


async def test_sglang_ranks_are_read_apart(serve, watch):
    stub = await serve(servers.sglang(ranks=2))
    watched = await watch(stub.url)
    stub.pages["/v1/loads"]["loads"][1] |= {"num_used_tokens": 20_000, "num_running_reqs": 3}
    await watched.until(
        lambda: watched.status.readings == {0: EndpointMetrics(0, 0, 0), 1: EndpointMetrics(0.5, 3, 0)}
    )
    assert len(stub.bodies("/server_info")) == 1


async def test_data_parallel_ranks_are_pools_that_can_be_pinned(start_engine, engine, watch):
    pair = await start_engine(ranks=2)
    watched = await watch(pair.url, engine.url)
    assert set(watched.scheduler.opened) == {
        EndpointId(pair.url, 0),
        EndpointId(pair.url, 1),
        EndpointId(engine.url),
    }
    paired, single = (watched.fleet.backends[each.url] for each in (pair, engine))
    assert paired.monitor.adapter.headers(paired.facts, 1, Priority.BATCH) == {
        "X-data-parallel-rank": "1",
        "X-Vllm-Priority": "2",
    }
    assert single.monitor.adapter.headers(single.facts, 0, Priority.STANDARD) == {"X-Vllm-Priority": "1"}


@pytest.mark.parametrize("fault", [{"metrics": "\x00garbage"}, {"metrics_status": 500}])
async def test_broken_metrics_never_stop_admission(engine, watch, fault):
    watched = await watch(engine.url)
    engine.faults = replace(engine.faults, **fault)
    await watched.looks_until(lambda: watched.status.scrape_problem)
    assert watched.scheduler.opened
    watched.backend.report(Fault.REFUSED)
    assert not watched.scheduler.opened
    await watched.until(lambda: watched.scheduler.opened)


async def test_forbidden_metrics_do_not_make_it_measure_without_end(serve, watch):
    stub = await serve(servers.vllm(403))
    await watch(stub.url, pool_tokens=64_000)
    await eventually(lambda: len(stub.bodies("/metrics")) > 12)
    assert len(stub.bodies("/version")) <= 2


async def test_an_idle_backend_is_read_less_often_than_a_busy_one(serve, watch, monkeypatch):
    monkeypatch.setattr(monitor, "SCRAPE_INTERVAL_S", 0.1)
    monkeypatch.setattr(monitor, "IDLE_INTERVAL_S", 60)
    at_work = page(3000, extra='vllm:num_requests_waiting{engine="0"} 1')
    idle, busy = [await serve(servers.vllm(each)) for each in (page(3000), at_work)]
    await watch(idle.url, busy.url)
    at_start = len(idle.bodies("/metrics"))
    await eventually(lambda: len(busy.bodies("/metrics")) > at_start + 5)
    assert len(idle.bodies("/metrics")) == at_start


async def test_a_crash_holds_back_its_killer_and_not_a_stream(engine, watch):
    watched = await watch(engine.url)
    killer, stream = request(4000, prompt_logprobs=0), request(9000, prompt_logprobs=0)
    stream.counter[0] = 50
    engine.crash()
    for each, fingerprint in (killer, "killer"), (stream, "stream"):
        watched.backend.sent(each, fingerprint)
        watched.backend.ended(each, Outcome.FAILED)
    watched.backend.report(Fault.ENGINE_ERROR)
    await watched.until(lambda: not watched.backend.up)
    await engine.restart()
    await watched.until(lambda: watched.backend.up)
    assert "prompt logprobs" in watched.fleet.held_back(killer, "killer").message
    assert watched.fleet.held_back(killer, "killer").retry_after_s > 800
    assert watched.fleet.quarantined() == 1


async def test_models_are_the_union(start_engine, watch):
    engines = [
        await start_engine(model="a", adapters=["a-sql"]),
        await start_engine(model="a"),
        await start_engine(model="b"),
    ]
    watched = await watch(*(engine.url for engine in engines))
    assert [card["id"] for card in model_cards(watched.fleet.configured)] == ["a", "a-sql", "b"]
    assert [backend.name for backend in watched.fleet.serving("a")] == [engines[0].url, engines[1].url]


async def test_an_adapter_loaded_later_is_found(serve, watch):
    stub = await serve(servers.vllm(page(3000)))
    watched = await watch(stub.url)
    stub.pages["/v1/models"]["data"].append({"id": "sql", "parent": servers.MODEL})
    await watched.fleet.refresh_models()
    assert "sql" in watched.scheduler.opened[EndpointId(stub.url)].models


async def test_a_reload_adds_changes_and_removes(start_engine, watch):
    old, kept, new = [await start_engine() for _ in range(3)]
    watched, last = await watch(old.url, kept.url), request()
    leaving = watched.fleet.backends[old.url]
    leaving.sent(last, "body")
    backends = [BackendSettings(kept.url, engine=EngineOverrides(max_num_seqs=7)), BackendSettings(new.url)]
    await watched.fleet.configure(backends, EngineSettings(max_num_seqs=9))
    opened = watched.scheduler.opened
    assert set(opened) == {EndpointId(kept.url)}
    await watched.until(lambda: [pool.max_num_seqs for pool in opened.values()] == [7, 9])
    assert watched.fleet.backends[old.url].status().state is State.REMOVED
    leaving.ended(last, Outcome.COMPLETED)
    await watched.until(lambda: old.url not in watched.fleet.backends)


async def test_a_backend_can_be_put_back_while_it_drains(engine, start_engine, watch):
    watched = await watch(engine.url)
    watched.backend.sent(request(), "body")
    await watched.fleet.configure([BackendSettings((await start_engine()).url)], EngineSettings())
    await watched.fleet.configure([BackendSettings(engine.url)], EngineSettings())
    await watched.until(lambda: set(watched.scheduler.opened) == {EndpointId(engine.url)})


async def test_a_reload_with_a_bad_ca_file_changes_nothing(engine, watch):
    watched = await watch(engine.url)
    with pytest.raises(ValueError, match="ca_file"):
        await watched.fleet.configure(
            [BackendSettings("https://127.0.0.1:1", ca_file="/absent")], EngineSettings()
        )
    assert (list(watched.fleet.backends), watched.backend.up) == ([engine.url], True)


async def test_keyed_vllm_serves_without_a_key_of_the_gates(start_engine, watch):
    engines = [await start_engine(api_key="right", adapters=[name]) for name in ("sql", "law")]
    watched = await watch(*(engine.url for engine in engines))
    assert (watched.backend.view().wants_key, watched.backend.facts.models) == (True, {"simulated"})
    assert watched.backend.facts.pools[0].max_model_len == 32_768
    assert not await watched.backend.accepts("Bearer wrong")
    assert await watched.backend.accepts("Bearer right")
    assert {card["id"] for card in model_cards(watched.fleet.configured)} == {"simulated", "sql"}
    assert not [seen for seen in engines[1].requests if "Authorization" in seen.headers]


async def test_measuring_again_does_not_repeat_a_notice(engine, watch, caplog):
    caplog.set_level("INFO")
    watched = await watch(engine.url, logit_rows=2048)
    other_model = EngineSettings(logit_rows=2048, model_config="/other")
    await watched.fleet.configure([BackendSettings(engine.url)], other_model)
    await watched.looks_until(lambda: watched.backend.monitor.guard.engine.model_config)
    await watched.backend.monitor.refresh()
    assert caplog.text.count("headroom is unknown") == 1


async def test_a_model_name_cannot_forge_a_log_line(start_engine, watch, caplog):
    caplog.set_level(logging.INFO, "kvgate")
    await watch((await start_engine(adapters=["sql\nERROR forged"])).url)
    assert "serving simulated, sql\\nERROR forged\n" in caplog.text


async def test_keyed_sglang_is_measured_with_the_first_good_key(serve, watch):
    watched = await watch((await serve(servers.sglang("right"))).url, wait=False)
    await watched.until(lambda: watched.status.state is State.NEEDS_KEY)
    assert watched.fleet.ready
    assert await watched.backend.accepts("Bearer right")
    assert (watched.backend.up, watched.status.kind) == (True, "sglang")


@pytest.mark.parametrize("key", ["hunter2", "hunter2-but-wrong"])
async def test_the_key_is_never_shown(serve, watch, caplog, key):
    caplog.set_level(logging.DEBUG, "kvgate")
    stub = await serve(servers.sglang("hunter2"))
    settings = BackendSettings(stub.url, api_key=key)
    watched = await watch(settings, wait=False)
    await watched.until(lambda: watched.fleet.ready)
    assert watched.backend.up == (key == "hunter2")
    stub.pages["/server_info"] = json.dumps({"max_total_num_tokens": "hunter2"})
    watched.backend.report(Fault.REFUSED)
    await watched.backend.monitor.refresh()
    assert not watched.backend.up
    assert "hunter2" not in f"{caplog.text}{watched.status}{settings!r}{watched.backend.facts}"


async def test_closing_leaves_no_task(engine, watch):
    watched = await watch(engine.url)
    await watched.fleet.__aexit__()
    assert not [task for task in asyncio.all_tasks() if "kvgate/backends" in repr(task)]
