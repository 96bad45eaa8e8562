"""What only a gate of several processes has: shared knowledge, even spreading, and workers that fail."""

import asyncio
import json
import signal
import ssl
import time
from contextlib import AsyncExitStack

import psutil
import pytest
import trustme
from prometheus_client import generate_latest

from kvgate.config.errors import ConfigError
from kvgate.server import pool
from tests.server.client import (
    CHAT,
    begin,
    chat,
    completion,
    get,
    hog,
    ids,
    queued,
    raw,
    send,
    until_empty,
    wire,
)
from tests.support.gate import eventually, gate_config, gate_process, running_gate


@pytest.fixture
def workers():
    return 2


def processes():
    return [each for each in psutil.Process().children() if "worker_process" in " ".join(each.cmdline())]


def connections(gate):
    return sorted(vitals.connections for vitals in gate._pool.metrics.vitals.values())


async def kill_all(gate):
    for each in processes():
        each.kill()
    await eventually(lambda: gate._pool.metrics.restarts == 2)


def worker_of(writer):
    address = writer.get_extra_info("sockname")
    return next((each for each in processes() if address in [c.raddr for c in each.net_connections()]), None)


async def on_each_worker(gate, request):
    """A connection that stays open on one worker sends the next to the other."""
    replies = []
    async with AsyncExitStack() as stack:
        for held in ([0, 1], [1, 1]):
            await eventually(lambda held=held: sum(connections(gate)) == sum(held) - 1)
            replies.append(await request(*await stack.enter_async_context(raw(gate))))
            await eventually(lambda held=held: connections(gate) == held)
    return replies


def posting(bodies, path=CHAT, *headers):
    async def request(reader, writer):
        writer.write(wire(next(bodies), path, *headers))
        head = (await reader.readuntil(b"\r\n\r\n")).decode().lower()
        body = await reader.readexactly(int(head.partition("content-length:")[2].split()[0]))
        return int(head.split()[1]), json.loads(body)

    return request


async def test_connections_are_spread_evenly(gate):
    async with AsyncExitStack() as stack:
        for count in range(1, 21):
            await stack.enter_async_context(raw(gate))
            await eventually(lambda count=count: sum(connections(gate)) == count)
        assert connections(gate) == [10, 10]
    assert b'kvgate_worker_connections{worker="1"}' in generate_latest(gate.telemetry.registry)


async def test_a_session_is_recognised_on_another_worker(gate):
    first = [{"role": "user", "content": " word" * 1000}]
    second = [*first, {"role": "assistant", "content": "Yes"}, {"role": "user", "content": "Go on"}]
    await on_each_worker(gate, posting(chat(30, messages=each) for each in (first, second)))
    await eventually(lambda: len(gate.records) == 2)
    assert gate.records[0].session_serial == gate.records[1].session_serial is not None
    assert gate.records[1].estimated_cached_tokens > 900


async def test_a_tenants_limit_holds_across_workers(start_gate, engine):
    gate = await start_gate(engine, tenants={"default": {"requests_per_minute": 1}})
    replies = await on_each_worker(gate, posting(iter([chat()] * 2)))
    assert [status for status, _ in replies] == [200, 429]


async def test_a_dead_worker_loses_only_its_own_requests_and_is_replaced(start_gate, engine):
    gate = await start_gate(engine, tenants={"default": {"max_concurrent": 2}})
    engine.pause()
    body = completion(8, stream=True)
    async with raw(gate, wire(body)) as (lost, writer):
        await engine.until(lambda: engine.waiting == 1)
        await eventually(lambda: connections(gate) == [0, 1])
        other = begin(gate, body=body)
        await engine.until(lambda: engine.waiting == 2)
        (victim := worker_of(writer)).kill()
        assert b"[DONE]" not in await lost.read()
    await eventually(lambda: len(gate.driver.senders) == 1)
    assert [(each.ending, each.failure_code) for each in gate.records] == [("failed", "worker_died")]
    in_its_place = begin(gate, body=body)
    engine.resume()
    assert [(await each).events[-1] for each in (other, in_its_place)] == ["[DONE]"] * 2
    await until_empty(gate, engine)
    await eventually(lambda: len(connections(gate)) == 2)
    assert victim not in processes()
    assert [status for status, _ in await on_each_worker(gate, posting(iter([chat()] * 2)))] == [200] * 2


async def test_the_tokens_of_a_dead_workers_request_are_not_refunded(start_gate, engine):
    gate = await start_gate(engine, tenants={"default": {"tokens_per_minute": 1000}})
    engine.pause()
    lost = begin(gate, body=completion(prompt=ids(990)))
    await engine.until(lambda: engine.waiting)
    await kill_all(gate)
    await asyncio.gather(lost, return_exceptions=True)
    assert (await send(gate, body=completion(prompt=ids(990, seed=1)))).code == "token_rate_limit"


async def test_a_dead_workers_stream_is_logged_with_its_arrival_and_its_tokens(gate, engine):
    engine.pause()
    sent_at = time.time()
    lost = begin(gate, body=completion(100, ids(500), stream=True))
    await engine.until(lambda: engine.waiting)
    await engine.step(10)
    await eventually(lambda: any(request.events > 5 for request in gate.driver.senders))
    seen_at = time.time()
    await kill_all(gate)
    await asyncio.gather(lost, return_exceptions=True)
    (record,) = gate.records
    assert sent_at <= record.arrived_at <= seen_at
    assert record.used.prompt == 500
    assert 5 < record.used.answer < 100


