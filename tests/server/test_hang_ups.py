"""A client that leaves, in any state, frees its place and stops the engine's work."""

import asyncio
import random

import pytest

from tests.server.client import (
    SMALL_CARD,
    begin,
    completion,
    generations,
    head,
    hog,
    ids,
    queued,
    raw,
    send,
    until_empty,
    wire,
)
from tests.support.gate import eventually


async def test_while_its_body_is_read(gate):
    async with raw(gate, head(1 << 20) + b" " * (1 << 19)):
        await eventually(lambda: gate.workers[0].intake.held_bytes)
    await until_empty(gate)
    assert [record.ending for record in gate.records] == ["cancelled"]


@pytest.mark.also_with_workers
async def test_while_it_is_counted(gate, engine):
    engine.pause()
    request = begin(gate, body=completion(prompt=" word" * 20_000))
    await engine.until(lambda: any(seen.path == "/tokenize" for seen in engine.requests))
    request.cancel()
    await eventually(lambda: gate.records)
    await until_empty(gate, engine)
    assert gate.records[0].ending == "cancelled"


@pytest.mark.also_with_workers
async def test_while_it_is_queued(start_full_gate):
    gate, engine, first = await start_full_gate()
    second = begin(gate, body=hog())
    await eventually(lambda: queued(gate) == 1)
    second.cancel()
    await eventually(lambda: queued(gate) == 0)
    first.cancel()
    await until_empty(gate, engine)
    assert len(generations(engine)) == 1


async def test_just_as_it_is_granted(start_full_gate):
    gate, engine, first = await start_full_gate()
    second = begin(gate, body=hog())
    await eventually(lambda: queued(gate) == 1)
    *_, (request, deliver) = gate.driver.senders.items()
    handlers = [task for task in asyncio.all_tasks() if "_handle_request" in repr(task.get_coro())]
    # The engine's own handler is cancelled too, which it takes for the hang-up that follows anyway.
    gate.driver.senders[request] = lambda start: [*(each.cancel() for each in handlers), deliver(start)]
    first.cancel()
    await until_empty(gate, engine)
    second.cancel()
    assert len(generations(engine)) == 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("steps", [0, 1, 5], ids=["waiting in the engine", "in prefill", "in decode"])
@pytest.mark.also_with_workers
async def test_while_it_runs(gate, engine, stream, steps):
    engine.pause()
    request = begin(gate, body=completion(1000, ids(3000), stream=stream))
    await engine.until(lambda: engine.waiting == 1)
    await engine.step(steps)
    request.cancel()
    await until_empty(gate, engine)
    assert [record.ending for record in gate.records] == ["cancelled"]


@pytest.mark.also_with_workers
async def test_while_its_parts_run(start_engine, start_gate):
    engine = await start_engine(SMALL_CARD)
    gate = await start_gate(engine)
    engine.pause()
    request = begin(gate, body=completion(8, [ids(500, seed) for seed in range(20)]))
    await engine.until(lambda: engine.waiting)
    request.cancel()
    await until_empty(gate, engine)
    assert [(record.ending, record.parts > 2) for record in gate.records] == [("cancelled", True)]


async def test_leaving_at_the_last_event_is_no_cancellation(gate):
    for _ in range(5):
        async with raw(gate, wire(completion(stream=True))) as (reader, _):
            await reader.readuntil(b"[DONE]")
    await until_empty(gate)
    assert {record.ending for record in gate.records} == {"completed"}


async def test_closing_only_its_sending_half_is_leaving_too(gate, engine):
    """The same packet ends both. vLLM's server, like nginx, takes it for a hang-up."""
    engine.pause()
    async with raw(gate, wire(completion(1000))) as (reader, writer):
        await engine.until(lambda: engine.waiting)
        writer.write_eof()
        assert await reader.read() == b""
    await until_empty(gate, engine)
    assert [record.ending for record in gate.records] == ["cancelled"]


@pytest.mark.also_with_workers
async def test_at_random_moments(start_engine, start_gate):
    engine = await start_engine(SMALL_CARD, speed=100)
    gate = await start_gate(engine)
    rng = random.Random(1)

    async def visit(seed):
        prompt = rng.choice([ids(rng.randrange(1, 2500), seed), " word" * rng.randrange(1, 900)])
        async with raw(gate, wire(completion(1000, prompt, stream=rng.random() < 0.5))):
            await asyncio.sleep(rng.random() * 0.05)

    for wave in range(8):
        await asyncio.gather(*(visit(wave * 20 + index) for index in range(20)))
    await until_empty(gate, engine)
    assert (await send(gate)).status == 200
