"""Backends and clients that misbehave. The gate must recover from each without a restart."""

import asyncio
import socket
from dataclasses import replace

import pytest

from kvgate.backends import pulse
from kvgate.backends.control import Control
from kvgate.worker import counting
from kvgate_loadtest.engine.card import Card
from tests.server.client import (
    CHAT,
    COMPLETIONS,
    SMALL_CARD,
    begin,
    chat,
    completion,
    generations,
    get,
    hog,
    ids,
    queued,
    raw,
    report,
    send,
    until_empty,
    wire,
)
from tests.support.gate import eventually


async def until_streaming(gate, engine):
    await engine.until(lambda: engine.waiting + engine.running)
    await engine.step(3)
    await eventually(lambda: any(request.events for request in gate.driver.senders))


async def test_the_gate_starts_before_its_backend(start_gate, engine):
    await engine.stop()
    gate = await start_gate(engine, wait=False)
    assert [(await get(gate, path)).status for path in ("/health", "/ready", "/v1/models")] == [200, 503, 503]
    answer = await send(gate)
    assert (answer.status, answer.code, "Retry-After" in answer.headers) == (503, "no_backend", True)

    await engine.restart()
    await gate.wait_ready()
    assert [(await get(gate, "/ready")).status, (await send(gate)).status] == [200, 200]


async def test_a_backend_never_reached_hides_no_404_and_is_found_once_it_starts(start_engine, start_gate):
    ready, late = await start_engine(model="ready"), await start_engine(model="late")
    await late.stop()
    gate = await start_gate(ready, late, wait=False)
    await gate.wait_ready()
    answer = await send(gate, body=completion(model="misspelt"))
    assert (answer.status, answer.code) == (404, "model_not_found")
    assert "has not been reached yet" in answer.json["error"]["message"]

    await late.restart()
    assert (await send(gate, body=completion(model="late"))).status == 200


@pytest.mark.also_with_workers
async def test_a_request_that_cannot_connect_moves_elsewhere(start_engine, start_gate):
    dead, alive = await start_engine(), await start_engine()
    gate = await start_gate(dead, alive)
    await dead.stop()
    answers = await asyncio.gather(*(send(gate, body=completion(prompt=ids(50, seed))) for seed in range(8)))
    assert [answer.status for answer in answers] == [200] * 8
    assert len(generations(alive)) == 8
    await until_empty(gate)


@pytest.mark.also_with_workers
async def test_requests_wait_for_a_backend_that_restarts_with_another_pool(gate, engine):
    await engine.stop()
    request = begin(gate)
    await eventually(lambda: queued(gate) == 1)
    assert (await get(gate, "/ready")).status == 503
    await engine.restart(SMALL_CARD)
    assert (await request).status == 200
    assert report(gate).pools[0].pool_tokens == 4096


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, chat(1000, ignore_eos=True)),
        ("/v1/messages", chat(1000, model="simulated")),
        ("/v1/responses", {"input": "Hello", "max_output_tokens": 1000}),
    ],
)
async def test_a_stream_whose_backend_dies_ends_with_an_error_event(gate, engine, path, body):
    engine.pause()
    request = begin(gate, path, body | {"stream": True})
    await until_streaming(gate, engine)
    await engine.stop()

    answer = await request
    last = [event for event in answer.events if event != "[DONE]"][-1]
    assert (answer.status, last["error"]["code"]) == (200, "backend_failed")
    assert gate.records[0].ending == "failed"
    await until_empty(gate)


async def test_a_request_that_may_have_run_is_never_sent_again(start_engine, start_gate):
    engines = [await start_engine(), await start_engine()]
    gate = await start_gate(*engines)
    for engine in engines:
        engine.pause()
    request = begin(gate)
    await eventually(lambda: any(engine.waiting for engine in engines))
    await next(engine for engine in engines if engine.waiting).stop()

    answer = await request
    assert (answer.status, answer.code) == (502, "backend_failed")
    assert sum(len(generations(engine)) for engine in engines) == 1


