import asyncio
import hashlib
import json
import os
import socket
import sys
from dataclasses import replace

import pytest

from kvgate.config.errors import ConfigError
from kvgate.telemetry.tracing import span_exporter, span_starter
from tests.server.client import SMALL_CARD, begin, generations, get, hog, send
from tests.support.collector import attributes, running_collector
from tests.support.gate import eventually, gate_process, running_gate
from tests.telemetry.examples import COMPLETED, REFUSED

TRACE_ID, CLIENT_SPAN = "ab" * 16, "cd" * 8
TRACEPARENT = f"00-{TRACE_ID}-{CLIENT_SPAN}-01"


@pytest.fixture
async def collector():
    async with running_collector() as collector:
        yield collector


@pytest.fixture
def traced(collector, monkeypatch):
    """Sets the variables for the collector, and any others."""

    def set_variables(**others):
        for name, value in (collector.variables() | others).items():
            monkeypatch.setenv(name, value)

    return set_variables


@pytest.mark.system
@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
async def test_status_the_log_and_the_span_tell_one_story(start_engine, collector, protocol, tmp_path):
    engine, log = await start_engine(SMALL_CARD, speed=5000), tmp_path / "log"
    environ = (
        os.environ | collector.variables(protocol) | {"KVGATE_LOG_FILE": str(log), "KVGATE_POLICY": "strict"}
    )
    headers = {"traceparent": TRACEPARENT, "x-session-id": "task-7", "Authorization": "Bearer secret"}
    async with gate_process("--backend", engine.url, env=environ) as gate:
        await gate.until_it_says("is up")
        engine.pause()
        first = begin(gate, body=hog())
        await engine.until(lambda: engine.waiting == 1)
        await engine.step(2)
        second = begin(gate, body=hog(prompt="A secret"), headers=headers)
        while not (waiters := (await get(gate.admin_url, "/status?waiter=task-7")).json["waiters"]):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        assert (await get(gate.admin_url, "/status?waiter=task-8")).json["waiters"] == []
        engine.resume()
        await asyncio.gather(first, second)
        await eventually(lambda: len(collector.spans) == 2 == log.read_text().count("\n"))

    lines = {line["trace_id"]: line for line in map(json.loads, log.read_text().splitlines())}
    spans = {span.trace_id.hex(): span for span in collector.spans}
    assert set(lines) == set(spans)
    line, span, told = lines[TRACE_ID], spans[TRACE_ID], attributes(spans[TRACE_ID])
    assert span.parent_span_id.hex() == CLIENT_SPAN
    assert generations(engine)[-1].headers["traceparent"] == f"00-{TRACE_ID}-{span.span_id.hex()}-01"

    waits_s = {name.rpartition(".")[2]: s for name, s in told.items() if name.startswith("kvgate.waits_s.")}
    assert waits_s == pytest.approx(line["waits_s"], abs=1e-6)
    assert sum(waits_s.values()) == pytest.approx(line["wait_s"], abs=1e-6)
    assert line["wait_s"] > waiters[0]["waits_s"]["memory"]
    assert line["waited_for"] == second.result().headers["x-kvgate-reason"] == "memory"
    assert told["kvgate.engine_s"] == pytest.approx(line["engine_s"], abs=1e-6)
    lasted_s = (span.end_time_unix_nano - span.start_time_unix_nano) / 1e9
    assert line["wait_s"] + line["engine_s"] < lasted_s == pytest.approx(line["duration_s"], abs=1e-5)

    assert waiters[0]["request_id"] == line["request_id"] == told["kvgate.request_id"]
    assert waiters[0]["session_id"] == line["session_id"] == hashlib.sha256(b"task-7").hexdigest()[:12]
    assert not any(text in str(collector.batches) for text in ("secret", "task-7", line["key_id"]))


