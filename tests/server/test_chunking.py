"""Chunks and splits change when the work is done, and never the answer."""

import asyncio

import pytest

from kvgate.routes.usage import locate_usage
from kvgate_policies.admission import pacing
from tests.server.client import (
    CHAT,
    COMPLETIONS,
    SMALL_CARD,
    begin,
    chat,
    completion,
    generations,
    ids,
    queued,
    send,
    until_empty,
)
from tests.support.gate import eventually

LONG = chat(8, messages=[{"role": "user", "content": " word" * 3000}], cache_salt="salt", model="tuned")
HEADERS = {"Authorization": "Bearer k", "traceparent": "00-" + "1" * 32 + "-" + "2" * 16 + "-01"}
PROMPTS = [ids(500, seed) for seed in range(20)]


@pytest.fixture
async def slicing(monkeypatch, start_engine, start_gate):
    """A gate that slices at every 1,024 tokens. When it would choose to is the scheduler's business."""

    def next_chunk_end(candidate):
        request = candidate.request
        cut = candidate.allocation.chunked_tokens // 1024 * 1024 + 1025
        return cut if request.cost.sliceable and cut < request.cost.prompt_tokens else None

    monkeypatch.setattr(pacing, "next_chunk_end", next_chunk_end)
    engine = await start_engine(api_key="k", adapters=["tuned"], cached_tokens=True, ranks=2)
    return await start_gate(engine, backend_api_key="k"), engine