async def test_an_engines_own_error_event_is_passed_on_and_counted_as_a_failure(gate, engine):
    engine.pause()
    request = begin(gate, body=hog())
    await until_streaming(gate, engine)
    engine.crash()
    errors = [event["error"]["code"] for event in (await request).events if "error" in event]
    assert errors == [500]
    assert gate.records[0].ending == "failed"
    await eventually(lambda: not gate.fleet.ready)


@pytest.mark.also_with_workers
async def test_a_backend_that_hangs_with_health_200(start_gate, engine):
    gate = await start_gate(engine, engine={"hang_s": 0.1})
    engine.pause()
    request = begin(gate, body=hog())
    await until_streaming(gate, engine)

    assert "stopped making progress" in (await request).events[-2]["error"]["message"]
    waiter = begin(gate)
    await eventually(lambda: queued(gate) == 1)
    engine.resume()
    assert (await waiter).status == 200
    await until_empty(gate, engine)


@pytest.mark.parametrize(("status", "ending"), [(503, "overloaded"), (500, "failed")])
async def test_a_backend_that_fails_everything_is_left_out_until_it_stops(
    start_engine, start_gate, status, ending
):
    sick, *well = [await start_engine() for _ in range(4)]
    gate = await start_gate(sick, *well)
    sick.faults.status, backend = status, gate.fleet.backends[sick.url]
    body = completion(prompt=ids(9000))  # Long enough to be a suspect, had the engine crashed.
    async with asyncio.timeout(30):
        while backend.up:
            answer = await send(gate, body=body)
            assert answer.status == 200 or answer.json["error"]["type"] == "InjectedFault"
            await backend.monitor.refresh()
    assert 1 <= [record.ending for record in gate.records].count(ending) <= 3
    assert [(await send(gate, body=body)).status for _ in range(5)] == [200] * 5

    sick.faults.status = None
    await eventually(lambda: backend.up)
    await until_empty(gate)


@pytest.mark.parametrize("fault", ["garbage", "500", "stale"])
async def test_bad_metrics_neither_stop_admission_nor_loosen_it(start_engine, start_gate, fault):
    engine = await start_engine(SMALL_CARD, speed=2000)
    gate = await start_gate(engine, policy="strict")
    if fault == "stale":
        engine.freeze_metrics()
    elif fault == "500":
        engine.faults.metrics_status = 500
    else:
        engine.faults.metrics = "vllm:kv_cache_usage_perc{ NaN \x00"
    await gate.fleet.refresh_models()  # It waits for the monitor's next look.

    bodies = [completion(400, ids(1000, seed)) for seed in range(5)]
    assert [each.status for each in await asyncio.gather(*(send(gate, body=b) for b in bodies))] == [200] * 5
    assert engine.preemptions == 0


async def test_the_engines_keep_alive_causes_no_502(start_engine, start_gate):
    engine = await start_engine(keep_alive_s=0.01)
    gate = await start_gate(engine)
    for _ in range(5):
        assert (await send(gate, body=completion(prompt=ids(5)))).status == 200
        await eventually(lambda: not engine._runner.server.connections)


async def test_a_client_that_stops_reading_loses_its_blocks(start_engine, start_gate):
    engine = await start_engine(replace(Card(), pool_tokens=500_000), speed=100_000)
    gate = await start_gate(engine, timeouts={"slow_client_s": 0.1})
    async with raw(gate) as (_, writer):
        writer.transport.pause_reading()
        await eventually(lambda: gate.workers[0].listener.connections)
        for end in (writer.transport, *(each.transport for each in gate.workers[0].listener.connections)):
            for option in (socket.SO_RCVBUF, socket.SO_SNDBUF):
                end.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, option, 4096)
        writer.write(wire(completion(30_000, stream=True, n=8, temperature=1)))
        await eventually(lambda: gate.records)
        await until_empty(gate, engine)
    assert gate.records[0].ending == "cancelled"
    assert gate.records[0].answer_tokens < 30_000