@pytest.mark.system
@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
@pytest.mark.parametrize("hangs", [False, True], ids=["refuses", "hangs"])
async def test_a_dead_collector_delays_nothing_and_floods_no_log(engine, protocol, hangs):
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        if hangs:
            dead.listen()
        environ = os.environ | {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{dead.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_EXPORTER_OTLP_TIMEOUT": "600",
            "OTEL_BSP_MAX_QUEUE_SIZE": "2",
            "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "2",
        }
        async with gate_process("--backend", engine.url, env=environ) as gate:
            await gate.until_it_says("is up")
            assert {(await send(gate)).status for _ in range(10)} == {200}
            gate.process.terminate()
            said = await asyncio.wait_for(gate.process.stderr.read(), 25)  # The SDK alone would take 30 s.
            assert await gate.process.wait() == 0
    assert [b"OpenTelemetry: " in line for line in said.splitlines() if b" INFO " not in line] == [True]


async def test_a_miswritten_header_for_the_collector_keeps_its_key_out_of_the_log(collector):
    environ = os.environ | collector.variables() | {"OTEL_EXPORTER_OTLP_HEADERS": "Authorization: Bearer k3y"}
    command = (
        sys.executable,
        "-c",
        "from kvgate.telemetry.tracing import span_exporter; span_exporter().close()",
    )
    process = await asyncio.create_subprocess_exec(*command, env=environ, stderr=asyncio.subprocess.PIPE)
    said = (await process.communicate())[1]
    assert b"name=value" in said
    assert b"k3y" not in said


async def test_a_refusal_and_a_failure_say_why(traced, collector):
    traced(OTEL_SERVICE_NAME="front")
    start, exporter = span_starter(), span_exporter()
    for record in (REFUSED, replace(COMPLETED, status=502, failure_code="backend_failed", tenant="\udcff")):
        exporter.export(replace(record, span=start(None)))
    await asyncio.to_thread(exporter.close)
    await eventually(lambda: len(collector.spans) == 2)
    assert {(attributes(span)["error.type"], span.status.code) for span in collector.spans} == {
        ("deadline_unreachable", 0),
        ("backend_failed", 2),
    }
    assert attributes(collector.batches[0].resource_spans[0].resource)["service.name"] == "front"


@pytest.mark.parametrize(
    ("sampler", "traceparent", "is_continued", "flags"),
    [
        ("parentbased_always_on", TRACEPARENT, True, "01"),
        ("parentbased_always_on", TRACEPARENT[:-2] + "02", True, "02"),
        ("always_off", TRACEPARENT, True, "00"),
        ("parentbased_always_off", None, False, "00"),
        ("parentbased_always_on", f"00-{'0' * 32}-{CLIENT_SPAN}-00", False, "01"),
        ("parentbased_always_on", "\udcff" * 9000, False, "01"),
    ],
    ids=["sampled", "not sampled", "overruled", "no parent", "zero id", "garbage"],
)
async def test_the_engine_is_told_what_the_sampler_chose(traced, sampler, traceparent, is_continued, flags):
    traced(OTEL_TRACES_SAMPLER=sampler)
    span = span_starter()(traceparent)
    assert (TRACE_ID in span.traceparent, span.parent_id is not None) == (is_continued, is_continued)
    assert span.traceparent.endswith(flags)


@pytest.mark.parametrize(
    "off",
    [{"OTEL_SDK_DISABLED": "TRUE"}, {"OTEL_TRACES_EXPORTER": "none"}, {"OTEL_EXPORTER_OTLP_ENDPOINT": ""}],
)
async def test_the_standard_variables_turn_it_off(traced, off):
    traced(**off)
    assert span_starter() is span_exporter() is None


async def test_without_the_extra_the_gate_says_so_and_goes_on(traced, monkeypatch, caplog):
    traced()
    monkeypatch.delitem(sys.modules, "kvgate.telemetry.spans", raising=False)
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.resources", None)
    assert span_starter() is span_exporter() is None
    assert "kvgate[otel]" in caplog.text


async def test_an_unknown_protocol_stops_the_start(traced, engine):
    traced(OTEL_EXPORTER_OTLP_TRACES_PROTOCOL="thrift")
    with pytest.raises(ConfigError, match="http/protobuf or grpc, not 'thrift'"):
        async with running_gate(engine):
            pass


@pytest.mark.system
async def test_without_the_variables_nothing_is_imported(engine, tmp_path):
    (tmp_path / "opentelemetry.py").write_text("raise SystemExit('OpenTelemetry was imported')")
    async with gate_process("--backend", engine.url, env=os.environ | {"PYTHONPATH": str(tmp_path)}) as gate:
        await gate.until_it_says("is up")
        await send(gate, headers={"traceparent": TRACEPARENT})
    assert generations(engine)[0].headers["traceparent"] == TRACEPARENT