@pytest.mark.also_with_workers
async def test_chunks_go_to_the_same_pool_with_the_clients_key(slicing, start_engine):
    gate, engine = slicing
    answer = await send(gate, CHAT, LONG, headers=HEADERS)
    sliced = answer.json
    whole = (await send(await start_engine(adapters=["tuned"]), CHAT, LONG)).json

    sent = generations(engine)
    assert [seen.path for seen in sent] == [COMPLETIONS, COMPLETIONS, CHAT]
    assert [len(seen.json["prompt"]) for seen in sent[:2]] == [1025, 2049]
    assert len({seen.headers["x-data-parallel-rank"] for seen in sent}) == 1
    assert all(seen.headers[name] == value for seen in sent for name, value in HEADERS.items())
    assert sliced["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert sliced["choices"] == whole["choices"]
    assert set(gate.records[0].waits_s) == {"slices", "prefill"}
    assert answer.headers["x-kvgate-reason"] == "prefill"
    assert gate.records[0].slices == 2


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("tells_hits", [False, True])
@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, "/v1/responses"])
async def test_a_sliced_prompt_has_the_usage_that_it_would_have_had(
    slicing, start_engine, start_gate, path, tells_hits, stream
):
    engine, bare = [await start_engine(cached_tokens=tells_hits) for _ in range(2)]
    gate = await start_gate(engine)
    for words in (6000, 9000):  # Cold, and then with a part cached.
        text = " word" * words
        body = chat(
            8, messages=[{"role": "user", "content": text}], prompt=text, input=text, max_output_tokens=8
        )
        body |= {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
        through, direct = [locate_usage((await send(each, path, body)).body)[0] for each in (gate, bare)]
        assert gate.records[-1].slices > 0
        # Where slices do not tell their hits, the gate goes by its own record, which is in larger blocks.
        if not tells_hits and (details := direct.pop("input_tokens_details", None)):
            assert 0 <= details["cached_tokens"] - through.pop("input_tokens_details")["cached_tokens"] < 64
        assert through == direct


async def test_ids_that_there_was_no_room_to_keep_are_counted_again_for_the_chunks(slicing, monkeypatch):
    gate, engine = slicing
    monkeypatch.setattr("kvgate.tokenize.estimator._MAX_KEPT_IDS", 0)
    assert (await send(gate, CHAT, LONG, headers=HEADERS)).status == 200
    assert gate.records[0].slices == 2
    assert sum(seen.path == "/tokenize" for seen in engine.requests) == 2


async def test_a_failed_chunk_does_not_fail_the_request(slicing, monkeypatch):
    gate, engine = slicing
    monkeypatch.setattr("kvgate.routes.parsed.ParsedRequest.chunk_body", lambda self, tokens: b"{rejected")
    assert (await send(gate, CHAT, LONG, headers=HEADERS)).status == 200
    assert generations(engine)[0].body == b"{rejected"
    await until_empty(gate, engine)


@pytest.mark.also_with_workers
async def test_a_hang_up_during_a_chunk_stops_it(slicing):
    gate, engine = slicing
    engine.pause()
    request = begin(gate, CHAT, LONG, headers=HEADERS)
    await engine.until(lambda: engine.waiting)
    request.cancel()
    await until_empty(gate, engine)
    assert [seen.path for seen in generations(engine)] == [COMPLETIONS]


@pytest.fixture
async def splitting(start_engine, start_gate):
    engine = await start_engine(SMALL_CARD, speed=2000)
    return await start_gate(engine), engine


@pytest.mark.parametrize(
    ("path", "body", "items"),
    [
        (COMPLETIONS, completion(6, PROMPTS), "choices"),
        ("/v1/embeddings", {"input": PROMPTS}, "data"),
        (
            "/v1/rerank",
            {"query": "q", "documents": [f"{n}" + " word" * 400 for n in range(20)], "top_n": 3},
            "results",
        ),
    ],
)
async def test_a_split_list_is_answered_as_the_whole(splitting, path, body, items):
    gate, engine = splitting
    merged = (await send(gate, path, body)).json
    assert len(generations(engine)) == gate.records[0].parts > 2
    assert engine.preemptions == 0
    whole = (await send(engine, path, body)).json
    assert (merged[items], merged["usage"]) == (whole[items], whole["usage"])
    assert gate.records[0].usage.prompt_tokens == whole["usage"]["prompt_tokens"]
    assert gate.records[0].ending == "completed"
    await until_empty(gate)


async def test_a_part_is_charged_only_its_own_bytes(splitting):
    gate, engine = splitting
    engine.pause()
    request = begin(gate, body=completion(6, PROMPTS))
    await eventually(lambda: len(gate.driver.senders) == 2)
    charged = [part.body_bytes for part in gate.driver.senders]
    engine.resume()
    await request
    assert sorted(charged) == sorted(len(seen.body) for seen in generations(engine)[:2])


@pytest.mark.also_with_workers
async def test_a_split_stream_is_one_stream(splitting):
    gate, engine = splitting
    body = completion(6, PROMPTS, stream=True, stream_options={"include_usage": True})

    def essence(answer):
        *chunks, last, done = answer.events
        choices = sorted(
            (choice for chunk in chunks for choice in chunk["choices"]), key=lambda c: c["index"]
        )
        return choices, last["usage"], done, len({chunk["id"] for chunk in chunks})

    assert essence(await send(gate, body=body)) == essence(await send(engine, body=body))
    assert gate.records[0].parts > 2


async def test_the_engines_objection_to_a_later_part_fails_the_whole(splitting):
    gate, engine = splitting
    body = completion(6, [*PROMPTS, [10**8]])
    answer, direct = await send(gate, body=body), await send(engine, body=body)
    assert (answer.status, answer.json) == (400, direct.json)

    await send(gate, body=completion(6, PROMPTS, stream=True))  # After this, its kind gets no dry run.
    streamed = await send(gate, body=body | {"stream": True})
    assert streamed.events[-2]["error"]["message"] == direct.json["error"]["message"]
    await until_empty(gate, engine)


async def test_a_list_with_a_prompt_over_the_context_fails_before_any_part_runs(splitting):
    gate, engine = splitting
    answer = await send(gate, body=completion(6, [*PROMPTS, ids(5000)], stream=True))
    assert (answer.status, len(generations(engine))) == (400, 1)


async def test_a_split_request_that_is_refused_has_run_no_part(start_full_gate):
    gate, engine, _ = await start_full_gate(queue={"max_wait_s": 0.05})
    answer = await send(gate, body=completion(6, PROMPTS, stream=True))
    assert (answer.status, len(generations(engine))) == (429, 1)


async def test_a_split_request_that_has_begun_is_finished_at_shutdown(splitting):
    gate, engine = splitting
    engine.pause()
    request = begin(gate, body=completion(6, PROMPTS))
    await engine.until(lambda: engine.waiting)
    await eventually(lambda: len(gate.driver.senders) == 2)
    draining = asyncio.create_task(gate.drain())
    await asyncio.sleep(0)
    engine.resume()
    await draining
    assert len((await request).json["choices"]) == len(PROMPTS)


async def test_a_split_request_that_a_shutdown_cuts_is_no_refusal(start_engine, start_gate):
    engine = await start_engine(SMALL_CARD)
    gate = await start_gate(engine, engine={"max_num_seqs": 1})
    engine.pause()
    request = begin(gate, body=completion(6, PROMPTS))
    await engine.until(lambda: engine.waiting)
    await eventually(lambda: queued(gate))
    gate.driver.refuse_unsent(even_committed=True)
    assert ((await request).code, gate.records[0].ending) == ("cut_by_shutdown", "failed")
