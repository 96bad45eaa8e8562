"""The counts that an operator bills by, and the stream that the client gets meanwhile."""

import asyncio
import json
import os
import signal
from collections import Counter

import pytest

from kvgate.limits.tenants import _used
from kvgate_loadtest.traces.gate_log import GateLogRows
from kvgate_loadtest.traces.table import column_key
from kvgate_policies.queue.limits import Used
from tests.server.client import CHAT, COMPLETIONS, SMALL_CARD, begin, chat, completion, get, hog, ids, send
from tests.support.gate import eventually, gate_process


def by_choice(answer):
    """Its events, without what differs from one request to the next."""
    *chunks, end = answer.events
    assert end == "[DONE]"
    chunks.sort(key=lambda chunk: [choice["index"] for choice in chunk["choices"]])
    return [chunk | {"id": None, "created": None} for chunk in chunks]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, chat(200, ignore_eos=True)),
        (COMPLETIONS, completion(100, n=2)),
        (COMPLETIONS, completion(200, stream_options={"include_usage": False})),
        (COMPLETIONS, completion(200, stream_options={"include_usage": True})),
    ],
)
async def test_a_stream_is_billed_by_the_engines_count_and_is_otherwise_unchanged(gate, engine, path, body):
    body = body | {"stream": True}
    direct = by_choice(await send(engine, path, body))
    for _ in range(2):  # the second time, the engine's fingerprint is known
        assert by_choice(await send(gate, path, body)) == direct
    await eventually(lambda: len(gate.records) == 2)
    assert [(each.answer_tokens, each.estimates) for each in gate.records] == [(200, ["cached_tokens"])] * 2


@pytest.mark.parametrize("engine_tells", [True, False])
async def test_cached_tokens_are_counted_but_not_a_requests_own_chunks(
    start_gate, start_engine, engine_tells
):
    engine = await start_engine(cached_tokens=engine_tells)
    gate = await start_gate(engine, classes={"interactive": {"slo": {"ttft_s": 2}}})
    await send(gate, body=completion(prompt=ids(1281)))
    await send(gate, body=completion(prompt=ids(9000)))
    await eventually(lambda: len(gate.records) == 2)
    first, second = gate.records
    assert (first.cached_tokens, second.cached_tokens, second.slices > 0) == (0, 1280, True)
    assert second.estimates == ([] if engine_tells else ["cached_tokens"])
    labels = {"tenant": "default", "model": "simulated", "kind": "cached"}
    assert gate.telemetry.registry.get_sample_value("kvgate_tokens_total", labels) == 1280


@pytest.mark.parametrize("streamed", [True, False])
async def test_a_cancelled_requests_output_is_counted_and_marked_as_an_estimate(
    start_gate, start_engine, streamed
):
    gate = await start_gate(await start_engine(speed=10))
    running = begin(gate, body=hog(stream=streamed))
    await eventually(
        lambda: any(each.generated_tokens > 200 for each in gate.fleet.status()[0].readings.values())
    )
    running.cancel()
    await eventually(lambda: gate.records)
    [record] = gate.records
    assert record.was_served
    assert 100 < record.answer_tokens < 3000
    assert "answer_tokens" in record.estimates


async def test_a_prefix_that_only_the_engine_remembers_is_counted_beyond_the_first_chunk(
    start_gate, start_engine
):
    engine = await start_engine(cached_tokens=True)
    await send(engine, body=completion(prompt=ids(6401)))
    gate = await start_gate(engine, classes={"interactive": {"slo": {"ttft_s": 2}}})
    await send(gate, body=completion(prompt=ids(9000)))
    await eventually(lambda: gate.records)
    [record] = gate.records
    assert record.slices > 1
    assert record.cached_tokens == pytest.approx(6400, abs=record.slices)


async def test_a_background_response_is_billed_and_limited_until_it_ends(start_gate, start_engine):
    engine = await start_engine(store=True)
    gate = await start_gate(engine, tenants={"default": {"max_concurrent": 1}})
    engine.pause()
    body = {"input": "Hello", "max_output_tokens": 50, "background": True}
    queued = await send(gate, "/v1/responses", body)
    assert (await send(gate)).code == "concurrency_limit"
    engine.resume()
    await eventually(lambda: len(gate.records) == 2)
    finished = await get(engine, f"/v1/responses/{queued.json['id']}")
    assert gate.records[1].answer_tokens == finished.json["usage"]["output_tokens"] > 1
    assert (await send(gate)).status == 200


