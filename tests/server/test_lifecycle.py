"""Starting, reloading and stopping, and what keeps a long-lived gate from growing."""

import asyncio
import gc
import json
import os
import resource
import signal
import socket
import sys
import time
from contextlib import AsyncExitStack, ExitStack, suppress

import aiohttp
import pytest

from kvgate.config.errors import ConfigError
from kvgate.server.gate import Gate
from kvgate.telemetry.record import RequestRecord
from kvgate.worker.keys import Accounts
from kvgate_policies.cache import sessions
from kvgate_policies.cost import Cost, Prompt
from kvgate_policies.request import Outcome, Request, Usage
from tests.server.client import (
    SMALL_CARD,
    begin,
    completion,
    generations,
    get,
    hog,
    ids,
    queued,
    raw,
    send,
    until_empty,
    wire,
)
from tests.support.gate import eventually, gate_config, gate_process


@pytest.mark.parametrize(("key", "flag"), [("port", "--port"), ("admin_port", "--admin-port")])
async def test_a_taken_port_is_named_with_its_flag(engine, key, flag):
    tasks = asyncio.all_tasks()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(ConfigError, match=f"{port}: address already in use.* {flag}$"):
            await Gate(gate_config(engine, server={key: port})).__aenter__()
    assert not [task for task in asyncio.all_tasks() - tasks if "/kvgate/" in repr(task)]


async def test_other_mistakes_at_the_start_are_named(engine, tmp_path):
    (tmp_path / "junk").write_text("not a certificate")
    for config, cause in [
        (gate_config(), "--backend"),
        (gate_config(engine, server={"tls_cert_file": str(tmp_path / "absent")}), "cannot be read"),
        (gate_config(engine, server={"tls_cert_file": str(tmp_path / "junk")}), "PEM"),
        (gate_config(engine, log={"file": str(tmp_path)}), "log.file"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            Gate(config)


@pytest.mark.also_with_workers
async def test_draining_turns_waiters_away_and_lets_streams_finish(start_full_gate):
    gate, engine, running = await start_full_gate()
    waiter = begin(gate, body=hog())
    await eventually(lambda: queued(gate) == 1)
    draining = asyncio.create_task(gate.drain())

    for answer in (await waiter, await send(gate), await get(gate, "/ready")):
        assert (answer.status, answer.code, "Retry-After" in answer.headers) == (503, "shutting_down", True)
    assert (await get(gate, "/health")).status == 200
    assert not draining.done()
    engine.resume()
    assert (await running).events[-2]["choices"][0]["finish_reason"] == "length"
    await draining


async def test_a_request_that_is_refused_on_submission_gets_no_dry_run(gate, engine):
    gate._coordinator.turn_away()  # As for one whose body was still being read.
    assert (await send(gate, body=completion(temperature=-1))).code == "shutting_down"
    assert not [seen for seen in engine.requests if seen.path == "/v1/completions"]


@pytest.mark.also_with_workers
async def test_past_the_deadline_a_stream_ends_with_an_error_event(start_full_gate):
    gate, engine, running = await start_full_gate(server={"shutdown_timeout_s": 0.05})
    await eventually(lambda: any(request.events for request in gate.driver.senders))
    await gate.drain()
    await gate.__aexit__()
    assert (await running).events[-2]["error"]["code"] == "cut_by_shutdown"
    await until_empty(gate, engine)


@pytest.mark.also_with_workers
async def test_a_reload_applies_to_those_who_wait(start_full_gate, start_engine):
    gate, engine, running = await start_full_gate()
    waiter = begin(gate, body=hog(ignore_eos=False))
    await eventually(lambda: queued(gate) == 1)
    replacement = await start_engine(SMALL_CARD, speed=5000)

    server = {"port": 1, "workers": gate.config.server.workers}
    assert await gate.reload(gate_config(replacement, policy="strict", server=server)) == ["server.port"]
    assert (await waiter).status == 200
    assert len(generations(replacement)) == 1
    engine.resume()
    assert (await running).events[-2]["choices"][0]["finish_reason"] == "length"


@pytest.mark.also_with_workers
async def test_a_reload_that_fails_changes_nothing(gate, engine, tmp_path):
    before = gate.config
    for backend, settings in [
        (engine, {"tenants": {"acme": {"key_env": "UNSET"}}}),
        (engine, {"log": {"file": str(tmp_path)}}),
        ({"url": "https://127.0.0.1:1", "ca_file": str(tmp_path / "absent")}, {}),
    ]:
        with pytest.raises(ConfigError):
            await gate.reload(gate_config(backend, policy="observe", **settings))
        assert gate.config is before
        assert (await get(gate.admin_url, "/status")).json["policy"] == "forecast"
    assert (await send(gate)).status == 200


async def test_sighup_and_sigterm(engine, tmp_path):
    config, key = tmp_path / "kvgate.yaml", {"x-api-key": "new"}
    config.write_text("policy: forecast\n")
    (tmp_path / "keys").write_text("new\n")
    arguments = "--backend", engine.url, "--config", config
    async with gate_process(*arguments, stdout=asyncio.subprocess.PIPE) as gate:
        await gate.until_it_says("is up")
        engine.pause()
        stream = begin(gate, body=completion(20, stream=True))
        await engine.until(lambda: engine.waiting)

        config.write_text("polcy: strict\n")
        gate.process.send_signal(signal.SIGHUP)
        await gate.until_it_says("Not reloaded.*polcy")
        assert (await get(gate, "/version")).status == 200
        assert (await get(gate.admin_url, "/status")).json["last_reload_successful"] is False
        config.write_text(
            f"tenants: {{acme: {{key_file: {tmp_path / 'keys'}}}}}\nserver: {{idle_timeout_s: 9}}"
        )
        gate.process.send_signal(signal.SIGHUP)
        await gate.until_it_says("until a restart: server.idle_timeout_s")
        assert (await get(gate.admin_url, "/status")).json["last_reload_successful"] is True
        assert [(await get(gate, "/version", headers=each)).status for each in ({}, key)] == [401, 200]

        gate.process.send_signal(signal.SIGTERM)
        await gate.until_it_says("Stopping")
        assert (await get(gate, "/ready")).status == 503
        engine.resume()
        assert (await stream).events[-2]["choices"][0]["finish_reason"] == "length"
        assert await gate.process.wait() == 0
        assert json.loads(await gate.process.stdout.read())["outcome"] == "completed"


async def test_output_that_nobody_reads_holds_up_nothing(engine, tmp_path):
    (config := tmp_path / "kvgate.yaml").write_text("policy: forecast\n")
    os.mkfifo(pipe := tmp_path / "pipe")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = f"-m kvgate serve --port {port} --admin-port 0 --backend {engine.url} --config {config}"
    with ExitStack() as stack:
        filler = os.open(pipe, os.O_RDWR | os.O_NONBLOCK)
        stack.callback(os.close, filler)
        with suppress(BlockingIOError):
            while os.write(filler, b"x" * 4096):
                pass
        output = os.open(pipe, os.O_WRONLY)
        stack.callback(os.close, output)
        process = await asyncio.create_subprocess_exec(
            sys.executable, *arguments.split(), stdout=output, stderr=output
        )
        stack.callback(lambda: process.returncode is None and process.kill())

        async def until_it_answers(status):
            while True:
                with suppress(aiohttp.ClientConnectionError):
                    if (await send(f"http://127.0.0.1:{port}")).status == status:
                        return
                await asyncio.sleep(0.05)

        async with asyncio.timeout(60):
            await until_it_answers(200)
            (tmp_path / "keys").write_text("new\n")
            config.write_text(
                f"server: {{shutdown_timeout_s: 0.1}}\ntenants: {{acme: {{key_file: {tmp_path / 'keys'}}}}}"
            )
            process.send_signal(signal.SIGHUP)
            await until_it_answers(401)
            process.terminate()
            assert await process.wait() == 1  # Its log was lost.


async def test_running_out_of_descriptors_degrades_into_refusals(engine):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 128))

    async with gate_process("--backend", engine.url, preexec_fn=limit) as gate, AsyncExitStack() as clients:
        await gate.until_it_says("Only 128 files")
        await gate.until_it_says("is up")
        engine.pause()
        readers, body = [], completion(prompt=ids(5))
        for _ in range(70):
            readers.append((await clients.enter_async_context(raw(gate, wire(body))))[0])
        assert b" 503 " in await readers.pop().readline()
        for _ in range(20):
            assert (await send(gate, body=body)).code == "gate_overloaded"
        assert (await get(gate, "/health")).status == 200
        engine.resume()
        statuses = {reader: (await reader.readline()).split()[1] for reader in readers}
        assert set(statuses.values()) == {b"200", b"503"}

        # Idle connections give way, long before their timeout.
        for _ in range(60):
            await clients.enter_async_context(raw(gate))
        kept_alive = [asyncio.create_task(each.read()) for each in readers if statuses[each] == b"200"]
        closed, _ = await asyncio.wait(kept_alive, timeout=30, return_when=asyncio.FIRST_COMPLETED)
        assert closed
        assert (await send(gate, body=body)).status == 200


