"""When a backend counts as hung or failing, and when it does not."""

import asyncio
from time import monotonic

import pytest

from kvgate.backends import monitor
from kvgate.backends.backend import Fault
from kvgate.backends.status import State
from tests.backends import servers
from tests.backends.traffic import page, request

HANG_S = 0.3


def probes(engine):
    return sum(seen.path == "/v1/completions" and seen.json["max_tokens"] == 1 for seen in engine.requests)


async def test_stale_metrics_are_neither_believed_nor_a_hang(start_engine, watch, occupy):
    engine = await start_engine(speed=5)
    watched = await watch(engine.url, hang_s=1)
    await occupy(engine, watched)
    engine.freeze_metrics()
    await engine.until(lambda: probes(engine) == 1)
    await watched.looks_until(lambda: watched.status.scrape_age_s > 0.1)
    believed = len(watched.scheduler.readings)
    await watched.backend.monitor.refresh()
    assert (watched.backend.up, watched.hung, len(watched.scheduler.readings)) == (True, [], believed)


async def test_a_hang_is_noticed_and_recovered_from(start_engine, watch, occupy):
    engine = await start_engine(speed=5)
    watched = await watch(engine.url, hang_s=HANG_S)
    await occupy(engine, watched)
    engine.pause()
    await watched.until(lambda: watched.status.state is State.HUNG)
    await engine.until(lambda: probes(engine) >= 3)
    assert (watched.hung, watched.scheduler.opened) == ([watched.backend], {})
    engine.resume()
    await watched.until(lambda: watched.scheduler.opened)


async def test_an_engine_that_hung_while_idle_shows_no_work_of_its_own(engine, watch):
    watched = await watch(engine.url, hang_s=HANG_S)
    engine.pause()
    watched.backend.sent(request(), "body")
    await watched.until(lambda: watched.status.state is State.HUNG)


async def outlast_hang_s(watched, each_look=lambda: None):
    until_s = monotonic() + 2 * HANG_S
    await watched.looks_until(lambda: each_look() or monotonic() > until_s)


async def test_a_long_prefill_is_no_hang(engine, watch):
    watched = await watch(engine.url, hang_s=HANG_S)
    engine.pause()
    watched.backend.sent(request(30_000), "body")
    await outlast_hang_s(watched)
    assert (watched.backend.up, probes(engine)) == (True, 0)


async def test_streams_that_move_are_no_hang(engine, watch):
    watched, stream = await watch(engine.url, hang_s=HANG_S), request()
    engine.pause()
    watched.backend.sent(stream, "body")

    def relay_an_event():
        stream.counter[0] += 1

    await outlast_hang_s(watched, relay_an_event)
    assert watched.backend.up


async def test_an_unstreamed_answer_from_an_engine_without_readings_is_no_hang(serve, watch):
    stub = await serve(servers.tgi())
    stub.may_finish.clear()
    watched = await watch(stub.url, pool_tokens=8000, hang_s=HANG_S)
    watched.backend.sent(request(), "body")
    await outlast_hang_s(watched)
    assert (watched.backend.up, stub.bodies("/v1/completions")) == (True, [])


async def test_an_unstreamed_answer_on_a_draining_server_is_no_hang(engine, watch):
    watched = await watch(engine.url, hang_s=HANG_S)
    await engine.stop()
    watched.backend.sent(request(), "body")
    await outlast_hang_s(watched)
    assert (watched.status.state, watched.hung) == (State.DOWN, [])


async def test_a_report_is_checked_without_waiting_for_the_next_scrape(engine, watch, monkeypatch):
    monkeypatch.setattr(monitor, "SCRAPE_INTERVAL_S", 600)
    monkeypatch.setattr(monitor, "IDLE_INTERVAL_S", 600)
    watched = await watch(engine.url)
    engine.crash()
    watched.backend.report(Fault.BROKEN)
    await watched.until(lambda: not watched.scheduler.opened)
    assert watched.status.reason == "/health answered 503"


async def break_off(stub, body):
    raise asyncio.CancelledError


@pytest.mark.parametrize(
    ("failure", "fault", "reason"),
    [
        (503, Fault.UNAVAILABLE, "it answers requests with 503"),
        (500, Fault.ENGINE_ERROR, "it answers requests with 500"),
        (break_off, Fault.BROKEN, "it breaks off requests"),
    ],
)
async def test_a_backend_that_fails_every_request_is_left_until_it_serves(
    serve, watch, failure, fault, reason
):
    stub = await serve(servers.vllm(page(3000)))
    watched = await watch(stub.url)
    working, stub.pages["/v1/completions"] = stub.pages["/v1/completions"], failure
    for _ in range(3):
        watched.backend.report(fault)
    await watched.looks_until(lambda: len(stub.bodies("/v1/completions")) >= 3)
    assert not watched.backend.up
    assert watched.status.reason.startswith(reason)
    stub.pages["/v1/completions"] = working
    await watched.until(lambda: watched.backend.up)


@pytest.mark.parametrize("one_token", [200, 501])
async def test_a_clients_failures_do_not_take_out_a_backend_that_passes_the_test(serve, watch, one_token):
    stub = await serve(servers.vllm(page(3000)))
    watched, stub.pages["/v1/completions"] = await watch(stub.url), one_token
    for tests in range(1, 4):
        for _ in range(3):
            watched.backend.report(Fault.ENGINE_ERROR)
        await watched.backend.monitor.refresh()
        assert (watched.backend.up, len(stub.bodies("/v1/completions"))) == (True, tests)


async def test_an_engine_that_is_merely_full_stays_up(serve, watch):
    stub = await serve(servers.vllm(servers.vllm_page() + 'vllm:num_requests_waiting{engine="0"} 8\n'))
    watched, stub.pages["/v1/completions"] = await watch(stub.url), 503
    for _ in range(3):
        watched.backend.report(Fault.UNAVAILABLE)
    await watched.looks_until(lambda: stub.bodies("/v1/completions"))
    await watched.backend.monitor.refresh()
    assert (watched.backend.up, len(stub.bodies("/v1/completions"))) == (True, 1)