async def test_a_split_request_that_is_cancelled_is_billed_for_the_parts_that_were_sent(
    start_gate, start_engine
):
    engine = await start_engine(SMALL_CARD)
    gate = await start_gate(engine)
    engine.pause()
    running = begin(gate, body=completion(prompt=[ids(1000, seed) for seed in range(40)]))
    await engine.until(lambda: engine.waiting)
    running.cancel()
    await eventually(lambda: gate.records)
    [record] = gate.records
    assert 1000 <= record.prompt_tokens <= 4000
    assert "prompt_tokens" in record.estimates


async def test_the_log_sums_to_what_ran_and_still_replays_what_did_not(start_gate, engine, tmp_path):
    log = tmp_path / "log"
    gate = await start_gate(engine, tenants={"default": {"requests_per_minute": 3}}, log={"file": str(log)})
    prompt = " the" * 2000
    answers = [await send(gate, body=completion(prompt=prompt, n=n)) for n in (1, 0, 1, 1, 1)]
    assert [answer.status for answer in answers] == [200, 400, 200, 429, 429]
    await eventually(lambda: log.read_text().count("\n") == 5)

    lines = [json.loads(line) for line in log.read_text().splitlines()]
    assert sum(line["prompt_tokens"] for line in lines) == 2 * answers[0].json["usage"]["prompt_tokens"]
    rows = GateLogRows(Counter())
    calls = [call for line in lines for call in rows.calls({column_key(k): v for k, v in line.items()})]
    assert [call.prompt_tokens for call in calls] == [pytest.approx(2000, rel=0.01)] * 4


async def test_a_failed_poll_does_not_end_a_background_response(start_gate, start_engine, monkeypatch):
    monkeypatch.setattr("kvgate.worker.stored._POLL_EVERY_S", 0.01)
    engine = await start_engine(store=True)
    gate = await start_gate(engine)
    fetch, failures = gate.workers[0]._connections.fetch, [(503, b"{}"), (200, b"<html>")]

    async def failing_fetch(*args):
        return failures.pop() if failures else await fetch(*args)

    gate.workers[0]._connections.fetch = failing_fetch
    body = {"input": "Hello", "max_output_tokens": 50, "background": True}
    queued = await send(gate, "/v1/responses", body)
    await eventually(lambda: gate.records)
    finished = await get(engine, f"/v1/responses/{queued.json['id']}")
    assert gate.records[0].usage.answer_tokens == finished.json["usage"]["output_tokens"]


async def test_a_balance_does_not_show_the_hits_of_slices_on_anothers_prompt(start_gate, start_engine):
    tenants = {"other": {}, "default": {"tokens_per_minute": 60_000}}
    classes = {"interactive": {"slo": {"ttft_s": 2}}}
    gate = await start_gate(await start_engine(cached_tokens=True), classes=classes, tenants=tenants)
    await send(gate, body=completion(prompt=ids(1281)), headers={"x-tenant": "other"})
    await send(gate, body=completion(prompt=ids(9000)))
    await eventually(lambda: len(gate.records) == 2)
    record = gate.records[1]
    assert (record.cached_tokens, record.slices > 0) == (1280, True)
    assert _used(record) == Used(9000, 1280, 4, hit_is_told=False)


@pytest.mark.parametrize("is_read", [True, False])
async def test_sigterm_waits_for_a_stalled_log_and_fails_if_lines_are_lost(engine, is_read):
    reading, writing = os.pipe()
    environ = os.environ | {"KVGATE_SERVER_SHUTDOWN_TIMEOUT_S": "60" if is_read else "0.1"}
    async with gate_process("--backend", engine.url, stdout=writing, env=environ) as gate:
        os.close(writing)
        await gate.until_it_says("is up")
        for _ in range(40):  # Their hashes make the lines long enough to fill the pipe.
            await send(gate, body=completion(prompt=ids(32_000)), headers={"x-tenant": "t" * 128})
            for _ in range(4):
                await send(gate, headers={"x-tenant": "t" * 128})
        gate.process.send_signal(signal.SIGTERM)
        await gate.until_it_says("Stopping")
        with os.fdopen(reading, "rb") as reader:
            if is_read:
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(gate.process.wait(), 1.5)
                assert (await asyncio.to_thread(reader.read)).count(b"\n") == 200
            else:
                await gate.until_it_says("lines of the request log could not be written")
            assert await gate.process.wait() == (0 if is_read else 1)


async def test_a_prompt_that_was_abandoned_before_its_prefill_is_limited_but_not_billed(gate, engine):
    engine.pause()
    running = begin(gate, body=completion(prompt=ids(1000), stream=True))
    await engine.until(lambda: engine.waiting)
    running.cancel()
    await eventually(lambda: gate.records)
    (record,) = gate.records
    assert (record.used, record.offered_prompt_tokens) == ((0, 0, 0), 1000)
    assert _used(record) == Used(1000)