@pytest.fixture
def small_session_table(monkeypatch):
    """So that the first half of a test fills it, as it fills the other tables."""
    monkeypatch.setattr(sessions, "_MAX_SESSIONS", 1024 // 2)


@pytest.mark.parametrize(
    "count", [8_000, pytest.param(100_000, marks=[pytest.mark.system, pytest.mark.timeout(600)])]
)
async def test_distinct_tenants_and_prefixes_leave_no_trace(small_session_table, gate, count):
    """The handler's steps without its sockets, which would take minutes. The soak does it with them."""
    accounts, desk = Accounts({}, {}), gate.workers[0]._desk

    async def serve(numbers):
        for number in numbers:
            tenant = accounts.identify({"x-tenant": f"tenant-{number}"}).tenant
            cost = Cost([Prompt(70, [number])], max_tokens=1)
            request = Request("simulated", "chat", cost, time.monotonic(), streamed=False, tenant=tenant)
            desk.submit(number, number, request, number, False)
            desk.finish(number, Outcome.COMPLETED, Usage(70, 1), True)
            record = RequestRecord("id", "chat", "simulated", tenant.name, cost=cost, pool=request.pool)
            record.status, record.outcome, record.usage = 200, Outcome.COMPLETED, Usage(70, 1)
            desk.close(number, record)
            gate.records.clear()
        gc.collect()
        return sys.getallocatedblocks(), sum(
            len(family.samples) for family in gate.telemetry.registry.collect()
        )

    blocks, series = await serve(range(count // 2))
    blocks_later, series_later = await serve(range(count // 2, count))
    assert blocks_later - blocks < count // 8  # A leak would be at least one block for each tenant.
    assert series_later == series


@pytest.mark.also_with_workers
async def test_an_unstreamed_answer_that_a_shutdown_cuts_is_no_refusal(gate, engine):
    engine.pause()
    running = begin(gate)
    await engine.until(lambda: engine.waiting)
    await gate.__aexit__()
    answer, (record,) = await running, gate.records
    assert (answer.status, answer.code) == (502, "cut_by_shutdown")
    assert (record.ending, record.failure_code) == ("failed", "cut_by_shutdown")
