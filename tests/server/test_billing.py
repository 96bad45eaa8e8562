"""The counts that an operator bills by, and the stream that the client gets meanwhile."""

import pytest

from tests.server.client import CHAT, COMPLETIONS, SMALL_CARD, begin, chat, completion, get, hog, ids, send
from tests.support.gate import eventually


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