async def test_a_stream_outlasts_every_timer(start_gate, engine):
    brief = 0.2
    gate = await start_gate(
        engine,
        server={"idle_timeout_s": brief, "body_timeout_s": brief},
        queue={"max_wait_s": brief},
        timeouts={"slow_client_s": brief},
    )
    engine.pause()
    request = begin(gate, body=completion(20, stream=True), headers={"x-stainless-read-timeout": str(brief)})
    await until_streaming(gate, engine)
    await asyncio.sleep(3 * brief)
    assert report(gate).pools[0].running_requests == 1
    engine.resume()
    assert (await request).events[-2]["choices"][0]["finish_reason"] == "length"


async def test_traffic_that_the_gate_did_not_send_counts_as_taken(start_engine, start_gate):
    """To a gate that has just restarted, what its predecessor admitted looks the same."""
    engine = await start_engine(SMALL_CARD)
    engine.pause()
    outsider = begin(engine, body=completion(500, ids(3000)))
    await engine.until(lambda: engine.waiting)
    await engine.step(3)
    gate = await start_gate(engine)
    await eventually(lambda: report(gate).pools[0].unexplained_tokens >= 2900)

    request = begin(gate, body=completion(4, ids(2000, seed=1)))
    await eventually(lambda: queued(gate) == 1 or len(generations(engine)) > 1)
    assert len(generations(engine)) == 1
    outsider.cancel()
    engine.resume()
    assert (await request).status == 200


@pytest.mark.also_with_workers
async def test_a_killer_that_is_retried_does_not_kill_again(start_engine, start_gate):
    engine = await start_engine(Card(vocab_size=152_064))
    gate = await start_gate(engine)
    killer = completion(1, ids(4000), prompt_logprobs=0)
    assert (await send(gate, body=killer)).status == 500
    assert (await send(gate, body=killer)).code == "suspected_of_crash"
    await eventually(lambda: not gate.fleet.ready)
    await engine.restart()
    await gate.wait_ready()

    for body in (killer, completion(1, " word" * 4000, echo=True, logprobs=1)):
        assert (await send(gate, COMPLETIONS, body)).code == "suspected_of_crash"
    assert (await send(gate, body=completion(1, ids(4000)))).status == 200
    assert not engine.process.dead


async def test_a_reload_ends_every_hold(start_engine, start_gate):
    engine = await start_engine(Card(vocab_size=152_064))
    gate = await start_gate(engine)
    killer = completion(1, ids(4000), prompt_logprobs=0)
    await send(gate, body=killer)
    await eventually(gate.fleet.quarantined)
    await engine.restart(Card(vocab_size=1000))
    await gate.wait_ready()
    assert (await send(gate, body=killer)).code == "suspected_of_crash"
    await gate.reload(gate.config)
    assert (await send(gate, body=killer)).status == 200


async def test_ordinary_restarts_hold_back_no_size_that_was_served(gate, engine):
    assert (await send(gate, body=completion(1, ids(400), prompt_logprobs=0))).status == 200
    for seed in (1, 2):
        engine.pause()
        request = begin(gate, body=completion(1, ids(300, seed), prompt_logprobs=0))
        await engine.until(lambda: engine.waiting)
        await engine.stop()
        assert (await request).status == 502
        await eventually(lambda: not gate.fleet.ready)
        await engine.start()
        await gate.wait_ready()
    assert (await send(gate, body=completion(1, ids(400, seed=3), prompt_logprobs=0))).status == 200


@pytest.mark.parametrize(("steps", "retry_status"), [(0, 200), (1, 429)], ids=["came later", "was running"])
async def test_a_freeze_is_blamed_only_on_what_was_running(
    start_gate, engine, monkeypatch, steps, retry_status
):
    monkeypatch.setattr(pulse, "_SLOWEST_PREFILL_TOKENS_PER_S", 1e9)
    gate = await start_gate(engine, engine={"hang_s": 0.5}, slices=False)
    engine.pause()
    request = begin(gate, body=(book := completion(1, ids(9000))))
    await engine.until(lambda: engine.waiting)
    await engine.step(steps)
    assert (await request).status == 502
    engine.resume()
    await gate.wait_ready()
    assert (await send(gate, body=book)).status == retry_status