async def test_a_request_that_died_in_the_queue_has_used_no_tokens(start_full_gate):
    gate, engine, _ = await start_full_gate(tenants={"team": {"tokens_per_minute": 3500}})
    lost = begin(gate, body=hog(), headers={"x-tenant": "team"})
    await eventually(lambda: queued(gate))
    await kill_all(gate)
    await asyncio.gather(lost, return_exceptions=True)
    engine.resume()
    assert (await send(gate, body=hog(), headers={"x-tenant": "team"})).status == 200


async def test_a_client_that_another_worker_knew_waits_for_its_backend(start_engine, start_gate):
    engine, key = await start_engine(api_key="secret"), {"Authorization": "Bearer secret"}
    gate = await start_gate(engine, backend_api_key="secret")
    assert (await send(gate, headers=key)).status == 200
    await engine.stop()
    await kill_all(gate)
    waiting = begin(gate, headers=key)
    await eventually(lambda: queued(gate) or waiting.done())
    assert (await send(gate, headers={"Authorization": "Bearer guess"})).code == "no_backend"
    await engine.start()
    assert (await waiting).status == 200


async def test_a_dead_workers_waiters_leave_the_queue(start_full_gate):
    gate, engine, _ = await start_full_gate()
    waiters = [begin(gate, body=hog()) for _ in range(3)]
    await eventually(lambda: queued(gate) == 3)
    await kill_all(gate)
    await asyncio.gather(*waiters, return_exceptions=True)
    await eventually(lambda: len(gate.records) == 4)
    engine.resume()
    await until_empty(gate, engine)
    assert (await send(gate)).status == 200  # It waits in the backlog for a new worker.


async def test_a_stopped_worker_delays_no_other_and_is_replaced(gate, monkeypatch):
    (stopped := processes()[0]).suspend()
    requests = [begin(gate, body=completion(prompt=ids(50, seed))) for seed in range(2)]
    await asyncio.wait(requests, return_when=asyncio.FIRST_COMPLETED)
    assert [(await send(gate)).status for _ in range(5)] == [200] * 5
    children = gate._pool._children.values()
    await eventually(lambda: any(time.monotonic() - each.asked_s > pool._SLOW_S for each in children))
    burst = await asyncio.gather(*(get(gate, "/health") for _ in range(40)))
    assert {each.status for each in burst} == {200}
    stopped.resume()
    assert [(await each).status for each in requests] == [200] * 2

    monkeypatch.setattr(pool, "_STUCK_S", 0)
    await eventually(lambda: not stopped.is_running())


async def test_a_new_worker_starts_with_the_settings_of_the_last_reload(gate, engine):
    server = {"workers": 3, "max_body_bytes": 10}
    assert await gate.reload(gate_config(engine, server=server)) == ["server.workers"]
    assert (await send(gate)).status == 413
    await kill_all(gate)
    assert (await send(gate)).status == 413


async def test_workers_speak_tls_and_so_do_new_ones_once_the_files_are_gone(start_gate, engine, tmp_path):
    authority, trusting = trustme.CA(), ssl.create_default_context()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "gate.pem")
    authority.configure_trust(trusting)
    gate = await start_gate(engine, server={"tls_cert_file": str(tmp_path / "gate.pem")})
    assert (await send(gate, ssl=trusting)).status == 200
    (tmp_path / "gate.pem").unlink()
    await kill_all(gate)
    assert (await send(gate, ssl=trusting)).status == 200


async def test_a_worker_that_cannot_start_stops_the_gate_from_starting(engine, monkeypatch):
    monkeypatch.setattr(pool, "_COMMAND", ("false",))
    with pytest.raises(ConfigError, match="a worker exited with status 1"):
        async with running_gate(engine, server={"workers": 2}):
            pass


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
async def test_no_process_outlives_the_main_one(engine, tmp_path, ending):
    with (tmp_path / "log").open("wb") as log:
        async with gate_process("--backend", engine.url, "--workers", 2, stdout=log) as gate:
            while (await get(gate, "/ready")).status != 200:  # noqa: ASYNC110
                await asyncio.sleep(0.05)
            engine.pause()
            running = begin(gate, body=completion(stream=True))
            await engine.until(lambda: engine.waiting)
            family = psutil.Process(gate.process.pid).children(recursive=True)
            assert len(family) == 2
            if ending is signal.SIGTERM:
                for each in family:  # As systemd does.
                    each.terminate()
            else:
                family[0].suspend()
            gate.process.send_signal(ending)
            engine.resume()
            (answer,) = await asyncio.gather(running, return_exceptions=True)
            status = await gate.process.wait()
            await eventually(lambda: all(map(_has_ended, family)))
    if ending is signal.SIGTERM:
        assert (status, answer.events[-1]) == (0, "[DONE]")
        assert json.loads((tmp_path / "log").read_text())["outcome"] == "completed"


def _has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