@pytest.fixture
def freeze(monkeypatch):
    """Like SIGSTOP, as the gate's own calls see it: connections are taken, and nothing is answered."""
    frozen, call = {}, Control.call_as

    async def call_unless_frozen(control, *args, **options):
        if thaw := frozen.get(control.url):
            await thaw.wait()
        return await call(control, *args, **options)

    def freeze(engine):
        engine.pause()
        return frozen.setdefault(engine.url, asyncio.Event())

    monkeypatch.setattr(Control, "call_as", call_unless_frozen)
    monkeypatch.setattr(counting, "HEDGE_AFTER_S", 0.05)
    return freeze


def needs_counting(seed=0):
    return completion(1, f"{seed}" + " word" * 8000)


async def test_a_frozen_backend_neither_counts_nor_gets_the_request(start_engine, start_gate, freeze):
    frozen, other = await start_engine(), await start_engine()
    gate = await start_gate(frozen, other)
    thaw = freeze(frozen)
    for seed in range(3):
        answer = await send(gate, body=needs_counting(seed))
        assert (answer.status, answer.headers["x-kvgate-price"][:14]) == (200, "prompt_tokens=")
    assert not generations(frozen)

    thaw.set()
    frozen.resume()
    await eventually(lambda: not gate.fleet.backends[frozen.url].health.is_silent)
    other.pause()
    requests = [begin(gate, body=completion(50, ids(2000, seed))) for seed in range(30)]
    await frozen.until(lambda: generations(frozen))
    other.resume()
    assert {answer.status for answer in await asyncio.gather(*requests)} == {200}


async def test_a_backend_that_fails_a_count_hands_it_on(start_engine, start_gate):
    sick, well = await start_engine(), await start_engine()
    gate = await start_gate(sick, well)
    sick.faults.status = 500
    await send(gate, body=needs_counting())
    assert gate.records[0].cost.exact


async def test_a_count_that_nobody_answers_leaves_time_to_run_the_request(gate, engine, freeze):
    freeze(engine)
    engine.resume()
    answer = await send(gate, body=needs_counting(), headers={"x-stainless-read-timeout": "3"})
    assert (answer.status, answer.headers["x-kvgate-price"][:22]) == (200, "prompt_tokens_estimate")


async def test_a_backend_that_is_down_and_silent_does_not_hold_a_count_past_the_deadline(
    start_gate, engine, freeze
):
    gate = await start_gate(engine, slo={"ttft_s": 0.2})
    await engine.stop()
    await eventually(lambda: not gate.fleet.ready)
    freeze(engine)
    refused = await send(gate, body=needs_counting())
    assert (refused.status, refused.code) == (503, "no_backend")


@pytest.mark.parametrize("stage", ["key", "model"])
async def test_the_clients_timeout_covers_the_stages_before_the_queue(
    start_engine, start_gate, freeze, stage
):
    engine = await start_engine(api_key="right" if stage == "key" else None)
    gate = await start_gate(engine)
    freeze(engine)
    headers = {"x-stainless-read-timeout": "0.1", "Authorization": "Bearer right"}
    answer = await send(gate, body=completion(model="loaded just now"), headers=headers)
    assert (answer.status, answer.code) == (429, "queue_timeout")


async def test_a_hung_rank_is_left_out_while_its_sibling_serves(start_engine, start_gate):
    engine = await start_engine(ranks=2, speed=5)
    gate = await start_gate(engine, engine={"hang_s": 1})
    streams = [begin(gate, body=completion(20_000, ids(10, seed), stream=True)) for seed in range(2)]
    await engine.until(lambda: all(rank.engine.running for rank in engine.process.ranks))
    engine.process.ranks[1].set_paused(True)

    (ended,), (going_on,) = await asyncio.wait(streams, return_when=asyncio.FIRST_COMPLETED)
    assert "stopped making progress" in ended.result().events[-2]["error"]["message"]
    assert [pool.open for pool in report(gate).pools] == [True, False]
    assert ((await send(gate)).status, going_on.done()) == (200, False)
    going_on.cancel()
    engine.process.ranks[1].set_paused(False)
    await eventually(lambda: all(pool.open for pool in report(gate).pools))
